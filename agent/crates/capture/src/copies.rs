//! The copies of user stacks that the eBPF programs send.

use aya::maps::{MapData, RingBuf};
use runlag_layout::{COPY_TAG, PYTHON_TAG, ProgramId};

use crate::mapped::from_bytes;
use crate::python::{PythonFrames, WaitingFrames};

/// It holds other processes' secrets, so it can be neither printed nor kept.
pub struct StackCopy<'a> {
    pub time: u64,
    pub cpu: u32,
    pub pid: u32,
    pub program: ProgramId,
    /// The copies before this one that found no room.
    pub lost: u32,
    /// Innermost first. `user` is what following frame pointers gave, so most of it may be wrong.
    pub kernel: &'a [u64],
    pub user: &'a [u64],
    /// The start of `struct pt_regs`. Empty if nothing was copied.
    pub registers: &'a [u64],
    /// At the instruction pointer.
    pub code: &'a [u8],
    /// The address of `stack`.
    pub stack_start: u64,
    pub stack: &'a [u8],
    pub python: Option<PythonFrames>,
}

/// The frames before the zero that ends them.
pub fn until_zero(frames: &[u64]) -> &[u64] {
    frames.split(|&frame| frame == 0).next().unwrap_or_default()
}

/// Gives `None` if the ring is empty.
pub(crate) fn read_next(
    ring: &mut RingBuf<MapData>,
    python: &mut WaitingFrames,
    read: impl FnOnce(&StackCopy),
) -> Option<()> {
    let bytes = ring.next()?;
    if bytes.starts_with(&PYTHON_TAG.to_ne_bytes()) {
        return python.add(&bytes);
    }
    let (header, stack) = bytes.split_at_checked(size_of::<runlag_layout::StackCopy>())?;
    let copy: runlag_layout::StackCopy = from_bytes(header)?;
    if copy.tag == COPY_TAG {
        read(&StackCopy {
            time: copy.time,
            cpu: copy.cpu,
            pid: copy.pid,
            program: copy.program,
            lost: copy.lost,
            kernel: until_zero(&copy.kernel),
            user: until_zero(&copy.user),
            registers: if stack.is_empty() { &[] } else { &copy.registers },
            code: &copy.code,
            stack_start: copy.stack_start,
            stack: &stack[..stack.len().min(copy.stack_len as usize)],
            python: python.take(copy.cpu, copy.time),
        });
    }
    Some(())
}
