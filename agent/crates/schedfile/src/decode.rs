//! Turns records into events, in file order.

use runlag_perfdata::{Body, Endianness, Record, kind};
use runlag_sched::{Kind, MAX_CPUS, Migration, Name, Switch, SwitchOut, Task, Wakeup};

use crate::coverage::CoverageDetector;
use crate::ids::Ids;
use crate::tracepoints::{Fields, Tracepoint};
use crate::{Chunker, Options, SharedStacks, per_task};

type Result<T> = runlag_perfdata::Result<T>;

/// The `cpu` of an event whose ids are in the recorder's pid namespace.
pub(crate) const SIDEBAND: u32 = u32::MAX;

pub(crate) struct Decoder {
    tracepoints: Vec<Option<Tracepoint>>,
    wants_runtimes: bool,
    cpus: Vec<Cpu>,
    switched_cpus: usize,
    pub ids: Ids,
    pub detector: CoverageDetector,
    /// The event whose switch and exit records are used in a recording of chosen tasks.
    switch_record_attr: Option<usize>,
    /// Tasks that have switched out, by their tid in the recorder's own pid namespace.
    pub host_ids: Vec<(u32, Task)>,
    stacks: Option<SharedStacks>,
    /// Dropped events, as the rings reported them, and as the kernel's counters had them at the
    /// end. Only the second includes a loss after which nothing more was recorded.
    pub lost: [u64; 2],
}

#[derive(Clone, Copy, Default)]
struct Cpu {
    latest: u64,
    /// All of its events up to this time have been read.
    complete: u64,
    has_switched: bool,
}

impl Decoder {
    /// `rings` is the number of CPUs that were recorded, as far as the header shows.
    pub fn new(
        tracepoints: Vec<Option<Tracepoint>>,
        rings: usize,
        options: Options,
        stacks: Option<SharedStacks>,
        detector: CoverageDetector,
        switch_record_attr: Option<usize>,
    ) -> Self {
        let mut ids = Ids::default();
        // Without tracepoints, all ids are of one namespace.
        if tracepoints.iter().all(Option::is_none) {
            ids.is_root = Some(true);
        }
        let cpus = vec![Cpu::default(); rings.min(MAX_CPUS as usize)];
        let wants_runtimes = options.runtimes;
        Self {
            tracepoints,
            wants_runtimes,
            cpus,
            switched_cpus: 0,
            ids,
            detector,
            switch_record_attr,
            host_ids: Vec::new(),
            stacks,
            lost: [0; 2],
        }
    }

    #[inline(always)]
    pub fn decode(&mut self, record: &Record, events: &mut Chunker) -> Result<()> {
        if record.kind != kind::SAMPLE {
            return self.sideband(record, events);
        }
        let index = record.attr_index().ok_or_else(|| record.damaged("event id"))?;
        match self.tracepoints.get(index) {
            Some(Some(Tracepoint { fields: Fields::Runtime { .. }, .. }))
                if !self.wants_runtimes && self.switched_cpus == self.cpus.len() => {}
            Some(Some(_)) => {
                // One copy for each byte order, in which that is a constant.
                match record.header.endian {
                    Endianness::LittleEndian => self.sample::<false>(index, record, events),
                    Endianness::BigEndian => self.sample::<true>(index, record, events),
                }
                .ok_or_else(|| record.damaged("scheduler event"))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// In a round perf empties the rings in the order of their CPUs, so each was read after every
    /// event of the rings before it, and after `previous_round`. Gives the latest time so far.
    pub fn finish_round(&mut self, previous_round: u64) -> u64 {
        let mut read_after = previous_round;
        for cpu in &mut self.cpus {
            read_after = read_after.max(cpu.latest);
            cpu.complete = read_after;
        }
        read_after
    }

    /// A cut file lacks a different share of each CPU's events. So does one in which a ring was
    /// still full at the end.
    pub fn finish(&self, is_whole: bool, events: &mut Chunker) {
        let has_silent_loss = self.lost[1] > self.lost[0];
        if is_whole && !has_silent_loss {
            return;
        }
        for (cpu, state) in (0..).zip(&self.cpus) {
            let time =
                if has_silent_loss { state.latest } else { state.latest.max(state.complete) };
            events.push(time, cpu, Kind::Gap { until: u64::MAX });
        }
    }

    #[inline(never)]
    fn sample<const IS_BIG_ENDIAN: bool>(
        &mut self,
        index: usize,
        record: &Record,
        events: &mut Chunker,
    ) -> Option<()> {
        let endian = if IS_BIG_ENDIAN { Endianness::BigEndian } else { Endianness::LittleEndian };
        let sample = record.sample(&record.header.attrs()[index]).ok()?;
        let (time, cpu, raw) = (sample.id.time?, sample.id.cpu?, sample.raw);
        let Tracepoint { current, fields } = self.tracepoints[index].as_ref()?;
        let state = cpu_state(&mut self.cpus, cpu)?;
        state.latest = time;
        let running = current.integer(raw, endian)? as u32;
        match fields {
            Fields::Switch(fields) => {
                if !state.has_switched {
                    state.has_switched = true;
                    self.switched_cpus += 1;
                }
                let prev = fields.prev.read(raw, endian)?;
                let stack = match &self.stacks {
                    Some(stacks) if !prev.is_idle() => stacks.lock().number(&sample, endian),
                    _ => 0,
                };
                let switch = Switch {
                    prev: Task { pid: self.ids.pid(prev.tid, &sample.id), ..prev },
                    next: fields.next.read(raw, endian)?,
                    prev_prio: Some(fields.prev_prio.integer(raw, endian)? as i16),
                    next_prio: Some(fields.next_prio.integer(raw, endian)? as i16),
                    state: fields.letters.state(fields.state.integer(raw, endian)? as u64),
                    stack,
                    cgroup: 0,
                };
                if self.detector.coverage.is_per_task() {
                    self.push_switch_out(time, cpu, switch, sample.id.tid, events);
                    return Some(());
                }
                events.push(time, cpu, Kind::Switch(switch));
            }
            Fields::Wakeup { task, is_new } => {
                let (task, by) = (task.read(raw, endian)?, self.ids.task(running, &sample.id));
                events.push(
                    time,
                    cpu,
                    Kind::Wakeup(Wakeup { task, by, is_new: *is_new, target_cpu: None }),
                );
            }
            Fields::Migration { task, from, to } => events.push(
                time,
                cpu,
                Kind::Migration(Migration {
                    task: task.read(raw, endian)?,
                    by: self.ids.task(running, &sample.id),
                    from: from.integer(raw, endian)? as u32,
                    to: to.integer(raw, endian)? as u32,
                }),
            ),
            Fields::Runtime { .. }
                if !self.wants_runtimes && (state.has_switched || running == 0) => {}
            Fields::Runtime { task, duration } => events.push(
                time,
                cpu,
                Kind::Runtime {
                    task: task.read(raw, endian)?,
                    duration: duration.integer(raw, endian)? as u64,
                },
            ),
            Fields::Fork { parent, child } => events.push(
                time,
                cpu,
                Kind::Fork {
                    parent: parent.integer(raw, endian)? as u32,
                    child: child.read(raw, endian)?,
                },
            ),
        }
        Some(())
    }

    #[cold]
    fn push_switch_out(
        &mut self,
        time: u64,
        cpu: u32,
        switch: Switch,
        recorded_tid: Option<i32>,
        events: &mut Chunker,
    ) {
        let Switch { prev: task, next, prev_prio: prio, state, stack, .. } = switch;
        if let (Some(false), Some(tid @ 1..)) = (self.ids.is_root, recorded_tid) {
            self.host_ids.push((tid as u32, Task { name: Name::default(), ..task }));
        }
        let out = SwitchOut { task, next: Some(next), prio, state, stack };
        events.push(time, cpu, Kind::SwitchOut(out));
    }

    /// Takes a `SWITCH` or an `EXIT` record.
    fn per_task_record(&mut self, record: &Record, events: &mut Chunker) -> Result<()> {
        // Each event that asks for such records gets a copy.
        let is_chosen = self.switch_record_attr.is_some_and(|it| record.attr_index() == Some(it));
        if !is_chosen || !self.detector.coverage.is_per_task() {
            return Ok(());
        }
        let (id, body) = (record.sample_id()?, record.parse()?);
        let has_tracepoint = self.tracepoints.iter().any(Option::is_some);
        let kind = per_task::event_of(&body, &id, has_tracepoint);
        if let (Some(kind), Some(time), Some(cpu)) = (kind, id.time, id.cpu) {
            cpu_state(&mut self.cpus, cpu).ok_or(record.damaged("CPU"))?.latest = time;
            events.push(time, cpu, kind);
        }
        Ok(())
    }

    #[inline(never)]
    fn sideband(&mut self, record: &Record, events: &mut Chunker) -> Result<()> {
        const DROPPED_BY_FILTER: u16 = 1 << 15;
        match record.kind {
            kind::COMM | kind::FORK | kind::LOST | kind::LOST_SAMPLES => {}
            kind::ID_INDEX | kind::THREAD_MAP => return self.detector.observe(record),
            kind::SWITCH | kind::EXIT => return self.per_task_record(record, events),
            kind::MMAP | kind::MMAP2 if self.stacks.is_some() => {}
            _ => return Ok(()),
        }
        let (id, body) = (record.sample_id()?, record.parse()?);
        // perf describes the tasks that already exist with time 0 or -1.
        let time = id.time.filter(|&time| time != u64::MAX).unwrap_or(0);
        if let Some(stacks) = &self.stacks {
            stacks.lock().observe(time, &body);
        }
        let task = |tid: i32, pid: i32, name| Task::new(tid as u32, pid.try_into().ok(), name);
        let kind = match body {
            Body::Comm(comm) if comm.tid > 0 => Kind::Named(task(comm.tid, comm.pid, comm.name)),
            Body::Fork(fork) if fork.tid > 0 && fork.ptid >= 0 => {
                Kind::Fork { parent: fork.ptid as u32, child: task(fork.tid, fork.pid, b"") }
            }
            Body::Lost { count, .. } => {
                self.lost[0] = self.lost[0].saturating_add(count);
                let cpu = id.cpu.unwrap_or(0);
                let start = cpu_state(&mut self.cpus, cpu).ok_or(record.damaged("CPU"))?.latest;
                events.push(start, cpu, Kind::Gap { until: time });
                events.push(time.max(start), cpu, Kind::Lost { count });
                return Ok(());
            }
            Body::LostSamples { count } if record.misc & DROPPED_BY_FILTER == 0 => {
                self.lost[1] = self.lost[1].saturating_add(count);
                return Ok(());
            }
            _ => return Ok(()),
        };
        events.push(time, SIDEBAND, kind);
        Ok(())
    }
}

#[inline]
fn cpu_state(cpus: &mut Vec<Cpu>, cpu: u32) -> Option<&mut Cpu> {
    if cpu as usize >= cpus.len() && cpu < MAX_CPUS {
        cpus.resize(cpu as usize + 1, Cpu::default());
    }
    cpus.get_mut(cpu as usize)
}
