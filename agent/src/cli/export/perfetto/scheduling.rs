//! Scheduler events as ftrace events.
//!
//! Perfetto needs each switch to take off the CPU the task that the last one put there, and has no
//! state for "unknown". So where events are missing, a placeholder thread gets the CPU.

use runlag_perfdata::{Feature, Header};
use runlag_sched::{Event, Kind, State, Switch, SwitchOut, Task, Tracker, Window};
use runlag_text::escape;
use rustc_hash::FxHashMap;

use super::schema::{
    Data, FtraceEvent, FtraceEventBundle, ProcessTree, SchedMigrateTask, SchedSwitch, SchedWaking,
    SystemInfo, Thread, Tracepoint, Utsname,
};
use super::writer::{Track, Writer};

const BUNDLE_EVENTS: usize = 128;
/// Past the kernel's highest tid. Each CPU's placeholder adds its number.
const PLACEHOLDER_TID: u32 = 1 << 30;

#[derive(Default)]
struct Cpu {
    bundle: Vec<FtraceEvent>,
    /// The task that the trace has on the CPU.
    shown: Option<Task>,
    /// The time of its last switch or loss.
    changed: u64,
    gap_since: Option<u64>,
    gaps: Option<Track>,
}

pub struct Scheduling<'a, 'w> {
    writer: &'a mut Writer<'w>,
    window: Window,
    tracker: Tracker,
    cpus: Vec<Cpu>,
    /// Each thread as it was last described to Perfetto.
    described: FxHashMap<u32, Task>,
    knows_kernel: bool,
    /// The times of the first and the latest event in the window.
    span: Option<(u64, u64)>,
    switches: u64,
    /// The events are those of chosen tasks, and do not show what became of the others.
    pub is_per_task: bool,
}

impl<'a, 'w> Scheduling<'a, 'w> {
    pub fn new(writer: &'a mut Writer<'w>, header: &Header, window: Window) -> Self {
        let text = |feature| header.string(feature).map(|text| escape(text).into_owned());
        let release = text(Feature::OSRELEASE);
        let knows_kernel = release.is_some();
        if let Some(release) = release {
            let machine = text(Feature::ARCH).unwrap_or_default();
            let utsname = Utsname { sysname: "Linux".into(), release, machine };
            writer.data(Data::SystemInfo(SystemInfo { utsname }));
        }
        let (tracker, cpus, described, span, switches) = Default::default();
        Self {
            writer,
            window,
            tracker,
            cpus,
            described,
            knows_kernel,
            span,
            switches,
            is_per_task: false,
        }
    }

    /// Takes events in time order. False once no more are wanted.
    pub fn add(&mut self, events: &[Event]) -> bool {
        for event in events {
            if self.window.stop.is_some_and(|stop| event.time > stop) {
                return false;
            }
            self.observe(event);
        }
        !self.writer.has_failed()
    }

    /// Gives the number of switches.
    pub fn finish(mut self) -> u64 {
        for cpu in 0..self.cpus.len() as u32 {
            if let Some((_, last)) = self.span {
                self.close_gap(cpu, last, None);
            }
            self.flush(cpu);
        }
        self.switches
    }

    fn observe(&mut self, &Event { time, cpu, ref kind }: &Event) {
        if self.cpus.len() <= cpu as usize {
            self.cpus.resize_with(cpu as usize + 1, Cpu::default);
        }
        // Names from before the recording are dated 0.
        let is_shown =
            self.window.contains(time) && !matches!(kind, Kind::Named(_) | Kind::Fork { .. });
        if is_shown {
            let first = self.span.map_or_else(|| self.open_window(time), |(first, _)| first);
            self.span = Some((first, time));
        }
        if let Kind::Switch(switch) = kind {
            return self.observe_switch(time, cpu, switch, is_shown);
        }
        if let Kind::SwitchOut(out) = kind {
            return self.observe_switch_out(time, cpu, out, is_shown);
        }
        let subject = match self.tracker.observe(&Event { time, cpu, kind: *kind }) {
            // Perfetto would show a task that is not followed as runnable for ever.
            Some(index) if is_shown && (!self.is_per_task || self.tracker.has_run(index)) => {
                Some(*self.tracker.task(index))
            }
            _ => None,
        };
        let (by, tracepoint) = match (kind, subject) {
            (Kind::SwitchIn(_), task) => {
                self.cpus[cpu as usize].changed = time;
                if let Some(task) = task {
                    self.insert_switch(cpu, time, task);
                }
                return;
            }
            (Kind::Wakeup(wakeup), Some(task)) => {
                (wakeup.by, Tracepoint::Waking(SchedWaking { comm: name(&task), pid: id(&task) }))
            }
            (Kind::Migration(moved), Some(task)) => {
                let (orig_cpu, dest_cpu) = (moved.from as i32, moved.to as i32);
                let event =
                    SchedMigrateTask { comm: name(&task), pid: id(&task), orig_cpu, dest_cpu };
                (moved.by, Tracepoint::MigrateTask(event))
            }
            (Kind::Gap { .. }, _) => return self.open_gap(cpu, time),
            (&Kind::Lost { count }, _) => {
                self.open_gap(cpu, self.cpus[cpu as usize].changed);
                return self.close_gap(cpu, time, Some(count));
            }
            _ => return,
        };
        let by = by.or_else(|| self.tracker.current(cpu).copied());
        self.push(cpu, time, by.map_or(0, |by| by.tid), tracepoint);
    }

    /// Shows the time slices that reach into the window, and gives the time at which the trace starts.
    fn open_window(&mut self, time: u64) -> u64 {
        let has_past = self.cpus.iter().any(|cpu| cpu.changed > 0);
        let start = if has_past { self.window.start.unwrap_or(time) } else { time };
        for cpu in 0..self.cpus.len() as u32 {
            match self.tracker.current(cpu) {
                Some(&task) => self.insert_switch(cpu, start, task),
                None if self.cpus[cpu as usize].changed > 0 => {
                    self.insert_switch(cpu, start, placeholder(cpu))
                }
                None => {}
            }
        }
        start
    }

    fn observe_switch(&mut self, time: u64, cpu: u32, switch: &Switch, is_shown: bool) {
        let outcome = self.tracker.switch(time, cpu, switch);
        let changed = std::mem::replace(&mut self.cpus[cpu as usize].changed, time);
        let (Some((first, _)), true) = (self.span, is_shown) else { return };
        let (prev, next) = (outcome.row.task, *self.tracker.task(outcome.next.index));
        match self.cpus[cpu as usize].shown {
            // With no switch so far, the task has had the CPU all along.
            None => self.insert_switch(cpu, first, prev),
            Some(shown) if shown.tid == prev.tid => {}
            // The thread called exec, and took its leader's tid.
            Some(_) if outcome.row.run.is_some() => self.insert_switch(cpu, time, prev),
            Some(_) => {
                self.insert_switch(cpu, changed.max(first), placeholder(cpu));
                self.insert_switch(cpu, time, prev);
            }
        }
        self.describe_thread(&prev);
        self.switch(cpu, time, &Switch { prev, next, ..*switch });
        self.switches += 1;
    }

    fn observe_switch_out(&mut self, time: u64, cpu: u32, out: &SwitchOut, is_shown: bool) {
        let prev = self.tracker.switch_out(time, cpu, out).row.task;
        self.cpus[cpu as usize].changed = time;
        if is_shown {
            self.insert_switch(cpu, time, prev);
            self.describe_thread(&prev);
            self.switch(cpu, time, &Switch { prev, ..out.to(placeholder(cpu)) });
            self.switches += 1;
        }
    }

    fn open_gap(&mut self, cpu: u32, time: u64) {
        let state = &mut self.cpus[cpu as usize];
        state.changed = state.changed.max(time);
        if let (None, Some((first, _))) = (state.gap_since.replace(time), self.span) {
            self.insert_switch(cpu, time.max(first), placeholder(cpu));
        }
    }

    fn close_gap(&mut self, cpu: u32, time: u64, count: Option<u64>) {
        let state = &mut self.cpus[cpu as usize];
        let (Some(since), Some((first, _))) = (state.gap_since.take(), self.span) else { return };
        let track = state.gaps.get_or_insert_with(|| self.writer.track(format!("CPU {cpu} gaps")));
        let count = count.map(|count| count.to_string());
        let note = count.as_deref().map(|count| ("events", count));
        self.writer.slice(*track, since.clamp(first, time.max(first))..time, "events lost", note);
    }

    /// A switch that was not recorded. Perfetto draws nothing for a thread that sleeps.
    fn insert_switch(&mut self, cpu: u32, time: u64, next: Task) {
        let shown = self.cpus[cpu as usize].shown;
        if shown.is_none_or(|shown| shown.tid != next.tid) {
            let (prev, state) = (shown.unwrap_or_default(), State::SLEEPING);
            self.switch(cpu, time, &Switch { prev, next, state, ..Switch::default() });
        }
    }

    fn switch(&mut self, cpu: u32, time: u64, switch: &Switch) {
        let event = SchedSwitch {
            prev_comm: name(&switch.prev),
            prev_pid: id(&switch.prev),
            prev_prio: switch.prev_prio.map(i32::from),
            prev_state: self.state_bits(switch.state),
            next_comm: name(&switch.next),
            next_pid: id(&switch.next),
            next_prio: switch.next_prio.map(i32::from),
        };
        self.cpus[cpu as usize].shown = Some(switch.next);
        self.push(cpu, time, switch.prev.tid, Tracepoint::Switch(event));
    }

    /// The last two bits mean other things before Linux 4.14, which is what Perfetto assumes.
    fn state_bits(&self, State(letter): State) -> i64 {
        let letters = &b"SDTtXZPI"[..if self.knows_kernel { 8 } else { 6 }];
        match letter {
            b'R' | b'W' => 0,
            _ => 1 << letters.iter().position(|&known| known == letter).unwrap_or(0),
        }
    }

    /// Switches do not say which process a thread is in.
    fn describe_thread(&mut self, task: &Task) {
        let Some(pid) = task.pid else { return };
        if !task.is_idle() && self.described.get(&task.tid) != Some(task) {
            self.described.insert(task.tid, *task);
            let thread = Thread { tid: id(task), name: name(task), tgid: pid as i32 };
            self.writer.data(Data::ProcessTree(ProcessTree { threads: vec![thread] }));
            if pid == task.tid {
                self.writer.name_process(pid, &name(task));
            }
        }
    }

    fn push(&mut self, cpu: u32, timestamp: u64, pid: u32, event: Tracepoint) {
        let bundle = &mut self.cpus[cpu as usize].bundle;
        bundle.push(FtraceEvent { timestamp, pid, event: Some(event) });
        if bundle.len() >= BUNDLE_EVENTS {
            self.flush(cpu);
        }
    }

    fn flush(&mut self, cpu: u32) {
        let bundle = &mut self.cpus[cpu as usize].bundle;
        if !bundle.is_empty() {
            let event = std::mem::replace(bundle, Vec::with_capacity(BUNDLE_EVENTS));
            self.writer.data(Data::FtraceEvents(FtraceEventBundle { cpu, event }));
        }
    }
}

fn placeholder(cpu: u32) -> Task {
    Task::new(PLACEHOLDER_TID + cpu, None, b"[unknown]")
}

fn id(task: &Task) -> i32 {
    task.tid as i32
}

fn name(task: &Task) -> String {
    if task.is_idle() { "swapper".into() } else { task.name.text().into_owned() }
}
