//! The flight recorder's records: one cache line each, in a ring per CPU.
//!
//! The writer never waits and issues no fence. A record ends in a checksum over its words and its
//! position, so a reader on any architecture can tell one that is unfinished or overwritten.

use crate::Stamp;

/// A delay that was not measured.
pub const UNKNOWN: u64 = (1 << 48) - 1;

/// Set in a measured delay of a millisecond or more if the task had asked to run last.
pub const BACKGROUND: u64 = 1 << 47;
pub const LONGEST_DELAY: u64 = BACKGROUND - 2;

pub const WHOLE_SHARE: u64 = (1 << 10) - 1;
pub const WHOLE_SMALL_SHARE: u64 = (1 << 7) - 1;
pub const WHOLE_SLICE: u64 = (1 << 4) - 1;

/// As in a [`Stamp`].
const TIME_BITS: u32 = 60;
/// A name's last byte is always NUL, so its place is free.
const COMM_HIGH_BITS: u32 = 56;

const TID_MASK: u64 = (1 << 22) - 1;
const IS_MIGRATION: u64 = 1 << 63;

/// The task that a record is about: the one that left the CPU, or the one that moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject {
    pub tid: u32,
    pub pid: u32,
    /// The kernel's priority, plus one so that deadline tasks have 0.
    pub prio: u8,
    pub comm: [u64; 2],
}

/// The task that got the CPU, and how it came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    pub tid: u32,
    pub prio: u8,
    /// When and how the task last left a CPU.
    pub left: Stamp,
    /// Nanoseconds since it became ready, perhaps with [`BACKGROUND`], or [`UNKNOWN`].
    pub delay: u64,
    /// See [`crate::waker`].
    pub waker: u64,
    /// How much of the delay a CPU quota caused, out of [`WHOLE_SHARE`].
    pub throttled_share: u16,
    /// The same for interrupts and for steal, out of [`WHOLE_SMALL_SHARE`].
    pub interrupt_share: u8,
    pub steal_share: u8,
}

impl Arrival {
    pub const UNMEASURED: Self = Self {
        tid: 0,
        prio: 0,
        left: Stamp(0),
        delay: UNKNOWN,
        waker: 0,
        throttled_share: 0,
        interrupt_share: 0,
        steal_share: 0,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Switch {
        state: u8,
        cgroup_id: u32,
        /// Roughly how much of the time slice interrupts and steal took, out of [`WHOLE_SLICE`].
        interrupted_share: u8,
        next: Arrival,
    },
    Migration {
        from: u16,
        to: u16,
        by_tid: u32,
    },
}

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Record(pub [u64; 8]);

impl Record {
    #[inline(always)]
    pub fn pack(position: u64, mut time: u64, subject: Subject, body: Body) -> Self {
        let task = u64::from(subject.tid) | u64::from(subject.pid) << 22;
        let task = task | u64::from(subject.prio) << 44;
        let mut comm_high = subject.comm[1];
        let (task, [a, b, c], last) = match body {
            Body::Switch { state, cgroup_id, interrupted_share, next } => {
                time |= u64::from(interrupted_share) << TIME_BITS;
                comm_high |= u64::from(next.interrupt_share) << COMM_HIGH_BITS;
                let task = task | u64::from(next.steal_share) << 56;
                let tids = next.waker << 32 | u64::from(next.tid) << 8 | u64::from(next.prio);
                let tids = tids | u64::from(next.throttled_share) << 54;
                let delay = next.waker >> 32 << 48 | next.delay;
                (task | u64::from(state) << 52, [next.left.0, tids, delay], cgroup_id)
            }
            Body::Migration { from, to, by_tid } => {
                (task | IS_MIGRATION, [from.into(), to.into(), 0], by_tid)
            }
        };
        let mut words = [time, task, subject.comm[0], comm_high, a, b, c, last.into()];
        words[7] |= checksum(position, &words) << 32;
        Self(words)
    }

    /// Whether this is the whole of the record written at `position`.
    #[inline(always)]
    pub fn is_whole(&self, position: u64) -> bool {
        let mut words = self.0;
        words[7] &= u64::from(u32::MAX);
        checksum(position, &words) == self.0[7] >> 32
    }

    #[inline(always)]
    pub fn time(&self) -> u64 {
        self.0[0] % (1 << TIME_BITS)
    }

    /// The time, subject and body.
    #[inline(always)]
    pub fn unpack(&self) -> (u64, Subject, Body) {
        let [time, task, comm_low, comm_high, a, b, c, last] = self.0;
        let subject = Subject {
            tid: (task & TID_MASK) as u32,
            pid: (task >> 22 & TID_MASK) as u32,
            prio: (task >> 44) as u8,
            comm: [comm_low, comm_high % (1 << COMM_HIGH_BITS)],
        };
        let body = if task & IS_MIGRATION == 0 {
            let next = Arrival {
                tid: b as u32 >> 8,
                prio: b as u8,
                left: Stamp(a),
                delay: c & UNKNOWN,
                waker: c >> 48 << 32 | b >> 32 & TID_MASK,
                throttled_share: (b >> 54) as u16,
                interrupt_share: (comm_high >> COMM_HIGH_BITS) as u8,
                steal_share: (task >> 56) as u8,
            };
            Body::Switch {
                state: (task >> 52) as u8 % 16,
                cgroup_id: last as u32,
                interrupted_share: (time >> TIME_BITS) as u8,
                next,
            }
        } else {
            Body::Migration { from: a as u16, to: b as u16, by_tid: last as u32 }
        };
        (self.time(), subject, body)
    }
}

#[inline(always)]
fn checksum(position: u64, words: &[u64; 8]) -> u64 {
    let [time, rest @ ..] = *words;
    // Records one ring length apart differ by similar amounts in several words; a plain sum could cancel.
    let mixed = (time ^ position).wrapping_mul(0x2545_f491);
    let sum = rest.iter().fold(mixed, |sum, word| sum.wrapping_add(*word));
    !sum.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}
