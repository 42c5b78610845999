//! Tells the calls that are still running from those that ended where no probe saw it.

use anyhow::Result;
use runlag_capture::calls::{CallTimer, OpenCall, UserRegisters};
use runlag_capture::host;
use rustc_hash::FxHashMap;

use super::code::Arch;
use super::process::Process;

/// Calls past these, oldest first, are not examined and so count as not timed.
const MAX_CALLS: usize = 4096;
const MAX_THREADS: usize = 256;
/// How far below the start of its frame an arm64 function may save its return address.
const MAX_FRAME_BYTES: u64 = 1 << 16;
/// Pointer authentication uses the bits above these.
const ADDRESS_MASK: u64 = (1 << 48) - 1;

#[derive(Clone, Copy)]
pub struct RunningCall {
    pub tid: u32,
    pub age_ns: u64,
}

/// The calls of at least this age whose frames are still on their threads' stacks, oldest first.
pub fn running(
    timer: &mut CallTimer,
    process: &Process,
    min_age_ns: u64,
) -> Result<Vec<RunningCall>> {
    let now = host::now();
    let mut calls = Vec::from_iter(timer.open_calls());
    calls.retain(|(_, call)| {
        call.next != OpenCall::UNPROBED && now.saturating_sub(call.start.time) >= min_age_ns
    });
    calls.sort_by_key(|(_, call)| call.start.time);
    calls.truncate(MAX_CALLS);
    let trampoline = if calls.is_empty() { None } else { process.return_trampoline() };
    let (mut threads, mut running) = (FxHashMap::default(), Vec::new());
    for (stack_pointer, call) in calls {
        if !threads.contains_key(&call.tid) && threads.len() < MAX_THREADS {
            threads.insert(call.tid, timer.user_registers(&call)?);
        }
        let Some(&Some(registers)) = threads.get(&call.tid) else { continue };
        let returns_to = [Some(call.return_address), trampoline];
        let read = |address, len| process.read(address, len);
        if is_on_stack(Arch::HOST, stack_pointer, &returns_to, registers, read) {
            let age_ns = now.saturating_sub(call.start.time);
            running.push(RunningCall { tid: call.tid as u32, age_ns });
        }
    }
    Ok(running)
}

/// After `longjmp` or an exception, the thread is above the call's frame, or has written over it.
fn is_on_stack(
    arch: Arch,
    frame_start: u64,
    returns_to: &[Option<u64>],
    registers: UserRegisters,
    read: impl Fn(u64, usize) -> Option<Vec<u8>>,
) -> bool {
    let Some(depth) = frame_start.checked_sub(registers.stack_pointer) else { return false };
    let is_return_address = |word: u64| returns_to.contains(&Some(word & ADDRESS_MASK));
    let saved = match arch {
        Arch::X86_64 => read(frame_start, 8),
        Arch::Arm64 if is_return_address(registers.link_register) => return true,
        Arch::Arm64 => {
            let len = depth.min(MAX_FRAME_BYTES);
            read(frame_start - len, len as usize)
        }
    };
    let saved = saved.unwrap_or_default();
    saved.as_chunks().0.iter().any(|word| is_return_address(u64::from_ne_bytes(*word)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_runs_only_while_its_thread_is_below_its_return_address() {
        let runs = |arch, stack_pointer, link_register, saved: u64| {
            let read = |_, len| Some(saved.to_ne_bytes().repeat(len / 8));
            let registers = UserRegisters { stack_pointer, link_register };
            is_on_stack(arch, 0x800, &[Some(77), None], registers, read)
        };
        for arch in [Arch::X86_64, Arch::Arm64] {
            assert!(runs(arch, 0x700, 0, 77));
            assert!(!runs(arch, 0x900, 0, 77));
            assert!(!runs(arch, 0x700, 0, 78));
        }
        assert!(runs(Arch::Arm64, 0x800, 77, 0));
    }
}
