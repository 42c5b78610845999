//! Holds the trace hardware, and reads its rings. Dropping a session releases the hardware.

mod cpu;
mod open;
mod reading;
mod recovery;
mod trace;

use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::cpu::Cpu;
use self::recovery::Switch;
use self::trace::{Stop, Trace};
use crate::event::Event;
use crate::{Description, Error, Kind, Readout, Scope, clock, online_cpus};

/// Looking for CPUs that have come and gone interrupts each, so it is done no more often than this.
const CHECK_INTERVAL_NS: u64 = 50_000_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Setup {
    pub scope: Scope,
    /// The CPUs to trace, if not all. Those that are offline or have no trace unit are left out.
    pub cpus: Option<Vec<u32>>,
    /// Address filters in perf's syntax.
    pub filter: String,
    /// For each ring; rounded up to a power of two.
    pub aux_bytes: usize,
    /// Whether new trace replaces old, to be read only by [`Session::snapshot`].
    pub overwrites: bool,
}

pub struct Session {
    description: Description,
    cpus: Vec<Cpu>,
    traces: Vec<Trace>,
    /// Only their being open matters.
    _unshared: Vec<Event>,
    setup: Setup,
    cgroup_inode: Option<u64>,
    now: fn() -> u64,
    /// Since when tracing has been on and not been accounted for; `None` while it pauses.
    traced_since: Option<u64>,
    checked_at: u64,
    is_stale: bool,
}

impl Session {
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// Whether all the chosen processes have ended.
    pub fn has_ended(&self) -> bool {
        self.traces.iter().all(|trace| trace.live().is_none())
    }

    fn perf_time(&self) -> u64 {
        self.description.time.nanoseconds(clock::counter())
    }

    /// Starts tracing, or carries on after a pause.
    pub fn resume(&mut self) -> Result<(), Error> {
        if self.traced_since.is_none() {
            self.traced_since = Some(self.perf_time());
            self.traces.iter().try_for_each(|trace| trace.set_tracing(true))?;
        }
        Ok(())
    }

    /// Waits until a ring is filling up, `other` can be read, or the time has passed.
    pub fn wait(&mut self, timeout: Duration, other: Option<BorrowedFd>) {
        let timeout =
            self.traces.iter().filter_map(|trace| trace.pace).fold(timeout, Duration::min);
        let traces = self.traces.iter().filter_map(Trace::live);
        let events = traces.chain(self.cpus.iter().map(|cpu| &cpu.sideband));
        let mut fds: Vec<_> = events.map(|event| PollFd::new(&event.0, PollFlags::IN)).collect();
        fds.extend(other.map(|other| PollFd::from_borrowed_fd(other, PollFlags::IN)));
        // An interrupted wait is as good as a short one.
        let _ = poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
        let hung_up: Vec<_> = fds.iter().map(|fd| fd.revents().contains(PollFlags::HUP)).collect();
        let traces = self.traces.iter_mut();
        for (trace, has_hung_up) in traces.filter(|trace| trace.live().is_some()).zip(hung_up) {
            if has_hung_up {
                trace.ended += 1;
            }
        }
    }

    /// Takes all that has happened so far. Of overwriting rings it takes only the records.
    pub fn read(&mut self) -> Result<Readout, Error> {
        let is_tracing = self.traced_since.is_some();
        if is_tracing && !self.setup.overwrites && self.description.plan.shares_sink() {
            let readout = self.pause()?;
            return self.resume().map(|()| readout);
        }
        let mut readout = self.begin_readout();
        if is_tracing && !self.setup.overwrites {
            // To learn which threads are running.
            self.cpus.iter_mut().for_each(|cpu| cpu.take_sideband(&mut readout));
            self.traces.iter().try_for_each(|trace| {
                let is_near =
                    |cpu: &&Cpu| self.description.plan.is_per_thread || cpu.number == trace.owner;
                trace.flush(|tid| self.cpus.iter().filter(is_near).any(|cpu| cpu.may_run(tid)))
            })?;
        }
        self.collect(readout)
    }

    /// Stops tracing until [`resume`](Self::resume), and reads the rings. The sideband goes on.
    pub fn pause(&mut self) -> Result<Readout, Error> {
        if self.traced_since.is_some() {
            self.traces.iter().try_for_each(|trace| trace.set_tracing(false))?;
        }
        let readout = Readout { ends_in_pause: true, ..self.begin_readout() };
        self.traced_since = None;
        self.collect(readout)
    }

    /// Reads the records, and all that the overwriting rings hold of one CPU's trace, or of every CPU's.
    pub fn snapshot(&mut self, cpu: Option<u32>) -> Result<Readout, Error> {
        let plan = &self.description.plan;
        let (shares_sink, head_wraps) = (plan.shares_sink(), plan.pmu.kind == Kind::IntelPt);
        let mut readout = self.begin_readout();
        let chosen =
            || self.traces.iter().filter(|it| shares_sink || cpu.is_none_or(|cpu| it.owner == cpu));
        chosen().try_for_each(|trace| trace.set_tracing(false))?;
        readout.chunks.extend(chosen().map(|trace| trace.copy_ring(head_wraps)));
        chosen().try_for_each(|trace| trace.set_tracing(true))?;
        self.collect(readout)
    }

    fn begin_readout(&self) -> Readout {
        let (reference, now) = clock::pair(self.now);
        let until = self.description.time.nanoseconds(reference);
        let traced = self.traced_since.map_or(0, |since| until.saturating_sub(since));
        let traced_ns = traced * self.description.cpus.len() as u64;
        Readout {
            until,
            reference,
            clock_offset: now.wrapping_sub(until),
            traced_ns,
            ..Readout::default()
        }
    }

    /// The sideband is read last, so that it covers all the trace.
    fn collect(&mut self, mut readout: Readout) -> Result<Readout, Error> {
        let mut full_since = Vec::new();
        for trace in &mut self.traces {
            let stopped_at = match trace.take(&mut readout)? {
                Some(Stop::Full(time)) => Some(time),
                Some(Stop::Vmx) => {
                    self.is_stale = true;
                    Some(0)
                }
                None => None,
            };
            full_since.push(stopped_at);
            if let Some((stopped_at, since)) = stopped_at.zip(self.traced_since) {
                let missed = readout.until.saturating_sub(stopped_at.max(since));
                readout.traced_ns = readout.traced_ns.saturating_sub(missed);
                // The kernel's own disabling may still be on its way, or have hit only one thread.
                trace.set_tracing(false).and_then(|()| trace.set_tracing(true))?;
            }
        }
        readout.sideband_until = self.perf_time();
        self.cpus.iter_mut().for_each(|cpu| cpu.take_sideband(&mut readout));
        if self.description.is_selective {
            self.recover(&full_since, &mut readout)?;
        }
        if self.traced_since.is_some() {
            self.traced_since = Some(readout.until);
        }
        if !self.is_stale && readout.until > self.checked_at + CHECK_INTERVAL_NS {
            let passed = readout.until - std::mem::replace(&mut self.checked_at, readout.until);
            self.is_stale = self.cpus.iter_mut().any(|cpu| cpu.has_been_offline(passed))
                || online_cpus() != self.description.online
                || cgroup_inode(&self.setup.scope) != self.cgroup_inode;
        }
        readout.is_stale = self.is_stale;
        Ok(readout)
    }

    /// Enables the events that have gone off since their ring was full. See [`recovery`].
    fn recover(&mut self, full_since: &[Option<u64>], readout: &mut Readout) -> Result<(), Error> {
        let has_been_full = self.traces.iter().any(|trace| trace.marked.is_some());
        if !has_been_full && full_since.iter().all(Option::is_none) {
            return Ok(());
        }
        let switches = recovery::switches(&readout.records);
        let mut traced = recovery::traced_processes(&readout.records);
        if let Scope::Processes(pids) = &self.setup.scope {
            traced.extend(pids);
        }
        let (is_per_thread, mut has_holes) = (self.description.plan.is_per_thread, false);
        for (trace, full_since) in self.traces.iter_mut().zip(full_since) {
            let owner = trace.owner;
            let is_own = move |it: &Switch| owner == if is_per_thread { it.tid } else { it.cpu };
            let own = switches.iter().copied().filter(is_own);
            let off_since = trace.marked.as_mut().and_then(|marked| marked.take_off(own.clone()));
            if let Some(since) = *full_since {
                let own = own.filter(|it| traced.contains(&it.pid));
                trace.marked.get_or_insert_default().add(since, own);
            }
            // Not all traced threads are known. For an event that is on, this interrupts no CPU.
            if trace.marked.is_some() && self.traced_since.is_some() {
                trace.set_tracing(true)?;
            }
            if let Some(off_since) = off_since {
                let missed = readout.until.saturating_sub(off_since);
                readout.traced_ns = readout.traced_ns.saturating_sub(missed);
                trace.record_hole(readout);
                has_holes = true;
            }
        }
        if has_holes {
            readout.holes_until = self.perf_time();
        }
        Ok(())
    }
}

fn cgroup_inode(scope: &Scope) -> Option<u64> {
    let Scope::Cgroup(folder) = scope else { return None };
    Some(fs::metadata(folder).ok()?.ino())
}
