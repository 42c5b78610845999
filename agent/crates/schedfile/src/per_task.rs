//! Switches in a recording of chosen tasks, as made by `perf record COMMAND` or `-p`.
//!
//! There sched_switch fires only when such a task leaves a CPU. Its return shows only in the
//! kernel's switch records (`--switch-events`). Its last time slice has neither, because the kernel
//! detaches the events first, and so ends at its exit record.

use runlag_perfdata::{Attr, AttrFlags, Body, SampleFormat, SampleId};
use runlag_sched::{Event, Kind, State, SwitchOut, Task};
use rustc_hash::FxHashMap;

/// The first event whose switch records say who switched, when and where.
pub(crate) fn switch_record_attr(attrs: &[Attr]) -> Option<usize> {
    attrs.iter().position(|attr| {
        attr.flags.contains(AttrFlags::CONTEXT_SWITCH | AttrFlags::SAMPLE_ID_ALL)
            && attr
                .sample_format
                .contains(SampleFormat::TID | SampleFormat::TIME | SampleFormat::CPU)
    })
}

/// The event for a switch or exit record, with the ids of the recorder's pid namespace.
///
/// The tracepoint says more about a switch-out than its record, so it is preferred.
pub(crate) fn event_of(body: &Body, id: &SampleId, has_tracepoint: bool) -> Option<Kind> {
    let task = Task::new(id.tid?.try_into().ok()?, id.pid?.try_into().ok(), b"");
    let state = match body {
        Body::Switch(switch) if !switch.is_out => return Some(Kind::SwitchIn(task)),
        Body::Switch(_) if has_tracepoint => return None,
        Body::Switch(switch) if switch.is_preempted => State::RUNNABLE,
        Body::Switch(_) => State::UNKNOWN,
        Body::Exit(_) => State::DEAD,
        _ => return None,
    };
    Some(Kind::SwitchOut(SwitchOut { task, state, ..SwitchOut::default() }))
}

/// Gives the events of [`event_of`] the host's ids, if the recorder was in a pid namespace.
#[derive(Default)]
pub(crate) struct HostIds {
    /// By the tid in that namespace, as the tasks' switch-outs have shown it.
    pub tasks: FxHashMap<u32, Task>,
    /// Events that were dropped, because their task never showed its host tid.
    pub dropped: u64,
}

impl HostIds {
    /// False if the event has to be dropped.
    pub fn translate(&mut self, event: &mut Event) -> bool {
        let task = match &mut event.kind {
            Kind::SwitchIn(task) | Kind::SwitchOut(SwitchOut { task, next: None, .. }) => task,
            _ => return true,
        };
        let Some(host) = self.tasks.get(&task.tid) else {
            self.dropped += 1;
            return false;
        };
        *task = *host;
        true
    }
}
