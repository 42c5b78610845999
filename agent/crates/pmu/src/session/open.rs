//! Opens a session's events.

use std::fs::File;
use std::io;

use runlag_perfdata::{Attr, AttrFlags};
use rustix::param::page_size;

use super::cpu::Cpu;
use super::reading::Reading;
use super::trace::Trace;
use super::{Session, Setup, cgroup_inode};
use crate::event::{Event, Target};
use crate::ring::Ring;
use crate::scope::threads_of;
use crate::{Description, Error, Plan, Scope, attrs, clock, filter, online_cpus};

/// TRBE refuses a single page, and on some cores spends a page on each start.
const SMALLEST_AUX_PAGES: usize = 16;

fn aux_bytes(wanted: usize, page_size: usize) -> usize {
    wanted.max(SMALLEST_AUX_PAGES * page_size).next_power_of_two()
}

impl Session {
    /// Tracing starts with [`resume`](Self::resume). `now` reads the caller's clock.
    pub fn open(plan: &Plan, setup: &Setup, now: fn() -> u64) -> Result<Self, Error> {
        let online = online_cpus();
        let is_chosen = |cpu: &u32| setup.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu));
        let traced: Vec<_> =
            online.iter().copied().filter(|cpu| is_chosen(cpu) && plan.has_unit(*cpu)).collect();
        if traced.is_empty() {
            return Err(Error::NoCpu);
        }
        let awaits_exec = matches!(setup.scope, Scope::Children | Scope::PausedChild(_));
        let is_per_task = awaits_exec || matches!(setup.scope, Scope::Processes(_));
        let filter = filter::resolve(&setup.filter, plan, is_per_task)?;
        // Images and threads each take descriptors.
        crate::descriptors::raise_descriptor_limit();

        let aux_bytes = aux_bytes(setup.aux_bytes, page_size());
        let record_bytes = (aux_bytes / 8).clamp(64 << 10, 512 << 10);
        let sideband = attrs::sideband_attr(plan.traces_kernel());
        let cpus = online.iter().map(|&cpu| open_sideband(&sideband, cpu, record_bytes));
        let cpus = cpus.collect::<Result<Vec<_>, _>>()?;
        let time = cpus[0].sideband_ring.time_conversion().ok_or(Error::NoClock)?;

        let mut attr = plan.attr.clone();
        // The kernel maps no ring for an event that both follows a thread and is inherited.
        attr.flags.set(AttrFlags::INHERIT, is_per_task && !plan.is_per_thread);
        attr.flags.set(AttrFlags::ENABLE_ON_EXEC, awaits_exec);
        let (traces, cgroup_inode) = (Vec::new(), cgroup_inode(&setup.scope));
        let mut opener = Opener {
            attr,
            filter: &filter,
            aux_bytes,
            record_bytes,
            setup,
            plan,
            cpus: &traced,
            traces,
            unshared: Vec::new(),
        };
        let opened_at = time.nanoseconds(clock::counter());
        opener.open_all()?;
        let Opener { mut traces, unshared, .. } = opener;
        traces.sort_by_key(|trace| trace.owner);

        let description = Description {
            plan: plan.clone(),
            cpus: traced,
            threads: traces.iter().filter(|_| plan.is_per_thread).map(|it| it.owner).collect(),
            online,
            time,
            opened_at,
            is_selective: setup.scope != Scope::Host,
            is_snapshot: setup.overwrites,
            filter,
        };
        let setup = setup.clone();
        let mut session = Self {
            description,
            cpus,
            traces,
            _unshared: unshared,
            setup,
            cgroup_inode,
            now,
            traced_since: None,
            checked_at: 0,
            is_stale: false,
        };
        session.checked_at = session.perf_time();
        // The exec starts those, and the caller itself is to stay untraced.
        session.traced_since = awaits_exec.then_some(session.checked_at);
        Ok(session)
    }
}

fn open_sideband(attr: &Attr, cpu: u32, bytes: usize) -> Result<Cpu, Error> {
    let open = |attr| Event::open(attr, 0, Target::Everything, Some(cpu));
    // Mapping records can carry build ids from Linux 5.12 on.
    let older = Attr { flags: attr.flags - AttrFlags::BUILD_ID, ..attr.clone() };
    let event = open(attr).or_else(|_| open(&older)).map_err(Error::kernel("open a perf event"))?;
    let ring = Ring::map(&event, bytes).map_err(Error::kernel("map a ring"))?;
    event.enable().map_err(Error::kernel("enable a perf event"))?;
    Ok(Cpu::new(cpu, event, ring))
}

struct Opener<'a> {
    attr: Attr,
    filter: &'a str,
    aux_bytes: usize,
    record_bytes: usize,
    setup: &'a Setup,
    plan: &'a Plan,
    cpus: &'a [u32],
    traces: Vec<Trace>,
    unshared: Vec<Event>,
}

impl Opener<'_> {
    fn open_all(&mut self) -> Result<(), Error> {
        let setup = self.setup;
        match &setup.scope {
            Scope::Host => self.open(Target::Everything),
            Scope::Children => self.open(Target::Thread(0)),
            Scope::PausedChild(pid) => self.open(Target::Thread(*pid)),
            Scope::Cgroup(folder) => {
                let folder = File::open(folder).map_err(Error::kernel("open the cgroup"))?;
                self.open(Target::Cgroup(&folder))
            }
            Scope::Processes(pids) => pids.iter().try_for_each(|&pid| {
                let (threads, mut is_there) = (threads_of(pid), false);
                for &tid in &threads {
                    match self.open(Target::Thread(tid)) {
                        Err(Error::Kernel { error, .. }) if is_gone(&error) => {}
                        outcome => is_there = outcome.map(|()| true)?,
                    }
                }
                // Those that began meanwhile. The ones that have inherited the event refuse.
                for tid in threads_of(pid).into_iter().filter(|tid| !threads.contains(tid)) {
                    let _ = self.open(Target::Thread(tid));
                }
                if is_there { Ok(()) } else { Err(Error::NoProcess(pid)) }
            }),
        }
    }

    fn open(&mut self, target: Target) -> Result<(), Error> {
        if !self.plan.is_per_thread {
            // If a child inherits all of a thread's events, the kernel swaps the two's instead of
            // switching them, and a flush then misses the thread. One that is not inherited stops that.
            if let Target::Thread(_) = target {
                let event = Event::open(&attrs::dummy_attr(), 0, target, None);
                self.unshared.push(event.map_err(Error::kernel("open a perf event"))?);
            }
            return self.cpus.iter().try_for_each(|&cpu| self.open_for(cpu, target, Some(cpu)));
        }
        match target {
            // The sink would hand both threads' trace to whichever stopped last.
            _ if self.plan.shares_sink() && !self.traces.is_empty() => Err(Error::PerThread(
                "a shared CoreSight sink can trace only one thread, and several were selected",
            )),
            Target::Thread(tid @ 1..) => self.open_for(tid, target, None),
            _ => Err(Error::PerThread("give a command to run, or --hw-trace-pid")),
        }
    }

    /// All events of an owner write to the rings of its first.
    fn open_for(&mut self, owner: u32, target: Target, cpu: Option<u32>) -> Result<(), Error> {
        let Self { aux_bytes, setup, .. } = *self;
        let reading = Reading::new(self.plan, setup.overwrites);
        let event = Event::open(&self.attr, reading.watermark(aux_bytes) as u32, target, cpu)
            .map_err(Error::kernel("open the trace event"))?;
        if !self.filter.is_empty() {
            event.set_filter(self.filter).map_err(Error::kernel("set the address filter"))?;
        }
        let tid = if let Target::Thread(tid) = target { Some(tid) } else { None };
        if let Some(trace) = self.traces.iter_mut().find(|trace| trace.owner == owner) {
            event.write_to(&trace.events[0].1).map_err(Error::kernel("share a ring"))?;
            trace.events.push((tid, event));
            return Ok(());
        }
        let mut ring = Ring::map(&event, self.record_bytes).map_err(Error::kernel("map a ring"))?;
        if let Err(error) = ring.map_aux(&event, aux_bytes, reading == Reading::Overwritten) {
            let is_sink_full = self.plan.shares_sink()
                && !self.traces.is_empty()
                && error.raw_os_error() == Some(libc::ENOMEM);
            return Err(match is_sink_full {
                true => Error::SinkFull(self.traces.len()),
                false => Error::kernel("map the AUX ring")(error),
            });
        }
        self.traces.push(Trace::new(owner, (tid, event), ring, aux_bytes as u64, reading));
        Ok(())
    }
}

fn is_gone(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESRCH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_smallest_ring_has_several_pages_of_any_size() {
        assert_eq!([aux_bytes(1, 4 << 10), aux_bytes(1, 64 << 10)], [64 << 10, 1 << 20]);
        assert_eq!(aux_bytes(3 << 20, 64 << 10), 4 << 20);
    }
}
