//! Call stacks.
//!
//! [`Frames`] knows the regular cases, which need only the innermost frames: a call, its return, a
//! tail call. Walkers settle those by themselves. Everything else goes to the thread's
//! [`ThreadStack`], which sees all its pieces of trace in order.

mod thread;

pub(crate) use self::thread::{Observer, ThreadStack};
use crate::Function;

/// Tail calls nest, so that a function's time includes its last call. Past this many in a row they
/// replace each other instead, as a threaded interpreter would never unwind.
const MAX_TAIL_CALLS: usize = 16;

/// How a function was entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    Call,
    /// By a jump. It returns together with the frame below.
    Tail,
    /// By a system call, interrupt or exception.
    Far,
    /// From code that is not traced, as a signal handler is.
    Outside,
    /// Before the trace shows it.
    Unseen,
}

/// Where a branch arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(4))]
pub(crate) struct Destination {
    /// 0 when the trace does not say.
    pub address: u64,
    pub function: Function,
    pub entry_kind: EntryKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EntryKind {
    Entry,
    Inside,
    /// Inside, by a direct jump. That is how two functions share code, and never a longjmp.
    Shared,
    /// No symbol covers the address. The function is the one that would start there.
    Unnamed,
}

impl Destination {
    pub const NOWHERE: Self =
        Self { address: 0, function: Function::UNKNOWN, entry_kind: EntryKind::Unnamed };
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    /// An address, or whatever else the stack's owner uses for one.
    pub return_to: u64,
    pub start: u64,
    /// Time that is not the function's own.
    pub elsewhere: u64,
    pub function: Function,
    pub link: Link,
}

impl Frame {
    #[inline(always)]
    pub fn new(function: Function, link: Link, return_to: u64, start: u64) -> Self {
        Self { return_to, start, elsewhere: 0, function, link }
    }
}

/// One call of a function, from its entry to its return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub function: Function,
    pub depth: usize,
    /// When the function was entered or else first seen.
    pub start: u64,
    /// When it returned or else was last seen.
    pub end: u64,
    /// Time in the function's own code: not in its calls, in a gap, or off the CPU.
    pub own: u64,
    pub off_cpu: u64,
    pub saw_entry: bool,
    /// The trace shows the entry and the return, with no gap between them.
    pub is_whole: bool,
}

/// What a jump into another function does to the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Jump {
    /// The innermost frame was a stub's, and now belongs to the function.
    Resolve,
    /// All but this many frames end.
    Unwind(usize),
    /// All but this many frames end, and the function gets a new one.
    Tail(usize),
}

/// The frames of a stack, innermost last.
pub(crate) trait Frames {
    /// The index of the frame with which the innermost frames will return.
    fn base(&self) -> Option<usize>;

    /// What a jump to `to` means, if the frames from `base` on are enough to tell.
    fn jump(&self, to: Destination) -> Option<Jump>;
}

impl Frames for [Frame] {
    #[inline]
    fn base(&self) -> Option<usize> {
        self.iter().rposition(|frame| frame.link != Link::Tail)
    }

    #[inline]
    fn jump(&self, to: Destination) -> Option<Jump> {
        // `strlen@plt` says more than the bare address of whichever strlen suits the CPU.
        if self.last()?.function.is_stub() {
            return Some(if to.function.is_named() {
                Jump::Resolve
            } else {
                Jump::Unwind(self.len())
            });
        }
        let (base, function) = (self.base()?, to.function);
        let earlier = self[base..].iter().rposition(|frame| frame.function == function);
        match (earlier.map(|index| base + index), to.entry_kind) {
            (Some(index), EntryKind::Inside | EntryKind::Shared) => Some(Jump::Unwind(index + 1)),
            (None, EntryKind::Inside) => None,
            (None, EntryKind::Shared) => Some(Jump::Unwind(self.len())),
            (Some(index), _) => Some(Jump::Tail(index.max(base + 1))),
            (None, _) => Some(Jump::Tail(self.len().min(base + MAX_TAIL_CALLS))),
        }
    }
}
