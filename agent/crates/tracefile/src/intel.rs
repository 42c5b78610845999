//! Intel PT as perf records it.

use std::collections::BTreeMap;
use std::sync::Arc;

use runlag_decode::pt::{Boundary, Buffer, Config, Conversion, Filter, PtStream};
use runlag_decode::{Clock, ImageId, Source, Thread};
use runlag_perfdata::{AttrFlags, Auxtrace};

use crate::images::Images;
use crate::recording::Recording;
use crate::{Error, Input, Options};

/// The words of AUXTRACE_INFO. Those after `PER_CPU_MMAPS` came with later versions of perf.
mod word {
    pub const PMU_TYPE: usize = 0;
    pub const TIME_SHIFT: usize = 1;
    pub const TIME_MULT: usize = 2;
    pub const TIME_ZERO: usize = 3;
    pub const HAS_TIME_ZERO: usize = 4;
    pub const TSC_BIT: usize = 5;
    pub const SNAPSHOT_MODE: usize = 8;
    pub const PER_CPU_MMAPS: usize = 9;
    pub const MTC_PERIOD_BITS: usize = 11;
    pub const TSC_CTC_N: usize = 12;
    pub const TSC_CTC_D: usize = 13;
    pub const NOMINAL_RATIO: usize = 15;
    pub const FILTER_LEN: usize = 16;
    pub const FILTER: usize = 17;
}

const AUX_FLAG_TRUNCATED: u64 = 1;
/// Tracing was off for some of the time, because VMX was on.
const AUX_FLAG_PARTIAL: u64 = 4;
/// In an event's config: with the first, the second says whether branches are traced.
const PASS_THROUGH: u64 = 1;
const BRANCH: u64 = 1 << 13;

pub fn add_streams(
    recording: &Recording,
    words: &[u64],
    images: &mut Images,
    options: &Options,
    input: &mut Input,
) -> Result<(), Error> {
    if words.len() <= word::PER_CPU_MMAPS {
        return Err(Error::BadDescription);
    }
    let word = |index: usize| words.get(index).copied().unwrap_or(0);
    let mut attrs = recording.header.attrs().iter();
    let attr = attrs.find(|attr| u64::from(attr.pmu) == word(word::PMU_TYPE));
    let terms = attr.map_or(u64::MAX, |attr| attr.config);
    let mtc_bits = word(word::MTC_PERIOD_BITS);
    let conversion = Conversion {
        shift: word(word::TIME_SHIFT) as u8,
        mult: word(word::TIME_MULT) as u32,
        zero: word(word::TIME_ZERO),
    };
    let clock = match terms & word(word::TSC_BIT) {
        0 => Clock::None,
        _ if word(word::HAS_TIME_ZERO) == 0 || conversion.mult == 0 => Clock::Relative,
        _ => Clock::Kernel,
    };
    let config = Arc::new(Config {
        mtc_period: (terms & mtc_bits).unbounded_shr(mtc_bits.trailing_zeros()) as u8,
        tsc_per_crystal: Some((word(word::TSC_CTC_N) as u32, word(word::TSC_CTC_D) as u32)),
        nominal_ratio: Some(word(word::NOMINAL_RATIO) as u8),
        conversion: (clock == Clock::Kernel).then_some(conversion),
        filters: filters(words, images),
        skips_guests: true,
        times: None,
        is_very_quick: options.is_very_quick,
    });
    input.protocol = "intel_pt";
    input.tick = config.conversion.map(|it| f64::from(it.mult) / f64::from(it.shift).exp2());
    if terms & (PASS_THROUGH | BRANCH) == PASS_THROUGH {
        input.notes.push(
            "the trace was recorded with branch=0, so it does not show which code ran".into(),
        );
    }
    let is_per_cpu = word(word::PER_CPU_MMAPS) != 0;
    if attr.is_none_or(|attr| !attr.flags.contains(AttrFlags::EXCLUDE_KERNEL))
        && is_per_cpu
        && clock == Clock::Kernel
        && let Some(address) = images.kernel().get().address_of(b"__switch_to")
    {
        input.sideband.set_switch_address(address);
    }

    let mut rings = BTreeMap::<_, Vec<_>>::new();
    for buffer in &recording.buffers {
        let cpu = u32::try_from(buffer.cpu).ok();
        rings.entry((cpu, if cpu.is_some() { -1 } else { buffer.tid })).or_default().push(*buffer);
    }
    let mut losses = BTreeMap::<_, Vec<_>>::new();
    let is_loss = |flags| flags & (AUX_FLAG_TRUNCATED | AUX_FLAG_PARTIAL) != 0;
    for (id, aux) in recording.aux.iter().filter(|(_, aux)| is_loss(aux.flags)) {
        let ring = if is_per_cpu { (id.cpu, -1) } else { (None, id.tid.unwrap_or(-1)) };
        losses.entry(ring).or_default().push(aux.offset.saturating_add(aux.size));
    }
    for (ring @ (cpu, tid), saved) in rings {
        let sideband = &input.sideband;
        // With no switch records, all there is to go by is the task that perf was asked to follow.
        let tid = match cpu {
            Some(cpu) if sideband.knows_cpu(cpu) => None,
            Some(_) => u32::try_from(saved[0].tid).ok(),
            None => u32::try_from(tid).ok(),
        };
        let thread =
            tid.map(|tid| sideband.thread(tid, u64::MAX).unwrap_or(Thread { pid: tid, tid }));
        let name = cpu.map_or_else(|| format!("tid{}", ring.1), |cpu| format!("cpu{cpu}"));
        let buffers = match word(word::SNAPSHOT_MODE) {
            0 => continuous(&saved, losses.remove(&ring).unwrap_or_default()),
            _ => saved
                .iter()
                .map(|saved| Buffer { then: Boundary::Snapshot, ..buffer(saved) })
                .collect(),
        };
        let source = Source { name, cpu, thread, clock };
        let mut stream = PtStream::new(source, config.clone(), recording.storage.clone(), buffers);
        stream.avoid_switches(sideband);
        input.streams.push(Box::new(stream));
    }
    Ok(())
}

fn buffer(saved: &Auxtrace) -> Buffer {
    Buffer {
        position: saved.file_offset,
        len: saved.size,
        reference: saved.reference,
        then: Boundary::None,
    }
}

/// One ring's buffers without perf's padding, and split at the offsets where trace was lost.
fn continuous(saved: &[Auxtrace], mut losses: Vec<u64>) -> Vec<Buffer> {
    losses.sort_unstable();
    losses.dedup();
    let (mut losses, mut buffers) = (losses.into_iter().peekable(), Vec::new());
    for (index, this) in saved.iter().enumerate() {
        let mut rest = buffer(this);
        let distance = saved.get(index + 1).map(|next| next.offset.wrapping_sub(this.offset));
        rest.len = distance
            .filter(|distance| this.size.wrapping_sub(*distance) < 8)
            .unwrap_or(this.size)
            .min(this.size);
        let (mut start, end) = (this.offset, this.offset.saturating_add(rest.len));
        while let Some(loss) = losses.next_if(|loss| *loss <= end || index + 1 == saved.len()) {
            let len = loss.clamp(start, end) - start;
            buffers.push(Buffer { len, then: Boundary::Lost, ..rest });
            (start, rest.position, rest.len) = (start + len, rest.position + len, rest.len - len);
        }
        buffers.push(rest);
    }
    buffers
}

fn filters(words: &[u64], images: &Images) -> Vec<Filter> {
    let len = words.get(word::FILTER_LEN).map_or(0, |len| *len as usize);
    let text: Vec<u8> =
        words.iter().skip(word::FILTER).flat_map(|it| it.to_le_bytes()).take(len).collect();
    parse_filters(&String::from_utf8_lossy(&text), |path| images.named(path.as_bytes()).collect())
}

/// Parses what the kernel was given, such as `filter 0x1130/0x2f@/bin/ls,stop 0xffff0000/0x10`.
pub fn parse_filters(text: &str, images_of: impl Fn(&str) -> Vec<ImageId>) -> Vec<Filter> {
    let mut tokens = text.split([' ', ',', '\n', '\0']).filter(|token| !token.is_empty());
    let mut filters = Vec::new();
    while let Some((action, rest)) = tokens.next().zip(tokens.next()) {
        let (span, path) =
            rest.split_once('@').map_or((rest, None), |(span, path)| (span, Some(path)));
        let mut numbers =
            span.split('/').map(|it| u64::from_str_radix(it.trim_start_matches("0x"), 16));
        let (Some(Ok(start)), Some(Ok(len))) = (numbers.next(), numbers.next()) else { continue };
        let filter = |image| Filter {
            image,
            range: start..start.saturating_add(len),
            stops: action != "filter",
        };
        match path {
            Some(path) => filters.extend(images_of(path).into_iter().map(Some).map(filter)),
            None => filters.push(filter(None)),
        }
    }
    filters
}
