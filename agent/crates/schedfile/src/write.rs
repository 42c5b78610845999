//! Writes events as the tracepoints that `perf sched record` would have recorded.

use std::io::{self, Seek, Write};

use runlag_perfdata::constants::PERF_TYPE_TRACEPOINT;
use runlag_perfdata::{
    Attr, AttrFlags, Body, Comm, Header, Sample, SampleFormat, SampleId, Writer,
};
use runlag_sched::{Event, Kind, Name, State, Task};
use rustc_hash::FxHashMap;

use crate::formats::{Abi, STATE_LETTERS, Tracepoint};

const TRACEPOINTS: [Tracepoint; 4] =
    [Tracepoint::Switch, Tracepoint::Waking, Tracepoint::WakeupNew, Tracepoint::Migration];
const CLOCK_MONOTONIC: i32 = 1;
const DEFAULT_PRIO: i16 = 120;
/// Readers hold a few rounds in memory.
const ROUND_EVENTS: u64 = 4096;

/// Takes events in time order. Run-time charges, call chains, cgroups and what a source has
/// measured itself are not written.
pub struct EventWriter<W> {
    writer: Writer<W>,
    /// What the file has said of each tid.
    known: FxHashMap<u32, Known>,
    raw: Vec<u8>,
    samples: u64,
    makes_rounds: bool,
    span: Option<(u64, u64)>,
}

#[derive(Clone, Copy, Default)]
struct Known {
    pid: Option<u32>,
    name: Name,
    prio: Option<i16>,
}

/// Numbered as a kernel would, so that a cut file can still be read.
fn id(tracepoint: Tracepoint) -> u64 {
    match tracepoint {
        Tracepoint::Waking => 301,
        Tracepoint::Wakeup => 302,
        Tracepoint::WakeupNew => 303,
        Tracepoint::Switch => 304,
        Tracepoint::Migration => 305,
    }
}

impl<W: Write + Seek> EventWriter<W> {
    /// Adds the scheduler's events to `header`, which describes the host. Times are those of
    /// `CLOCK_MONOTONIC`.
    pub fn new(out: W, mut header: Header) -> io::Result<Self> {
        for tracepoint in TRACEPOINTS {
            let (name, id) = (format!("sched:{}", tracepoint.name()), id(tracepoint));
            let mut attr = Attr::new(&name, PERF_TYPE_TRACEPOINT, id, vec![id]);
            attr.sample_format |= SampleFormat::PERIOD | SampleFormat::RAW;
            attr.flags |= AttrFlags::USE_CLOCKID;
            header.add_attr(Attr { clockid: CLOCK_MONOTONIC, ..attr });
        }
        let formats = TRACEPOINTS.map(|tracepoint| tracepoint.format(id(tracepoint), Abi::USUAL));
        header.set_tracepoint_formats("sched", &formats);
        let (known, raw, samples, span) = Default::default();
        Ok(Self {
            writer: Writer::new(out, header)?,
            known,
            raw,
            samples,
            span,
            makes_rounds: true,
        })
    }

    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        match &event.kind {
            Kind::Switch(switch) => {
                self.begin(Tracepoint::Switch, Some(&switch.prev));
                self.put_task(event, &switch.prev, switch.prev_prio)?;
                self.raw.extend(state_bits(switch.state).to_le_bytes());
                self.put_task(event, &switch.next, switch.next_prio)?;
                self.finish_sample(event, Tracepoint::Switch, Some(&switch.prev))
            }
            Kind::Wakeup(wakeup) => {
                let kind = if wakeup.is_new { Tracepoint::WakeupNew } else { Tracepoint::Waking };
                self.begin(kind, wakeup.by.as_ref());
                self.put_task(event, &wakeup.task, None)?;
                // -1 where it is unknown.
                self.raw.extend(wakeup.target_cpu.unwrap_or(u32::MAX).to_le_bytes());
                self.finish_sample(event, kind, wakeup.by.as_ref())
            }
            Kind::Migration(migration) => {
                self.begin(Tracepoint::Migration, migration.by.as_ref());
                self.put_task(event, &migration.task, None)?;
                self.raw
                    .extend([migration.from, migration.to].map(u32::to_le_bytes).as_flattened());
                self.finish_sample(event, Tracepoint::Migration, migration.by.as_ref())
            }
            Kind::Named(task) => self.learn(event, task).map(drop),
            Kind::Fork { parent, child } => {
                self.known.remove(&child.tid);
                let parent_pid = self.known.get(parent).and_then(|known| known.pid);
                if let Some((pid, ppid)) = child.pid.zip(parent_pid) {
                    let id = sample_id(event, Tracepoint::Switch, parent_pid, Some(*parent));
                    let [pid, ppid, tid, ptid] =
                        [pid, ppid, child.tid, *parent].map(|id| id as i32);
                    let fork =
                        runlag_perfdata::Task { pid, ppid, tid, ptid, timestamp: event.time };
                    self.writer.record(&Body::Fork(fork), &id)?;
                }
                self.learn(event, child).map(drop)
            }
            Kind::Lost { count } => {
                let id = sample_id(event, Tracepoint::Switch, None, None);
                self.writer.record(&Body::Lost { id: id.id.unwrap_or(0), count: *count }, &id)
            }
            _ => Ok(()),
        }
    }

    /// For records of other events. From now on, the caller ends the file's rounds.
    pub fn shared(&mut self) -> &mut Writer<W> {
        self.makes_rounds = false;
        &mut self.writer
    }

    /// Completes the file and gives `out` back.
    pub fn finish(mut self) -> io::Result<W> {
        if let Some((first, last)) = self.span {
            self.writer.header_mut().set_sample_times(first, last);
        }
        self.writer.finish()
    }

    fn begin(&mut self, tracepoint: Tracepoint, running: Option<&Task>) {
        let tid = running.map_or(u32::MAX, |task| task.tid);
        self.raw.clear();
        self.raw.extend([id(tracepoint) as u32, tid].map(u32::to_le_bytes).as_flattened());
    }

    /// Appends a task's name, tid and priority.
    fn put_task(&mut self, event: &Event, task: &Task, prio: Option<i16>) -> io::Result<()> {
        let known = self.learn(event, task)?;
        known.prio = prio.or(known.prio);
        let Known { name, prio, .. } = *known;
        let name = if task.is_idle() {
            Name::new(format!("swapper/{}", event.cpu).as_bytes())
        } else {
            name
        };
        self.raw.extend(name.padded());
        self.raw.extend(task.tid.to_le_bytes());
        self.raw.extend(i32::from(prio.unwrap_or(DEFAULT_PRIO)).to_le_bytes());
        Ok(())
    }

    fn finish_sample(
        &mut self,
        event: &Event,
        tracepoint: Tracepoint,
        running: Option<&Task>,
    ) -> io::Result<()> {
        let pid = match running {
            Some(task) if task.is_idle() => Some(0),
            Some(task) => self.learn(event, task)?.pid,
            None => None,
        };
        let id = sample_id(event, tracepoint, pid, running.map(|task| task.tid));
        self.writer.sample(&Sample { id, raw: &self.raw, ..Sample::default() })?;
        self.span = Some((self.span.map_or(event.time, |(first, _)| first), event.time));
        self.samples += 1;
        if self.makes_rounds && self.samples.is_multiple_of(ROUND_EVENTS) {
            self.writer.record(&Body::FinishedRound, &SampleId::default())?;
        }
        Ok(())
    }

    /// perf takes names from COMM records, so each new name gets one.
    fn learn(&mut self, event: &Event, task: &Task) -> io::Result<&mut Known> {
        let known = self.known.entry(task.tid).or_default();
        let name = if task.name.is_empty() { known.name } else { task.name };
        let pid = task.pid.or(known.pid);
        if (name, pid) != (known.name, known.pid) && !task.is_idle() {
            (known.name, known.pid) = (name, pid);
            let id = sample_id(event, Tracepoint::Switch, pid, Some(task.tid));
            let (pid, tid) = (id.pid.unwrap_or(-1), task.tid as i32);
            let comm = Comm { pid, tid, name: name.bytes(), is_exec: false };
            self.writer.record(&Body::Comm(comm), &id)?;
        }
        Ok(known)
    }
}

fn sample_id(
    event: &Event,
    tracepoint: Tracepoint,
    pid: Option<u32>,
    tid: Option<u32>,
) -> SampleId {
    let [pid, tid] = [pid, tid].map(|id| id.map(|id| id as i32));
    SampleId { pid, tid, time: Some(event.time), id: Some(id(tracepoint)), cpu: Some(event.cpu) }
}

fn state_bits(state: State) -> u64 {
    match STATE_LETTERS.iter().position(|&letter| letter == state.0) {
        Some(bit) => 1 << bit,
        None => u64::from(state != State::RUNNABLE),
    }
}
