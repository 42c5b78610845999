//! Turns records into events, in file order.

use runlag_perfdata::{Body, Endianness, Record, Sample, kind};
use runlag_sched::{Event, Kind, MAX_CPUS, Migration, Switch, Task, Wakeup};

use crate::ids::Ids;
use crate::tracepoints::{Fields, Tracepoint};
use crate::{Options, Sorter, Stacks};

type Result<T> = runlag_perfdata::Result<T>;

/// The `cpu` of an event whose ids are in the recorder's pid namespace.
pub(crate) const SIDEBAND: u32 = u32::MAX;

pub(crate) struct Decoder {
    tracepoints: Vec<Option<Tracepoint>>,
    wants_runtimes: bool,
    cpus: Vec<Cpu>,
    pub ids: Ids,
    pub stacks: Option<Stacks>,
    /// Dropped events, as the rings reported them, and as the kernel's counters had them at the
    /// end. Only the second includes a loss after which nothing more was recorded.
    pub lost: [u64; 2],
}

#[derive(Clone, Copy, Default)]
struct Cpu {
    latest: u64,
    has_switched: bool,
}

impl Decoder {
    pub fn new(
        tracepoints: Vec<Option<Tracepoint>>,
        options: Options,
        stacks: Option<Stacks>,
    ) -> Self {
        let cpus = vec![Cpu::default(); MAX_CPUS as usize];
        let wants_runtimes = options.runtimes;
        Self { tracepoints, wants_runtimes, cpus, ids: Ids::default(), stacks, lost: [0; 2] }
    }

    #[inline]
    pub fn decode(&mut self, record: &Record, events: &mut Sorter) -> Result<()> {
        if record.kind != kind::SAMPLE {
            return self.sideband(record, events);
        }
        let index = record.attr_index().ok_or_else(|| record.damaged("event id"))?;
        if self.tracepoints.get(index).is_some_and(Option::is_some) {
            let sample = record.sample(&record.header.attrs()[index])?;
            self.sample(index, &sample, record.header.endian, events)
                .ok_or_else(|| record.damaged("scheduler event"))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn sample(
        &mut self,
        index: usize,
        sample: &Sample,
        endian: Endianness,
        events: &mut Sorter,
    ) -> Option<()> {
        let (time, cpu, raw) = (sample.id.time?, sample.id.cpu?, sample.raw);
        let Tracepoint { current, fields } = self.tracepoints[index].as_ref()?;
        let state = self.cpus.get_mut(cpu as usize)?;
        state.latest = time;
        let running = current.integer(raw, endian)? as u32;
        let mut by = || {
            let pid = self.ids.pid(running, &sample.id);
            (running != u32::MAX).then(|| Task::new(running, pid, b""))
        };
        let kind = match fields {
            Fields::Switch(fields) => {
                state.has_switched = true;
                let prev = fields.prev.read(raw, endian)?;
                let stacks = self.stacks.as_mut().filter(|_| !prev.is_idle());
                Kind::Switch(Switch {
                    prev: Task { pid: self.ids.pid(prev.tid, &sample.id), ..prev },
                    next: fields.next.read(raw, endian)?,
                    prev_prio: Some(fields.prev_prio.integer(raw, endian)? as i16),
                    next_prio: Some(fields.next_prio.integer(raw, endian)? as i16),
                    state: fields.letters.state(fields.state.integer(raw, endian)? as u64),
                    stack: stacks.map_or(0, |stacks| stacks.number(sample, endian)),
                    cgroup: 0,
                })
            }
            Fields::Wakeup { task, is_new } => {
                Kind::Wakeup(Wakeup { task: task.read(raw, endian)?, by: by(), is_new: *is_new })
            }
            Fields::Migration { task, from, to } => Kind::Migration(Migration {
                task: task.read(raw, endian)?,
                by: by(),
                from: from.integer(raw, endian)? as u32,
                to: to.integer(raw, endian)? as u32,
            }),
            Fields::Runtime { .. }
                if !self.wants_runtimes && (state.has_switched || running == 0) =>
            {
                return Some(());
            }
            Fields::Runtime { task, duration } => Kind::Runtime {
                task: task.read(raw, endian)?,
                duration: duration.integer(raw, endian)? as u64,
            },
            Fields::Fork { parent, child } => Kind::Fork {
                parent: parent.integer(raw, endian)? as u32,
                child: child.read(raw, endian)?,
            },
        };
        events.push(Event { time, cpu, kind });
        Some(())
    }

    fn sideband(&mut self, record: &Record, events: &mut Sorter) -> Result<()> {
        const DROPPED_BY_FILTER: u16 = 1 << 15;
        match record.kind {
            kind::COMM | kind::FORK | kind::LOST | kind::LOST_SAMPLES => {}
            kind::MMAP | kind::MMAP2 if self.stacks.is_some() => {}
            _ => return Ok(()),
        }
        let (id, body) = (record.sample_id()?, record.parse()?);
        // perf describes the tasks that already exist with time 0 or -1.
        let time = id.time.filter(|&time| time != u64::MAX).unwrap_or(0);
        if let Some(stacks) = &mut self.stacks {
            stacks.observe(time, &body);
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
                let start = self.cpus.get(cpu as usize).ok_or(record.damaged("CPU"))?.latest;
                events.push(Event { time: start, cpu, kind: Kind::Gap { until: time } });
                events.push(Event { time: time.max(start), cpu, kind: Kind::Lost { count } });
                return Ok(());
            }
            Body::LostSamples { count } if record.misc & DROPPED_BY_FILTER == 0 => {
                self.lost[1] = self.lost[1].saturating_add(count);
                return Ok(());
            }
            _ => return Ok(()),
        };
        events.push(Event { time, cpu: SIDEBAND, kind });
        Ok(())
    }
}
