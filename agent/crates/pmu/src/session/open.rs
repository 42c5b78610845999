//! Opens a session's events.

use std::fs::File;
use std::io;

use runlag_perfdata::{Attr, AttrFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::cpu::{Cpu, Trace};
use super::{Session, Setup, cgroup_inode};
use crate::event::{Event, Target};
use crate::ring::Ring;
use crate::scope::threads_of;
use crate::{Description, Error, Plan, Scope, filter, harvest, online_cpus};

const SMALLEST_AUX_BYTES: usize = 64 << 10;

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
        let is_per_task = matches!(setup.scope, Scope::Processes(_) | Scope::Children);
        let filter = filter::resolve(&setup.filter, plan, is_per_task)?;
        // Images and threads each take descriptors.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

        let aux_bytes = setup.aux_bytes.max(SMALLEST_AUX_BYTES).next_power_of_two();
        let record_bytes = (aux_bytes / 8).clamp(64 << 10, 512 << 10);
        let sideband = harvest::sideband_attr(plan);
        let cpus = online.iter().map(|&cpu| open_sideband(&sideband, cpu, record_bytes));
        let mut cpus = cpus.collect::<Result<Vec<_>, _>>()?;
        let time = cpus[0].sideband_ring.time_conversion().ok_or(Error::NoClock)?;

        let mut attr = plan.attr.clone();
        attr.flags.set(AttrFlags::INHERIT, is_per_task);
        attr.flags.set(AttrFlags::ENABLE_ON_EXEC, setup.scope == Scope::Children);
        let opener = Opener { attr, filter: &filter, aux_bytes, record_bytes, setup };
        let cgroup_inode = cgroup_inode(&setup.scope);
        opener.open_all(&mut Vec::from_iter(
            cpus.iter_mut().filter(|it| traced.contains(&it.number)),
        ))?;

        let description = Description {
            plan: plan.clone(),
            cpus: traced,
            online,
            time,
            is_selective: setup.scope != Scope::Host,
            is_snapshot: setup.overwrites,
            filter,
        };
        let setup = setup.clone();
        let mut session =
            Self { description, cpus, setup, cgroup_inode, now, traced_since: None, checked_at: 0 };
        session.checked_at = session.perf_time();
        // The exec starts those, and the caller itself is to stay untraced.
        session.traced_since =
            (session.setup.scope == Scope::Children).then_some(session.checked_at);
        Ok(session)
    }
}

fn open_sideband(attr: &Attr, cpu: u32, bytes: usize) -> Result<Cpu, Error> {
    let open = |attr| Event::open(attr, 0, Target::Everything, cpu);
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
}

impl Opener<'_> {
    fn open_all(&self, cpus: &mut [&mut Cpu]) -> Result<(), Error> {
        let mut open = |target| cpus.iter_mut().try_for_each(|cpu| self.open(cpu, target));
        match &self.setup.scope {
            Scope::Host => open(Target::Everything),
            Scope::Children => open(Target::Thread(0)),
            Scope::Cgroup(folder) => {
                let folder = File::open(folder).map_err(Error::kernel("open the cgroup"))?;
                cpus.iter_mut().try_for_each(|cpu| self.open(cpu, Target::Cgroup(&folder)))
            }
            Scope::Processes(pids) => pids.iter().try_for_each(|&pid| {
                let (threads, mut is_there) = (threads_of(pid), false);
                for &tid in &threads {
                    match open(Target::Thread(tid)) {
                        Err(Error::Kernel { error, .. }) if is_gone(&error) => {}
                        outcome => is_there = outcome.map(|()| true)?,
                    }
                }
                // Those that began meanwhile. The ones that have inherited the event refuse.
                for tid in threads_of(pid).into_iter().filter(|tid| !threads.contains(tid)) {
                    let _ = open(Target::Thread(tid));
                }
                if is_there { Ok(()) } else { Err(Error::NoProcess(pid)) }
            }),
        }
    }

    /// All events of a CPU write to the rings of its first.
    fn open(&self, cpu: &mut Cpu, target: Target) -> Result<(), Error> {
        let Self { aux_bytes, setup, .. } = *self;
        // An overwriting ring has nothing to wake its reader for.
        let watermark = if setup.overwrites { 0 } else { (aux_bytes / 4) as u32 };
        let event = Event::open(&self.attr, watermark, target, cpu.number)
            .map_err(Error::kernel("open the trace event"))?;
        if !self.filter.is_empty() {
            event.set_filter(self.filter).map_err(Error::kernel("set the address filter"))?;
        }
        let tid = if let Target::Thread(tid) = target { Some(tid) } else { None };
        if let Some(trace) = &mut cpu.trace {
            event.write_to(&trace.events[0].1).map_err(Error::kernel("share a ring"))?;
            trace.events.push((tid, event));
            return Ok(());
        }
        let mut ring = Ring::map(&event, self.record_bytes).map_err(Error::kernel("map a ring"))?;
        ring.map_aux(&event, aux_bytes, setup.overwrites)
            .map_err(Error::kernel("map the AUX ring"))?;
        cpu.trace = Some(Trace::new(vec![(tid, event)], ring, aux_bytes as u64));
        Ok(())
    }
}

fn is_gone(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ESRCH)
}
