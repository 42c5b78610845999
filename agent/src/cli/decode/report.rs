//! Totals, and the messages that say what could not be decoded and why.

use runlag_decode::{Cause, Clock, Gap, Sideband, Totals};
use runlag_sched::print::Put;

use super::itrace::Itrace;
use super::labels::PutTrace;

pub fn print_stats(out: &mut Vec<u8>, totals: &Totals, clock: Clock, is_json: bool) {
    let counts = [
        ("bytes", totals.bytes),
        ("packets", totals.packets),
        ("instructions", totals.instructions),
        ("calls", totals.calls),
        ("errors", totals.errors),
        ("skipped_bytes", totals.losses.values().map(|(_, bytes)| bytes).sum()),
    ];
    let (first, last) = totals.times.filter(|_| clock != Clock::None).unzip();
    if is_json {
        for (index, (name, count)) in counts.into_iter().enumerate() {
            out.text(if index == 0 { "{\"" } else { ",\"" }).text(name).text("\":").number(count);
        }
        out.json_time("start", clock, first).json_time("end", clock, last).text("}\n");
        return;
    }
    for (name, count) in counts {
        out.column(14, |out| out.text(name)).number(count).text("\n");
    }
    for (name, time) in [("start", first), ("end", last)] {
        let time = time.map_or("-".into(), |time| format_time(time, clock));
        out.column(14, |out| out.text(name)).text(&time).text("\n");
    }
}

/// As `--time` takes it, or in ticks.
pub fn format_time(time: u64, clock: Clock) -> String {
    match clock {
        Clock::Relative => format!("{time}t"),
        _ => format!("{}.{:09}", time / 1_000_000_000, time % 1_000_000_000),
    }
}

pub fn is_hidden(itrace: &Itrace, gap: Gap) -> bool {
    gap == Gap::Overflow && itrace.hides_overflows || gap == Gap::Lost && itrace.hides_losses
}

/// One message for each image that was missing or wrong, and for each other cause of gaps.
pub fn losses(sideband: &Sideband, totals: &Totals, itrace: &Itrace) -> Vec<String> {
    let mut losses: Vec<_> =
        totals.losses.iter().filter(|(cause, _)| !is_hidden(itrace, cause.gap)).collect();
    losses.sort_by_key(|(cause, _)| (cause.image, cause.gap));
    let of_same_image =
        |a: &(&Cause, _), b: &(&Cause, _)| a.0.image.is_some() && a.0.image == b.0.image;
    let message = |group: &[(&Cause, &(u64, u64))]| {
        let (gaps, bytes) =
            group.iter().fold((0, 0), |sum, (_, loss)| (sum.0 + loss.0, sum.1 + loss.1));
        let (cause, plural) = (group[0].0, if gaps == 1 { "" } else { "s" });
        let share = 100.0 * bytes as f64 / totals.bytes.max(1) as f64;
        let cost = match bytes {
            0 => format!("{gaps} gap{plural}"),
            _ => format!("{gaps} gap{plural}, {bytes} bytes of trace ({share:.1}%) not decoded"),
        };
        match cause.image.map(|image| sideband.image(image)) {
            Some(image) => {
                let problem = image.problem().unwrap_or_else(|| match cause.gap {
                    Gap::NoCode => "the trace leads to bytes that runlag cannot decode: the file is another build, or uses instructions newer than runlag".into(),
                    _ => "the trace disagrees with this file, which may be another build".into(),
                });
                format!("{}: {problem}: {cost}", image.name())
            }
            None if cause.gap == Gap::NoCode => {
                format!("the trace goes where no image is mapped: {cost}")
            }
            None => format!("{}: {cost}", cause.gap),
        }
    };
    losses.chunk_by(of_same_image).map(message).collect()
}
