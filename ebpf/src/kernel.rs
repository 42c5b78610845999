//! Kernel structures, read at the offsets that the loader finds in BTF.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_probe_read_kernel};
use runlag_layout::{CGROUP_LEVELS, Class, Config, Field, State, Subject};

#[unsafe(no_mangle)]
// SAFETY: the configuration is all integers.
static CONFIG: Config = unsafe { core::mem::zeroed() };

/// The configuration. The loader replaces it, so the compiler must not see the zeros.
#[inline(always)]
pub fn settings() -> &'static Config {
    let mut config = &raw const CONFIG;
    // SAFETY: the assembly is empty, so the pointer stays that of a static.
    unsafe {
        core::arch::asm!("/* {} */", inout(reg) config, options(pure, readonly, nostack));
        &*config
    }
}

macro_rules! config {
    ($($field:tt)+) => {
        $crate::kernel::settings().$($field)+
    };
}
pub(crate) use config;

#[inline(always)]
pub fn load<T: Copy>(place: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { core::ptr::read_volatile(place) }
}

/// A pointer whose type the verifier knows.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer(pub *const u8);

/// A kernel address whose type the verifier does not know. Each read is a helper call.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Address(pub u64);

/// A way to read a kernel structure. What cannot be read reads as zero.
pub trait Reader: Copy {
    fn field<T: Copy>(self, field: Field) -> T;
    fn address(self) -> u64;
}

impl Reader for Pointer {
    #[inline(always)]
    fn field<T: Copy>(self, field: Field) -> T {
        // SAFETY: the verifier checks the access against BTF, and a fault reads as zero.
        unsafe { self.0.add(field.placeholder() as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    fn address(self) -> u64 {
        self.0 as u64
    }
}

impl Reader for Address {
    #[inline(always)]
    fn field<T: Copy>(self, field: Field) -> T {
        probe(self, config!(offsets[field as usize]))
    }

    #[inline(always)]
    fn address(self) -> u64 {
        self.0
    }
}

/// Reads through a helper, which also serves the arrays that older verifiers refuse to index.
#[inline(always)]
pub fn probe<T>(base: impl Reader, offset: u32) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let source = base.address().wrapping_add(offset.into());
    // SAFETY: the helper checks its source and fills the value, with zeros if it fails. Only
    // integers and pointers are read.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, source as _);
        value.assume_init()
    }
}

/// The time from `earlier` to `later`. Another CPU's clock can be a little ahead.
#[inline(always)]
pub fn between(earlier: u64, later: u64) -> u64 {
    (later.wrapping_sub(earlier) as i64).max(0) as u64
}

const PF_KTHREAD: u32 = 0x20_0000;
const SCHED_IDLE: u32 = 5;
const NICE_0: i32 = 120;
const BEST_NICE: i32 = 100;
const TASK_INTERRUPTIBLE: u32 = 0x1;
const TASK_STOPPED: u32 = 0x4;
const TASK_TRACED: u32 = 0x8;
const EXIT_ZOMBIE: u32 = 0x20;
const TASK_PARKED: u32 = 0x40;
const TASK_DEAD: u32 = 0x80;
const TASK_WAKING: u32 = 0x200;
const TASK_NOLOAD: u32 = 0x400;

#[derive(Clone, Copy)]
pub struct Task<R = Pointer>(pub R);

impl Task<Address> {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(Address(unsafe { bpf_get_current_task() }))
    }
}

impl<R: Reader> Task<R> {
    /// How often it has left a CPU.
    #[inline(always)]
    pub fn switch_count(self) -> u32 {
        let voluntary: u32 = self.0.field(Field::TaskVoluntarySwitches);
        voluntary.wrapping_add(self.0.field(Field::TaskInvoluntarySwitches))
    }

    /// Real-time and deadline tasks are not.
    #[inline(always)]
    pub fn is_fair(self) -> bool {
        self.0.field::<i32>(Field::TaskNormalPrio) >= BEST_NICE
    }

    /// Its CPU's. Only for kernels with `has_run_queue`.
    #[inline(always)]
    pub fn run_queue(self) -> R {
        self.0.field::<R>(Field::TaskQueue).field(Field::QueueRunQueue)
    }

    #[inline(always)]
    pub fn tid(self) -> u32 {
        self.0.field(Field::TaskTid)
    }

    #[inline(always)]
    pub fn prio(self) -> u8 {
        self.0.field::<u32>(Field::TaskPrio).wrapping_add(1) as u8
    }

    /// Whether it asked to run last: by nice, `SCHED_IDLE`, or `cpu.idle` at any level.
    #[inline(always)]
    pub fn is_background(self) -> bool {
        let prio: i32 = self.0.field(Field::TaskNormalPrio);
        if prio < BEST_NICE {
            return false;
        }
        if prio > NICE_0 || self.0.field::<u32>(Field::TaskPolicy) == SCHED_IDLE {
            return true;
        }
        if config!(has_idle_groups) == 0 {
            return false;
        }
        let mut group: R = self.0.field(Field::TaskGroup);
        for _ in 0..CGROUP_LEVELS {
            if group.address() == 0 {
                break;
            }
            if group.field::<i32>(Field::GroupIdle) > 0 {
                return true;
            }
            group = group.field(Field::GroupParent);
        }
        false
    }

    #[inline(always)]
    pub fn raw_state(self) -> u32 {
        self.0.field(Field::TaskState)
    }

    #[inline(always)]
    pub fn subject(self, tid: u32) -> Subject {
        Subject {
            tid,
            pid: self.0.field(Field::TaskPid),
            prio: self.prio(),
            comm: [self.0.field(Field::TaskCommLow), self.0.field(Field::TaskCommHigh)],
        }
    }

    /// The state in which a task leaves a CPU without being preempted.
    ///
    /// The task's own field comes first, because the tracepoint's `prev_state` can still say
    /// "asleep" after a signal has cancelled the sleep. It serves once a waker has got in first.
    #[inline(always)]
    pub fn leaving_state(self, prev_state: impl FnOnce() -> u32) -> State {
        let mut raw = self.raw_state();
        if raw == TASK_WAKING && config!(has_prev_state) != 0 {
            raw = prev_state();
        }
        match raw {
            _ if raw & TASK_INTERRUPTIBLE != 0 => State::Sleeping,
            0 => State::Runnable,
            _ => self.rare_state(raw),
        }
    }

    /// For a task that is leaving a CPU to sleep. A waker holds the lock from before `sched_waking`
    /// until it has changed the state, so the lock is read first.
    #[inline(always)]
    pub fn is_being_woken(self) -> bool {
        self.0.field::<u32>(Field::TaskWakeLock) != 0 || self.raw_state() == TASK_WAKING
    }

    #[inline(always)]
    fn rare_state(self, raw: u32) -> State {
        match raw {
            TASK_WAKING => State::Waking,
            TASK_DEAD if self.0.field::<u32>(Field::TaskExitState) == EXIT_ZOMBIE => State::Zombie,
            TASK_DEAD => State::Dead,
            _ if raw & TASK_NOLOAD != 0 => State::Idle,
            _ if raw & TASK_STOPPED != 0 => State::Stopped,
            _ if raw & TASK_TRACED != 0 => State::Traced,
            _ if raw & TASK_PARKED != 0 => State::Parked,
            // Also frozen tasks, and PREEMPT_RT's lock waiters, which have bits of their own.
            _ => State::Uninterruptible,
        }
    }

    #[inline(always)]
    pub fn class(self) -> Class {
        if self.0.field::<u32>(Field::TaskFlags) & PF_KTHREAD == 0 {
            Class::User
        } else {
            Class::Kernel
        }
    }

    #[inline(always)]
    pub fn cpu(self) -> u32 {
        self.0.field(Field::TaskCpu)
    }

    /// The set of cgroups that the task is in.
    #[inline(always)]
    pub fn css_set(self) -> R {
        self.0.field(Field::TaskCssSet)
    }
}

#[derive(Clone, Copy)]
pub struct Cgroup<R>(pub R);

impl<R: Reader> Cgroup<R> {
    #[inline(always)]
    pub fn of(css_set: R) -> Self {
        let member: R = css_set.field(Field::CssSetMember);
        Self(if config!(hierarchy) == 0 { member } else { member.field(Field::CssCgroup) })
    }

    #[inline(always)]
    pub fn node(self) -> Node<R> {
        Node(self.0.field(Field::CgroupNode))
    }

    #[inline(always)]
    pub fn is_online(self) -> bool {
        const CSS_ONLINE: u32 = 2;
        self.0.field::<u32>(Field::CgroupFlags) & CSS_ONLINE != 0
    }

    /// Ids are unique only within one hierarchy.
    #[inline(always)]
    pub fn is_in_our_hierarchy(self) -> bool {
        let root: R = self.0.field(Field::CgroupRoot);
        root.field::<u32>(Field::RootHierarchy) == config!(hierarchy)
    }
}

/// A cgroup's directory.
#[derive(Clone, Copy)]
pub struct Node<R>(pub R);

impl<R: Reader> Node<R> {
    /// The low half of the id, which is unique among live cgroups. 0 for a null node.
    #[inline(always)]
    pub fn id(self) -> u32 {
        self.0.field(Field::NodeId)
    }

    #[inline(always)]
    pub fn name(self) -> *const u8 {
        self.0.field(Field::NodeName)
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(self.0.field(Field::NodeParent))
    }
}
