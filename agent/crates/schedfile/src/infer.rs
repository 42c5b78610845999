//! Recovers the formats of a recording that was cut short.
//!
//! perf appends event names and formats when it ends, so a cut file has only tracepoint numbers
//! and raw bytes. A switch is known by its shape. The others are known by their distance from it:
//! kernels number `waking`, `wakeup`, `wakeup_new`, `switch` and `migrate_task` consecutively,
//! upwards or downwards.

use std::collections::BTreeMap;

use runlag_perfdata::tracing::Format;
use runlag_perfdata::{Cursor, Endianness, Reader, kind};
use runlag_sched::MAX_CPUS;

use crate::Result;
use crate::formats::{Abi, Tracepoint};

/// Enough samples of a tracepoint that another would not pass for it by chance.
const EXAMPLES: usize = 64;

/// Reads the recording once, and rewinds it.
pub(crate) fn formats(reader: &mut Reader) -> Result<Vec<Format>> {
    let mut examples: BTreeMap<u64, Vec<Vec<u8>>> = BTreeMap::new();
    while let Ok(Some(record)) = reader.next_record() {
        if let Some(attr) = record.attr().filter(|_| record.kind == kind::SAMPLE)
            && let Some(kept) = attr.tracepoint().map(|id| examples.entry(id).or_default())
            && kept.len() < EXAMPLES
            && let Ok(sample) = record.sample(attr)
        {
            kept.push(sample.raw.to_vec());
        }
    }
    reader.rewind()?;

    let endian = reader.header().endian;
    let all = |id: u64, test: &dyn Fn(Raw) -> Option<bool>| {
        let kept = examples.get(&id).filter(|kept| !kept.is_empty());
        kept.is_some_and(|kept| kept.iter().all(|bytes| test(Raw { bytes, endian }) == Some(true)))
    };
    // PREEMPT_RT and RHEL 9 have a further common field.
    let abis = [(8, 8), (12, 8), (8, 4), (12, 4)];
    let abis = abis.map(|(common, long)| Abi { common, long, ..Abi::USUAL });
    let mut pairs = examples.keys().flat_map(|&id| abis.map(|abi| (id, abi)));
    let Some((switch, abi)) = pairs.find(|&(id, abi)| all(id, &|raw| raw.is_switch(abi))) else {
        return Ok(Vec::new());
    };

    let mut found = vec![(Tracepoint::Switch, switch, abi)];
    for direction in [1, -1] {
        let neighbour = |distance: i64| switch.wrapping_add_signed(distance * direction);
        for has_dynamic_names in [false, true] {
            let abi = Abi { has_dynamic_names, ..abi };
            if all(neighbour(1), &|raw| raw.is_migration(abi)) {
                found.push((Tracepoint::Migration, neighbour(1), abi));
            }
        }
    }
    let wakeups = [Tracepoint::WakeupNew, Tracepoint::Wakeup, Tracepoint::Waking];
    let side = |direction: i64| {
        let ids = (1..).map(|distance| switch.wrapping_add_signed(distance * direction));
        // On the other side, sched_process_exit has a wakeup's shape but names the running task.
        let is_wakeup = |id| {
            all(id, &|raw| raw.is_wakeup(abi))
                && !all(id, &|raw| raw.names_running_task(abi.common))
        };
        let kept = wakeups.into_iter().zip(ids).filter(|&(_, id)| is_wakeup(id));
        kept.map(|(tracepoint, id)| (tracepoint, id, abi)).collect::<Vec<_>>()
    };
    // So has sched_process_free, at the distance of sched_wakeup.
    let weight = |side: &Vec<(Tracepoint, _, _)>| {
        (side.iter().filter(|found| found.0 != Tracepoint::Wakeup).count(), side.len())
    };
    found.extend([side(1), side(-1)].into_iter().max_by_key(weight).unwrap_or_default());
    let parse = |(tracepoint, id, abi): (Tracepoint, _, _)| {
        Format::parse("sched", &tracepoint.format(id, abi))
    };
    Ok(found.into_iter().filter_map(parse).collect())
}

#[derive(Clone, Copy)]
struct Raw<'a> {
    bytes: &'a [u8],
    endian: Endianness,
}

impl Raw<'_> {
    fn is_switch(self, Abi { common, long, .. }: Abi) -> Option<bool> {
        let next = (common + 24).next_multiple_of(long) + long;
        let tasks = self.is_task(common + 16)? && self.is_task(next + 16)?;
        Some(tasks && self.names_running_task(common)? && self.ends_at(next + 24))
    }

    fn is_wakeup(self, Abi { common, .. }: Abi) -> Option<bool> {
        // Before Linux 5.14 a `success` field, always 1, came before the CPU.
        let end = common + if self.ends_at(common + 28) { 28 } else { 32 };
        let is_wakeup = self.ends_at(common + 28) || self.int(common + 24)? == 1;
        Some(is_wakeup && self.is_task(common + 16)? && self.is_cpu(end - 4)? && self.ends_at(end))
    }

    fn is_migration(self, Abi { common, has_dynamic_names, .. }: Abi) -> Option<bool> {
        let tid = common + if has_dynamic_names { 4 } else { 16 };
        let is_whole = if has_dynamic_names {
            self.int(common)? as usize & 0xffff == tid + 16
        } else {
            self.ends_at(tid + 16)
        };
        Some(is_whole && self.is_task(tid)? && self.is_cpu(tid + 8)? && self.is_cpu(tid + 12)?)
    }

    fn names_running_task(self, common: usize) -> Option<bool> {
        Some(self.int(4)? == self.int(common + 16)?)
    }

    /// A tid and a priority.
    fn is_task(self, at: usize) -> Option<bool> {
        Some((0..=1 << 22).contains(&self.int(at)?) && (-1..=140).contains(&self.int(at + 4)?))
    }

    fn is_cpu(self, at: usize) -> Option<bool> {
        Some((self.int(at)? as u32) < MAX_CPUS)
    }

    /// Raw data is padded so that, with its own length, it fills whole words.
    fn ends_at(self, end: usize) -> bool {
        self.bytes.len() + 4 == (end + 4).next_multiple_of(8)
    }

    fn int(self, at: usize) -> Option<i32> {
        Cursor::new(self.bytes.get(at..)?, self.endian).i32()
    }
}
