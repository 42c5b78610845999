//! Kernel structures, read through the offsets that the loader found in BTF.

use runlag_layout::{Config, State, Subject};

#[unsafe(no_mangle)]
// SAFETY: the configuration is all integers.
pub static CONFIG: Config = unsafe { core::mem::zeroed() };

/// A field of the configuration. The loader replaces it, so the compiler must not assume zeros.
macro_rules! config {
    ($($field:tt)+) => {
        $crate::kernel::load(&$crate::kernel::CONFIG.$($field)+)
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

impl Pointer {
    #[inline(always)]
    pub fn field<T: Copy>(self, offset: u32) -> T {
        // SAFETY: the verifier checks the access against BTF, and a fault reads as zero.
        unsafe { self.0.add(offset as usize).cast::<T>().read_volatile() }
    }
}

const TASK_INTERRUPTIBLE: u32 = 0x1;
const TASK_STOPPED: u32 = 0x4;
const TASK_TRACED: u32 = 0x8;
const EXIT_ZOMBIE: u32 = 0x20;
const TASK_PARKED: u32 = 0x40;
const TASK_DEAD: u32 = 0x80;
const TASK_WAKING: u32 = 0x200;
const TASK_NOLOAD: u32 = 0x400;

#[derive(Clone, Copy)]
pub struct Task(pub Pointer);

impl Task {
    #[inline(always)]
    pub fn tid(self) -> u32 {
        self.0.field(config!(offsets.task_tid))
    }

    #[inline(always)]
    pub fn prio(self) -> u8 {
        self.0.field::<u32>(config!(offsets.task_prio)).wrapping_add(1) as u8
    }

    #[inline(always)]
    pub fn raw_state(self) -> u32 {
        self.0.field(config!(offsets.task_state))
    }

    #[inline(always)]
    pub fn subject(self, tid: u32) -> Subject {
        let comm = config!(offsets.task_comm);
        Subject {
            tid,
            pid: self.0.field(config!(offsets.task_pid)),
            prio: self.prio(),
            comm: [self.0.field(comm), self.0.field(comm + 8)],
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

    #[inline(always)]
    fn rare_state(self, raw: u32) -> State {
        match raw {
            TASK_WAKING => State::Waking,
            TASK_DEAD if self.0.field::<u32>(config!(offsets.task_exit_state)) == EXIT_ZOMBIE => {
                State::Zombie
            }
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
    pub fn cgroup(self) -> Cgroup {
        let css_set: Pointer = self.0.field(config!(offsets.task_css_set));
        let member: Pointer = css_set.field(config!(offsets.css_set_member));
        Cgroup(if config!(hierarchy) == 0 {
            member
        } else {
            member.field(config!(offsets.css_cgroup))
        })
    }
}

#[derive(Clone, Copy)]
pub struct Cgroup(pub Pointer);

impl Cgroup {
    #[inline(always)]
    pub fn node(self) -> Node {
        Node(self.0.field(config!(offsets.cgroup_node)))
    }

    #[inline(always)]
    pub fn is_online(self) -> bool {
        const CSS_ONLINE: u32 = 2;
        self.0.field::<u32>(config!(offsets.cgroup_flags)) & CSS_ONLINE != 0
    }

    /// Ids are unique only within one hierarchy.
    #[inline(always)]
    pub fn is_in_our_hierarchy(self) -> bool {
        let root: Pointer = self.0.field(config!(offsets.cgroup_root));
        root.field::<u32>(config!(offsets.root_hierarchy)) == config!(hierarchy)
    }
}

/// A cgroup's directory.
#[derive(Clone, Copy)]
pub struct Node(pub Pointer);

impl Node {
    /// The low half of the id, which is unique among live cgroups. 0 for a null node.
    #[inline(always)]
    pub fn id(self) -> u32 {
        self.0.field(config!(offsets.node_id))
    }

    #[inline(always)]
    pub fn name(self) -> *const u8 {
        self.0.field(config!(offsets.node_name))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(self.0.field(config!(offsets.node_parent)))
    }
}
