//! Splits a delay by what had the CPU meanwhile.
//!
//! Each CPU keeps a time counter for its idle task, one for kernel threads and one per cgroup. A task
//! notes their readings when it becomes ready, and the differences when it runs are its causes.

use crate::Interruptions;

/// Accumulated nanoseconds in one word, so that another CPU can read it while it runs.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct TimeCounter(u64);

impl TimeCounter {
    /// One that had reached `total`, and has been running `since` if that is given.
    #[inline(always)]
    pub fn new(total: u64, since: Option<u64>) -> Self {
        let stopped = Self(total << 1);
        since.map_or(stopped, |since| stopped.started(since))
    }

    #[inline(always)]
    pub const fn started(self, now: u64) -> Self {
        Self(self.0.wrapping_sub(now << 1).wrapping_add(1))
    }

    #[inline(always)]
    pub const fn stopped(self, now: u64) -> Self {
        Self(self.0.wrapping_add(now << 1).wrapping_sub(1))
    }

    #[inline(always)]
    pub const fn is_running(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline(always)]
    pub const fn at(self, now: u64) -> u64 {
        ((self.0 as i64 >> 1) as u64).wrapping_add((self.0 & 1) * now)
    }
}

/// What kind of task has a CPU.
#[derive(Clone, Copy)]
pub enum Class {
    /// The CPU has not switched yet.
    Unknown,
    Idle,
    Kernel,
    User,
}

/// A reading of one CPU's time counters, or the difference of two.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Readings {
    pub idle: u64,
    pub kernel: u64,
    /// The user tasks of one cgroup.
    pub own: u64,
}

impl Readings {
    #[inline(always)]
    pub const fn minus(self, other: Self) -> Self {
        Self {
            idle: self.idle.wrapping_sub(other.idle),
            kernel: self.kernel.wrapping_sub(other.kernel),
            own: self.own.wrapping_sub(other.own),
        }
    }
}

/// What had the CPU, or kept a task from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    OwnCgroup,
    OtherCgroup,
    KernelThread,
    Throttled,
    IdleCpu,
    Interrupt,
    Steal,
}

impl Cause {
    pub const ALL: [Self; CAUSES] = [
        Self::OwnCgroup,
        Self::OtherCgroup,
        Self::KernelThread,
        Self::Throttled,
        Self::IdleCpu,
        Self::Interrupt,
        Self::Steal,
    ];

    /// As in metrics, JSON and stored incidents.
    pub const fn name(self) -> &'static str {
        match self {
            Self::OwnCgroup => "own_cgroup",
            Self::OtherCgroup => "other_cgroup",
            Self::KernelThread => "kernel_thread",
            Self::Throttled => "throttled",
            Self::IdleCpu => "idle_cpu",
            Self::Interrupt => "interrupt",
            Self::Steal => "steal",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|cause| cause.name() == name)
    }
}

pub const CAUSES: usize = 7;
/// Those before [`Cause::Interrupt`]. The rest are the fields of [`Interruptions`].
pub const COMMON_CAUSES: usize = Cause::Interrupt as usize;

/// Nanoseconds by [`Cause`].
pub type Causes = [u64; CAUSES];

/// The parts add up to `delay`, whatever the inputs.
///
/// Throttling takes precedence. It overlaps mostly with idle time and never with the cgroup's own,
/// so the rest of the delay goes to the own cgroup first and to the idle CPU last.
#[inline(always)]
pub fn split(delay: u64, throttled: u64, elapsed: Readings) -> Causes {
    let mut left = delay;
    let mut take = |part: u64| {
        let taken = (part as i64).max(0).min(left as i64) as u64;
        left -= taken;
        taken
    };
    let others =
        [elapsed.idle, elapsed.kernel, elapsed.own].into_iter().fold(delay, u64::wrapping_sub);
    let throttled = take(throttled);
    let (own, others, kernel) = (take(elapsed.own), take(others), take(elapsed.kernel));
    [own, others, kernel, throttled, left, 0, 0]
}

/// Takes the interruptions of a delay out of its other causes, in proportion. Throttling keeps its part.
#[inline(always)]
pub fn deduct(causes: &mut Causes, delay: u64, taken: Interruptions) {
    const BITS: u32 = 16;
    let share = |time: u64| (time.min(delay) << BITS) / delay.max(1);
    let steal = share(taken.steal);
    // The kernel can count steal during an interrupt as both.
    let interrupt = share(taken.interrupt).min((1 << BITS) - steal);
    for cause in [Cause::OwnCgroup, Cause::OtherCgroup, Cause::KernelThread, Cause::IdleCpu] {
        let time = causes[cause as usize];
        let (interrupt, steal) = ((time * interrupt) >> BITS, (time * steal) >> BITS);
        causes[cause as usize] = time - interrupt - steal;
        causes[Cause::Interrupt as usize] += interrupt;
        causes[Cause::Steal as usize] += steal;
    }
}
