//! What the scheduler's events add to a call: how long its thread waited, and its cgroup.

use std::rc::Rc;

use runlag_api::Selection;
use runlag_capture::{Capture, Event, Stream, host};
use runlag_sched::Task;
use runlag_tracelive::{Call, Waits};
use rustc_hash::FxHashMap;

/// The events are only needed in order for each thread, so late ones of other CPUs are not waited for.
const AHEAD_NS: u64 = 1_000_000;

pub struct Join<'a> {
    stream: Stream<'a>,
    read_until: u64,
    pub waits: Waits,
    pub cgroups: Cgroups<'a>,
}

pub struct Cgroups<'a> {
    capture: &'a Capture,
    /// Where each thread was when it last left a CPU.
    ids: FxHashMap<u32, u32>,
    /// Good for one round.
    paths: FxHashMap<u32, Option<Rc<[u8]>>>,
}

impl<'a> Join<'a> {
    pub fn new(capture: &'a Capture) -> Self {
        let cgroups = Cgroups { capture, ids: FxHashMap::default(), paths: FxHashMap::default() };
        let now = capture.now();
        Self { stream: capture.stream(now), read_until: now, waits: Waits::default(), cgroups }
    }

    pub fn catch_up(&mut self) {
        let (now, since) = (self.cgroups.capture.now(), self.read_until);
        self.cgroups.paths.clear();
        let mut add = |event| match event {
            Event::Switch(switch) => {
                self.cgroups.ids.insert(switch.task.tid, switch.cgroup);
                if switch.next.tid != 0 {
                    self.waits.arrive(switch.next.tid, switch.time, switch.next.delay);
                }
            }
            Event::Lost { time, .. } => self.waits.lose(since, time),
            Event::Migration(_) => {}
        };
        // A hook that is writing holds the stream back for a moment.
        for _ in 0..1000 {
            if self.stream.read(now + AHEAD_NS, now, usize::MAX, &mut add) == Some(now) {
                self.read_until = now;
                return;
            }
            std::thread::yield_now();
        }
        self.waits.lose(since, now);
    }

    pub fn forget(&mut self, tid: u32) {
        self.waits.forget(tid);
        self.cgroups.ids.remove(&tid);
    }
}

impl Cgroups<'_> {
    pub fn of(&mut self, tid: u32) -> Option<Rc<[u8]>> {
        let recorded = || self.capture.cgroup_path(*self.ids.get(&tid)?);
        let find = || recorded().or_else(|| cgroup_in_proc(tid)).map(Rc::from);
        self.paths.entry(tid).or_insert_with(find).clone()
    }
}

/// For a thread that has yet to leave its CPU.
fn cgroup_in_proc(tid: u32) -> Option<Vec<u8>> {
    let start = format!("{}:", host::cpu_hierarchy().ok()?);
    let lines = std::fs::read(format!("/proc/{tid}/task/{tid}/cgroup")).ok()?;
    let line =
        lines.split(|byte| *byte == b'\n').find_map(|it| it.strip_prefix(start.as_bytes()))?;
    Some(line.splitn(2, |byte| *byte == b':').nth(1)?.to_vec())
}

/// Applies a selection to one round's calls, which come in long runs of one thread.
pub struct CallFilter<'a> {
    selection: &'a Selection,
    last: Option<((u32, u32), bool)>,
}

impl<'a> CallFilter<'a> {
    pub fn new(selection: &'a Selection) -> Self {
        Self { selection, last: None }
    }

    #[inline]
    pub fn matches(&mut self, call: &Call, cgroups: &mut Cgroups) -> bool {
        let (selection, tid) = (self.selection, call.thread.tid);
        let decide = || {
            let task =
                Task::new(tid, Some(call.thread.pid), call.comm.get().unwrap_or("").as_bytes());
            let is_picked = selection.picks_task(&task, call.cpu, None)
                && (!selection.needs_cgroups()
                    || selection.picks_cgroup(cgroups.of(tid).as_deref()));
            ((tid, call.cpu), is_picked)
        };
        self.last.take_if(|(key, _)| *key != (tid, call.cpu));
        self.last.get_or_insert_with(decide).1
    }
}
