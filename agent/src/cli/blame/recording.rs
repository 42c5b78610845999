//! The accounts of a scheduler recording. It names no cgroups and holds no samples of blockers.

use std::path::Path;

use anyhow::{Result, bail};
use runlag_api::{Selection, Unmatched};
use runlag_blame::{Accountant, Delay, Interval, Names, Period, Profile, TaskKey, Workload};
use runlag_capture::Cause;
use runlag_sched::{Event, Kind, State, Task, Tracker};
use runlag_schedfile::Options;

use crate::cli::exit::Usage;
use crate::cli::input::file::FileInput;
use crate::services::blame::search::ANSWER_DETAIL;

struct ByName;

impl Names for ByName {
    fn workload(&mut self, task: TaskKey) -> Workload {
        let comm = (!task.name.is_empty()).then(|| task.name.text().into());
        Workload { comm, ..Workload::default() }
    }

    fn cause(&mut self, _: TaskKey, _: TaskKey) -> Option<Cause> {
        None
    }

    fn quota(&mut self, _: TaskKey) -> Option<Workload> {
        None
    }

    fn is_under(&mut self, _: TaskKey, _: &Workload) -> bool {
        false
    }
}

#[derive(Default)]
struct Replay {
    tracker: Tracker,
    accountant: Accountant,
    /// The times of the first and the last switch.
    span: Option<(u64, u64)>,
}

fn key(task: &Task) -> TaskKey {
    TaskKey { cgroup: 0, name: task.name }
}

impl Replay {
    fn observe(&mut self, event: &Event, selection: &Selection) {
        let &Event { time, cpu, ref kind } = event;
        let Kind::Switch(switch) = kind else {
            self.tracker.observe(event);
            match kind {
                Kind::Migration(it) => self.accountant.migrate(time, it.task.tid, it.from),
                Kind::Gap { .. } | Kind::Lost { .. } => self.accountant.lose(cpu, time),
                _ => {}
            }
            return;
        };
        let first = self.span.map_or(time, |(first, _)| first);
        self.span = Some((first, time));
        let outcome = self.tracker.switch(time, cpu, switch);
        let (prev, arrival) = (outcome.row.task, outcome.next);
        if outcome.previous_switch.is_none() {
            self.accountant.assume_running(cpu, first, || Some(prev.tid));
        }
        let next = self.tracker.task(arrival.index);
        let delay = arrival.delay.filter(|&delay| selection.picks_task(next, cpu, Some(delay)));
        let follows_wakeup = arrival.waited_in != State::RUNNABLE;
        let delay = delay.map(|length_ns| Delay { length_ns, throttled_ns: 0, follows_wakeup });
        self.accountant.switch((cpu, time), (prev.tid, key(&prev)), next.tid, delay);
    }

    fn finish(mut self) -> Option<Profile> {
        let (start_ns, end_ns) = self.span?;
        for (cpu, tid) in self.accountant.running_tasks() {
            if let Some(task) = self.tracker.current(cpu) {
                self.accountant.ran_until((cpu, end_ns), tid, key(task));
            }
        }
        let charges = self.accountant.take(end_ns);
        let mut builder =
            Interval::new(&charges, &Default::default(), &mut ByName).finish(0, Vec::new());
        let covered_ns = end_ns.saturating_sub(start_ns);
        builder.period = Period { start_ns, end_ns, covered_ns, estimated_ns: 0 };
        Some(builder.build(ANSWER_DETAIL))
    }
}

/// The accounts up to the end or a fault, and which of those it was.
pub fn read(
    path: &Path,
    selection: &Selection,
    unmatched: &mut Unmatched,
) -> Result<(Profile, Result<()>)> {
    if selection.needs_cgroups() {
        bail!(Usage(
            "--cgroup, --unit and --pod cannot go with -i: a recording names no cgroups".into()
        ));
    }
    let mut file = FileInput::open(Some(path), Options::default(), false)?;
    let (mut replay, mut events) = (Replay::default(), Vec::new());
    let ending = loop {
        match file.read(&mut events) {
            Ok(true) => {}
            end => break end.map(drop),
        }
        unmatched.see_events(&events);
        events.iter().for_each(|event| replay.observe(event, selection));
    };
    match replay.finish() {
        Some(profile) => Ok((profile, ending)),
        None => {
            ending?;
            bail!(
                "the recording does not show what every task was doing; record the whole host, with \
                 `runlag record` or `perf sched record`"
            )
        }
    }
}
