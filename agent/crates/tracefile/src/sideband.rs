//! perf's records about tasks and mappings, put in time order.

use runlag_decode::{Sideband, Thread};
use runlag_perfdata::constants::{PERF_RECORD_MISC_KERNEL, PERF_RECORD_MISC_USER};
use runlag_perfdata::tracing::Field;
use runlag_perfdata::{Body, Record, SampleId, kind};
use runlag_symbols::Mapping;
use runlag_text::escape;

use crate::Error;
use crate::images::Images;

/// On a FORK that perf made up for a task that was there already. Its mappings follow.
const MISC_FORK_EXEC: u16 = 1 << 13;

enum SidebandEvent {
    /// The kernel's mappings have no pid.
    Map(Option<u32>, Box<Mapping>),
    Name {
        thread: Thread,
        name: Box<str>,
        is_exec: bool,
    },
    Fork {
        parent: Thread,
        child: Thread,
    },
    TextPoke(Box<(u64, Vec<u8>, Vec<u8>)>),
    In {
        cpu: Option<u32>,
        thread: Thread,
    },
    TraceStart {
        cpu: Option<u32>,
        thread: Thread,
    },
    Out {
        cpu: Option<u32>,
        thread: Thread,
        next: Option<Thread>,
    },
    /// The tracepoint that perf used before Linux 4.3. It names no process.
    Tracepoint {
        cpu: Option<u32>,
        thread: Thread,
        next: u32,
    },
}

#[derive(Default)]
pub struct SidebandQueue {
    queue: Vec<(u64, SidebandEvent)>,
    /// The number of `sched_switch` and its `next_pid`, once a sample has called for them.
    sched_switch: Option<Option<(u64, Field)>>,
    has_switch_records: bool,
}

/// A task that has been reaped has the id -1.
fn thread(pid: i32, tid: i32) -> Thread {
    Thread { pid: pid as u32, tid: tid as u32 }
}

impl SidebandQueue {
    pub fn add(&mut self, record: &Record, body: Body, id: &SampleId) -> Result<(), Error> {
        let (cpu, own) = (id.cpu, id.pid.zip(id.tid).map(|(pid, tid)| thread(pid, tid)));
        let event = match (body, own) {
            (Body::Mmap(map), _) => {
                let pid = match map.cpu_mode {
                    PERF_RECORD_MISC_KERNEL => None,
                    0 | PERF_RECORD_MISC_USER if map.is_executable => Some(map.pid as u32),
                    _ => return Ok(()),
                };
                let mapping = Mapping {
                    span: map.address..map.address.saturating_add(map.length),
                    offset: map.file_offset,
                    path: map.path.to_vec(),
                    inode: None,
                    build_id: map.build_id,
                };
                SidebandEvent::Map(pid, Box::new(mapping))
            }
            (Body::Comm(comm), _) => {
                let name = escape(comm.name).into();
                SidebandEvent::Name {
                    thread: thread(comm.pid, comm.tid),
                    name,
                    is_exec: comm.is_exec,
                }
            }
            (Body::Fork(task), _) if record.misc & MISC_FORK_EXEC == 0 => SidebandEvent::Fork {
                parent: thread(task.ppid, task.ptid),
                child: thread(task.pid, task.tid),
            },
            (Body::TextPoke { address, old, new }, _) => {
                SidebandEvent::TextPoke(Box::new((address, old.to_vec(), new.to_vec())))
            }
            (Body::ItraceStart { pid, tid }, _) => {
                SidebandEvent::TraceStart { cpu, thread: thread(pid, tid) }
            }
            (Body::Switch(switch), Some(own)) => {
                self.has_switch_records = true;
                let next = switch.other.map(|(pid, tid)| thread(pid, tid));
                if switch.is_out {
                    SidebandEvent::Out { cpu, thread: own, next }
                } else {
                    SidebandEvent::In { cpu, thread: own }
                }
            }
            (_, Some(thread)) if record.kind == kind::SAMPLE => match self.next_task(record)? {
                Some(next) => SidebandEvent::Tracepoint { cpu, thread, next },
                None => return Ok(()),
            },
            _ => return Ok(()),
        };
        self.queue.push((id.time.filter(|time| *time != u64::MAX).unwrap_or(0), event));
        Ok(())
    }

    fn next_task(&mut self, record: &Record) -> Result<Option<u32>, Error> {
        let sched_switch = self.sched_switch.get_or_insert_with(|| {
            let formats = record.header.tracepoint_formats()?;
            let format = formats.iter().find(|format| format.name == "sched_switch")?;
            Some((format.id, format.field("next_pid")?))
        });
        Ok(match (record.attr(), sched_switch) {
            (Some(attr), Some((id, field))) if attr.tracepoint() == Some(*id) => {
                field.integer(record.sample(attr)?.raw, record.header.endian).map(|tid| tid as u32)
            }
            _ => None,
        })
    }

    pub fn apply(mut self, sideband: &mut Sideband, images: &mut Images) {
        self.apply_until(u64::MAX, sideband, |sideband, time, pid, map| {
            images.map(sideband, time, pid, map)
        });
    }

    /// Keeps the events that are later than `until`. `map` adds each mapping to the sideband.
    pub fn apply_until(
        &mut self,
        until: u64,
        sideband: &mut Sideband,
        mut map: impl FnMut(&mut Sideband, u64, Option<u32>, Mapping),
    ) {
        self.queue.sort_by_key(|(time, _)| *time);
        for (time, event) in self.queue.drain(..self.queue.partition_point(|it| it.0 <= until)) {
            match event {
                SidebandEvent::Map(pid, mapping) => map(sideband, time, pid, *mapping),
                SidebandEvent::Name { thread, name, is_exec } => {
                    sideband.name_thread(thread, time, &name);
                    if is_exec {
                        sideband.exec(thread.pid, time);
                    }
                }
                SidebandEvent::Fork { parent, child } => sideband.fork(parent, child, time),
                SidebandEvent::TextPoke(text_poke) => {
                    sideband.text_poke(time, text_poke.0, &text_poke.1, &text_poke.2)
                }
                SidebandEvent::In { cpu, thread } => sideband.switch_in(cpu, time, thread),
                SidebandEvent::TraceStart { cpu, thread } => {
                    sideband.start_trace(cpu, time, thread)
                }
                SidebandEvent::Out { cpu, thread, next } => {
                    sideband.switch_out(cpu, time, thread, next)
                }
                SidebandEvent::Tracepoint { .. } if self.has_switch_records => {}
                SidebandEvent::Tracepoint { cpu, thread, next } => {
                    let next =
                        sideband.thread(next, time).unwrap_or(Thread { pid: next, tid: next });
                    sideband.switch_out(cpu, time, thread, Some(next));
                    sideband.switch_in(None, time, next);
                }
            }
        }
    }
}
