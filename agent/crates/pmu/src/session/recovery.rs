//! Finds the events that the kernel turns off in silence, some time after their ring was full.
//!
//! An event that cannot start for want of room is marked to be disabled, but only a running event
//! acts on the mark. So when there is room again, it traces its thread's next time slice, and then
//! goes off with no record of that. Nothing that user space can do clears the mark earlier.

use runlag_perfdata::{Body, kind};
use rustc_hash::FxHashSet;

use crate::Records;

/// A thread comes to a CPU, or leaves it.
#[derive(Clone, Copy)]
pub(super) struct Switch {
    pub time: u64,
    pub cpu: u32,
    pub pid: u32,
    pub tid: u32,
    pub is_out: bool,
}

/// Those of one CPU are in time order.
pub(super) fn switches(records: &Records) -> Vec<Switch> {
    let switches = records.iter().filter(|record| record.kind == kind::SWITCH_CPU_WIDE);
    let parsed = switches.filter_map(|record| {
        let (Ok(Body::Switch(switch)), Ok(id)) = (record.parse(), record.sample_id()) else {
            return None;
        };
        let (pid, tid) = (id.pid? as u32, id.tid? as u32);
        Some(Switch { time: id.time?, cpu: id.cpu?, pid, tid, is_out: switch.is_out })
    });
    parsed.collect()
}

/// The processes that have trace in `records`.
pub(super) fn traced_processes(records: &Records) -> FxHashSet<u32> {
    let aux = records.iter().filter(|record| record.kind == kind::AUX);
    aux.filter_map(|record| Some(record.sample_id().ok()?.pid? as u32)).collect()
}

/// One ring's threads whose events may have the mark.
#[derive(Default)]
pub(super) struct Marked(FxHashSet<u32>);

impl Marked {
    /// The ring was full from `since` on.
    pub fn add(&mut self, since: u64, switches: impl Iterator<Item = Switch>) {
        self.0.extend(switches.filter(|it| !it.is_out && it.time >= since).map(|it| it.tid));
    }

    /// When the first of them left its CPU, and so may have lost its event.
    pub fn take_off(&mut self, switches: impl Iterator<Item = Switch>) -> Option<u64> {
        switches.filter(|it| it.is_out && self.0.remove(&it.tid)).map(|it| it.time).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_met_the_full_ring_goes_off_once_at_its_next_departure() {
        let switch = |(time, tid, is_out)| Switch { time, cpu: 0, pid: 1, tid, is_out };
        let mut marked = Marked::default();
        marked.add(10, [(5, 1, false), (12, 1, true), (12, 2, false)].map(switch).into_iter());
        let later = [(20, 1, true), (30, 2, false), (40, 2, true), (60, 2, true)].map(switch);
        assert_eq!(marked.take_off(later.into_iter()), Some(40));
        assert_eq!(marked.take_off(later.into_iter()), None);
    }
}
