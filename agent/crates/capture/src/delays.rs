//! Each cgroup's worst delays, as they end.

use std::os::fd::AsFd;
use std::time::Duration;

use runlag_layout::{BUSY_TAG, BusyNotice, CAUSES, DELAY_TAG, DelayNotice, Readings, Subject};
use rustix::event::{PollFd, PollFlags, poll};

use crate::mapped::from_bytes;
use crate::{Capture, Task, lock};

/// Nanoseconds of a delay by cause, in the order of [`Causes::NAMES`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Causes(pub [u64; CAUSES]);

impl Causes {
    pub const NAMES: [&str; CAUSES] =
        ["own_cgroup", "other_cgroup", "kernel_thread", "throttled", "idle_cpu"];

    /// Divides a delay as the kernel side does, from the times that each kind of task had the CPU.
    pub fn split(delay: u64, throttled: u64, idle: u64, kernel: u64, own: u64) -> Self {
        Self(runlag_layout::split(delay, throttled, Readings { idle, kernel, own }))
    }

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }
}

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
        let _ = poll(
            &mut [PollFd::new(&ring.as_fd(), PollFlags::IN)],
            timeout.try_into().ok().as_ref(),
        );
        let mut notices = Vec::new();
        while let Some(bytes) = ring.next() {
            if let Some(notice) = parse(&bytes) {
                notices.push(notice);
            }
        }
        notices
    }
}

fn parse(bytes: &[u8]) -> Option<Notice> {
    match u64::from_ne_bytes(*bytes.first_chunk()?) {
        BUSY_TAG => {
            let BusyNotice { pid, address, .. } = from_bytes(bytes)?;
            Some(Notice::Busy { pid: pid as u32, address })
        }
        DELAY_TAG => {
            let notice: DelayNotice = from_bytes(bytes)?;
            let DelayNotice { time, comm, tid, pid, cpu, .. } = notice;
            Some(Notice::Delay(NotableDelay {
                time,
                cpu,
                task: Subject { tid, pid, prio: 0, comm }.into(),
                cgroup: notice.cgroup_id,
                causes: Causes(notice.causes),
                is_ongoing: false,
                is_background: notice.is_background != 0,
            }))
        }
        _ => None,
    }
}
