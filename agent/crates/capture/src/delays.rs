//! Each cgroup's worst delays, as they end.

use std::os::fd::AsFd;
use std::time::Duration;

use runlag_layout::{CAUSES, DelayNotice, Subject};
use rustix::event::{PollFd, PollFlags, poll};

use crate::{Capture, Task, lock};

/// Nanoseconds of a delay by cause, in the order of [`Causes::NAMES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Causes(pub [u64; CAUSES]);

impl Causes {
    pub const NAMES: [&str; CAUSES] =
        ["own_cgroup", "other_cgroup", "kernel_thread", "throttled", "idle_cpu"];

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }
}

/// A delay that was, when it ended, its cgroup's longest in that second.
#[derive(Clone, Copy, Debug)]
pub struct NotableDelay {
    /// When the task got its CPU.
    pub time: u64,
    pub cpu: u32,
    /// Its priority is not filled in.
    pub task: Task,
    pub cgroup: u32,
    pub causes: Causes,
}

impl Capture {
    /// The delays since the last call, as soon as one is past the incident threshold and otherwise
    /// after `timeout`.
    pub fn notable_delays(&self, timeout: Duration) -> Vec<NotableDelay> {
        let mut notices = lock(&self.delay_notices);
        let _ = poll(
            &mut [PollFd::new(&notices.as_fd(), PollFlags::IN)],
            timeout.try_into().ok().as_ref(),
        );
        let mut delays = Vec::new();
        while let Some(bytes) = notices.next() {
            delays.extend(crate::mapped::from_bytes(&bytes).map(|notice: DelayNotice| {
                let DelayNotice { time, causes, comm, tid, pid, cgroup_id, cpu } = notice;
                let task = Subject { tid, pid, prio: 0, comm }.into();
                NotableDelay { time, cpu, task, cgroup: cgroup_id, causes: Causes(causes) }
            }));
        }
        delays
    }
}
