//! Each cgroup's worst delays, as they end.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use runlag_layout::{
    BUSY_TAG, BusyNotice, CAUSES, Cause, DELAY_TAG, DelayNotice, Interruptions, Readings, Subject,
};
use runlag_sync::lock;
use rustix::event::{PollFd, PollFlags, poll};

use crate::mapped::from_bytes;
use crate::{Arrival, Capture, Task};

/// Nanoseconds of a delay by cause, in the order of [`Causes::NAMES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Causes(pub [u64; CAUSES]);

impl Causes {
    pub const NAMES: [&str; CAUSES] = {
        let (mut names, mut at) = ([""; CAUSES], 0);
        while at < CAUSES {
            names[at] = Cause::ALL[at].name();
            at += 1;
        }
        names
    };

    /// Divides a delay as the kernel side does, from the times that each kind of task had the CPU.
    ///
    /// `recorded` has the causes that do not depend on the task: throttling, interrupts and steal.
    pub fn split(delay: u64, recorded: Self, idle: u64, kernel: u64, own: u64) -> Self {
        let throttled = recorded[Cause::Throttled].min(delay);
        let mut causes = runlag_layout::split(delay, throttled, Readings { idle, kernel, own });
        let taken =
            Interruptions { interrupt: recorded[Cause::Interrupt], steal: recorded[Cause::Steal] };
        runlag_layout::deduct(&mut causes, delay - throttled, taken);
        Self(causes)
    }

    /// Those that the flight recorder keeps of a delay.
    pub fn recorded(arrival: &Arrival) -> Self {
        Self(Cause::ALL.map(|cause| match cause {
            Cause::Throttled => arrival.throttled,
            Cause::Interrupt => arrival.interrupt,
            Cause::Steal => arrival.steal,
            Cause::OwnCgroup | Cause::OtherCgroup | Cause::KernelThread | Cause::IdleCpu => 0,
        }))
    }

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }
}

impl std::ops::Index<Cause> for Causes {
    type Output = u64;

    fn index(&self, cause: Cause) -> &u64 {
        &self.0[cause as usize]
    }
}

/// A limit of `runtime_ns` of CPU time in every `period_ns`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    /// The cgroup that it is set on. `None` for a `SCHED_DEADLINE` task's own.
    pub cgroup: Option<u32>,
    pub runtime_ns: u64,
    pub period_ns: u64,
}

/// The latest notices of throttling: when, in which cgroup, and under which quota.
pub(crate) type RecentQuotas = VecDeque<(u64, u32, Quota)>;

const RECENT_QUOTAS: usize = 4096;
/// A cgroup that is being throttled sends a notice in each of the filter's seconds.
const QUOTA_REACH_NS: u64 = 1 << 31;
/// However fast cgroups are made, their notices are read no more often than this.
const CGROUP_PAUSE: Duration = Duration::from_millis(2);

/// A delay that was, when it ended, among its cgroup's longest in that second.
#[derive(Clone, Copy, Debug)]
pub struct NotableDelay {
    /// When the task got its CPU, or was last seen waiting.
    pub time: u64,
    pub cpu: u32,
    /// Its priority is not filled in.
    pub task: Task,
    pub cgroup: u32,
    pub causes: Causes,
    pub is_ongoing: bool,
    /// The task asked to run last: nice above 0, `SCHED_IDLE`, or `cpu.idle` at any level.
    pub is_background: bool,
    /// What throttled it, if that could be found.
    pub quota: Option<Quota>,
}

impl NotableDelay {
    pub(crate) fn new(notice: &DelayNotice, is_ongoing: bool) -> Self {
        let DelayNotice { time, comm, tid, pid, cpu, .. } = *notice;
        let runlag_layout::Quota { cgroup_id, runtime_ns, period_ns } = notice.quota;
        let cgroup = if cgroup_id == 0 { None } else { Some(cgroup_id as u32) };
        Self {
            time,
            cpu,
            task: Subject { tid, pid, prio: 0, comm }.into(),
            cgroup: notice.cgroup_id,
            causes: Causes(notice.causes),
            is_ongoing,
            is_background: notice.is_background != 0,
            quota: if period_ns == 0 {
                None
            } else {
                Some(Quota { cgroup, runtime_ns, period_ns })
            },
        }
    }
}

pub enum Notice {
    Delay(NotableDelay),
    /// The stack sampler keeps meeting this process, last at this address.
    Busy {
        pid: u32,
        address: u64,
    },
}

impl Capture {
    /// The notices since the last call. It waits up to `timeout` for one that is urgent: a busy
    /// process, or a delay past the incident threshold.
    pub fn notices(&self, timeout: Duration) -> Vec<Notice> {
        let mut ring = lock(&self.delay_notices);
        let start = Instant::now();
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            let mut rings = [ring.as_fd(), self.new_cgroups.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _ = poll(&mut rings, left.try_into().ok().as_ref());
            let [has_notice, has_cgroup] = rings.map(|ring| !ring.revents().is_empty());
            if has_cgroup {
                lock(&self.cgroups).read_notices();
            }
            if has_notice || !has_cgroup || left.is_zero() {
                break;
            }
            std::thread::sleep(CGROUP_PAUSE);
        }
        let (mut notices, mut quotas) = (Vec::new(), lock(&self.recent_quotas));
        while let Some(bytes) = ring.next() {
            let Some(notice) = parse(&bytes) else { continue };
            if let Notice::Delay(NotableDelay { time, cgroup, quota: Some(quota), .. }) = notice {
                if quotas.len() == RECENT_QUOTAS {
                    quotas.pop_front();
                }
                quotas.push_back((time, cgroup, quota));
            }
            notices.push(notice);
        }
        notices
    }

    /// The cgroup quota that was throttling a cgroup's tasks around `time`, if notices named just one.
    pub fn quota_near(&self, cgroup: u32, time: u64) -> Option<Quota> {
        let recent = lock(&self.recent_quotas);
        let near =
            recent.iter().filter(|it| it.1 == cgroup && it.0.abs_diff(time) < QUOTA_REACH_NS);
        let mut quotas = near.map(|it| it.2);
        quotas.next().filter(|first| first.cgroup.is_some() && quotas.all(|other| other == *first))
    }
}

fn parse(bytes: &[u8]) -> Option<Notice> {
    match u64::from_ne_bytes(*bytes.first_chunk()?) {
        BUSY_TAG => {
            let BusyNotice { pid, address, .. } = from_bytes(bytes)?;
            Some(Notice::Busy { pid: pid as u32, address })
        }
        DELAY_TAG => Some(Notice::Delay(NotableDelay::new(&from_bytes(bytes)?, false))),
        _ => None,
    }
}
