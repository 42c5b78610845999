//! What the programs send to the agent, and the filter that keeps a storm of delays in bounds.

use crate::Causes;

/// The size of the ring buffer that carries notices.
pub const NOTICE_RING_BYTES: u32 = 1 << 19;

pub const WATCHED_TASKS: u32 = 4096;

/// The first word of every notice.
pub const DELAY_TAG: u64 = 1;
pub const BUSY_TAG: u64 = 2;

/// A long delay that has ended.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct DelayNotice {
    pub tag: u64,
    /// When the task got its CPU.
    pub time: u64,
    pub causes: Causes,
    pub comm: [u64; 2],
    pub tid: u32,
    pub pid: u32,
    pub cgroup_id: u32,
    pub cpu: u32,
    pub is_background: u64,
    pub quota: Quota,
}

/// The CPU quota that held a task back. All zero if there was none, or it is unknown.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Quota {
    /// The cgroup that it is set on, or 0 for a `SCHED_DEADLINE` task's own.
    pub cgroup_id: u64,
    pub runtime_ns: u64,
    pub period_ns: u64,
}

/// A process that the stack sampler keeps meeting.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct BusyNotice {
    pub tag: u64,
    pub pid: u64,
    pub address: u64,
}

/// How many of a cgroup's tasks have their worst delay of each second sent.
pub const WORST_TASKS: usize = 4;
/// How many incidents of its other tasks are sent in a second.
const MORE_INCIDENTS: u64 = 64;

/// Why a delay is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// It is the worst so far of one of its cgroup's most delayed tasks.
    Worst,
    /// It is long enough for an incident, though other tasks have had longer ones.
    Incident,
}

impl Admission {
    /// How full the ring may be for the notice to go in. The rest is kept for more urgent ones.
    #[inline(always)]
    pub fn ring_limit(self, is_incident: bool, is_background: bool) -> u32 {
        let quarters = match self {
            _ if is_background => 1,
            Self::Incident => 2,
            Self::Worst if is_incident => 4,
            Self::Worst => 3,
        };
        NOTICE_RING_BYTES / 4 * quarters
    }
}

/// The delays that one cgroup has sent in the current second. A task holds one place at most, so
/// it cannot hide another. Two CPUs can race here, which costs a notice more.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct NoticeFilter {
    /// The second, the delay and the tid of each.
    worst: [u64; WORST_TASKS],
    /// The second, and the count of [`Admission::Incident`]s in it.
    incidents: u64,
}

impl NoticeFilter {
    const SECOND_SHIFT: u32 = 52;
    const TID_BITS: u32 = 22;

    #[inline(always)]
    pub fn admit(
        &mut self,
        now: u64,
        tid: u32,
        delay: u64,
        is_incident: bool,
    ) -> Option<Admission> {
        let second = now >> 30 << Self::SECOND_SHIFT;
        // What a word holds below its second, or 0 if it is from another second.
        let current =
            |word: u64| if (word ^ second) >> Self::SECOND_SHIFT == 0 { word ^ second } else { 0 };
        let longest = (1 << (Self::SECOND_SHIFT - Self::TID_BITS)) - 1;
        let rank = (delay >> 10).min(longest) << Self::TID_BITS | u64::from(tid);
        let (mut place, mut least) = (0, u64::MAX);
        for at in 0..WORST_TASKS {
            let held = current(self.worst[at]);
            if held % (1 << Self::TID_BITS) == u64::from(tid) {
                if rank <= held {
                    return None;
                }
                (place, least) = (at, 0);
                break;
            }
            if held < least {
                (place, least) = (at, held);
            }
        }
        if rank > least {
            self.worst[place % WORST_TASKS] = second | rank;
            return Some(Admission::Worst);
        }
        let sent = current(self.incidents);
        if !is_incident || sent >= MORE_INCIDENTS {
            return None;
        }
        self.incidents = second | (sent + 1);
        Some(Admission::Incident)
    }
}
