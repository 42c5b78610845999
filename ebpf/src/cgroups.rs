//! Gives each cgroup a slot of counters when its first task runs, and tells user space its path.
//!
//! Paths come from the kernel's own tree, so they do not depend on the agent's mounts or cgroup
//! namespace, and a cgroup that lives for a millisecond still has a name.

use aya_ebpf::bindings::{BPF_NOEXIST, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::{bpf_ktime_get_ns, generated::bpf_probe_read_kernel_str};
use runlag_layout::{
    CGROUP_LEVELS, CGROUP_NOTICE_BYTES, CgroupCounters, Cpu, Interruptions, Loss, OTHER_CGROUP,
    RENAMED_CGROUP, TaskSlot,
};

use crate::kernel::{Cgroup, Node, Reader, Task, config, load};
use crate::maps::{
    CGROUP_COUNTERS, CGROUP_DRAFT, CGROUP_FREE, CGROUP_INTERRUPTIONS, CGROUP_NOTICES, CGROUP_SLOTS,
    CGROUP_STATES, CONTROL, entry,
};

use crate::throttle;

const NAME_BYTES: usize = 256;
const RETRY_NS: u64 = 100_000_000;

#[inline(always)]
pub fn generation() -> Option<u32> {
    Some(load(&entry(&CONTROL, 0)?.cgroup_generation) as u32)
}

/// A freed css_set's address can come back as another's, so any move makes every task look again.
#[inline(always)]
pub fn start_new_generation() {
    if let Some(control) = entry(&CONTROL, 0) {
        // SAFETY: the helper has no preconditions.
        control.moved_at = unsafe { bpf_ktime_get_ns() };
        // SAFETY: the word is aligned, and user space also only adds to it atomically.
        unsafe {
            core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) &raw mut control.cgroup_generation, in(reg) 1u64);
        }
    }
}

/// What [`follow`] found to be different.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Change {
    None,
    /// The cgroup is the same, and is counted in another slot.
    Slot,
    /// The task has moved, or is seen for the first time.
    Cgroup,
}

/// Brings the cgroup in a task's slot up to date.
#[inline(always)]
pub fn follow(
    task: Task<impl Reader>,
    slot: &mut TaskSlot,
    cpu: &mut Cpu,
    generation: u32,
) -> Change {
    if task.css_set().address() as u32 == slot.css_set && generation == slot.cgroup_generation {
        return Change::None;
    }
    slot.cgroup_generation = generation;
    assign(task, slot, cpu)
}

#[inline(always)]
pub fn counters(cpu: u32, slot: u32) -> Option<&'static mut CgroupCounters> {
    entry(&CGROUP_COUNTERS, cpu * config!(cgroup_slots) + slot)
}

#[inline(always)]
pub fn interruptions(cpu: u32, slot: u32) -> Option<&'static mut Interruptions> {
    entry(&CGROUP_INTERRUPTIONS, cpu * config!(cgroup_slots) + slot)
}

#[cold]
#[inline(never)]
fn assign(task: Task<impl Reader>, task_slot: &mut TaskSlot, cpu: &mut Cpu) -> Change {
    let (old_id, old_slot) = (task_slot.cgroup_id, task_slot.cgroup_slot);
    let css_set = task.css_set();
    let cgroup = Cgroup::of(css_set);
    let id = cgroup.node().id();
    task_slot.css_set = css_set.address() as u32;
    task_slot.address = task.0.address();
    task_slot.cgroup_id = id;
    if old_id == 0 {
        // It is met for the first time, and may not leave its CPU for hours.
        task_slot.switch_count = task.switch_count();
    }
    task_slot.class = task.class() as u8;
    if task_slot.has_quota == 0 {
        // Nothing was noted when the task became ready.
        (task_slot.throttle_noted_at, task_slot.throttled_elsewhere) = (0, 0);
    }
    task_slot.has_quota = throttle::has_quota(task).into();
    // An exiting task can outlive its cgroup, which must not get a slot again.
    let slot = known_slot(id)
        .or_else(|| if cgroup.is_online() { admit(cgroup, id, cpu) } else { Some(OTHER_CGROUP) });
    if slot.is_none() {
        cpu.totals.lost[Loss::CgroupTable as usize] += 1;
        task_slot.css_set = 0;
    }
    let slot = slot.unwrap_or(OTHER_CGROUP);
    let shared = entry(&CGROUP_STATES, slot).map_or(0, |state| load(&state.counted_in) as u32);
    task_slot.cgroup_slot = if shared == 0 { slot } else { shared };
    if id != old_id {
        Change::Cgroup
    } else if task_slot.cgroup_slot != old_slot {
        Change::Slot
    } else {
        Change::None
    }
}

#[inline(always)]
fn known_slot(id: u32) -> Option<u32> {
    // SAFETY: the value is copied at once, and entries are never updated in place.
    unsafe { CGROUP_SLOTS.get(id).copied() }
}

#[inline(always)]
fn admit(cgroup: Cgroup<impl Reader>, id: u32, cpu: &mut Cpu) -> Option<u32> {
    // SAFETY: the helper has no preconditions.
    let now = unsafe { bpf_ktime_get_ns() };
    // The queue has one lock for all CPUs, which a host with too many cgroups must not fight over.
    if now < cpu.cgroups_full_until {
        return None;
    }
    if let Ok(Some(slot)) = CGROUP_FREE.pop() {
        if CGROUP_SLOTS.insert(id, slot, BPF_NOEXIST.into()).is_ok() {
            if announce(cgroup.node(), slot).is_some() {
                // A removal just before the insertion found no slot to mark.
                if !cgroup.is_online() {
                    mark_removed(id);
                }
                return Some(slot);
            }
            let _ = CGROUP_SLOTS.remove(id);
        }
        let _ = CGROUP_FREE.push(slot, 0);
    }
    let admitted_elsewhere = known_slot(id);
    if admitted_elsewhere.is_none() {
        cpu.cgroups_full_until = now + RETRY_NS;
    }
    admitted_elsewhere
}

#[inline(always)]
fn announce(mut node: Node<impl Reader>, slot: u32) -> Option<()> {
    // SAFETY: no caller can be preempted, or runs in an interrupt of another, so nothing else uses this CPU's draft.
    let draft = unsafe { &mut *CGROUP_DRAFT.get_ptr_mut(0)? };
    draft[..4].copy_from_slice(&slot.to_ne_bytes());
    // Kept in the map, where the verifier does not track it, so that each level is one state.
    let length = draft[CGROUP_NOTICE_BYTES + 504..].as_mut_ptr().cast::<usize>();
    // SAFETY: the draft's last word is aligned, and beyond the reach of any level.
    let length = unsafe { &mut *length };
    *length = 4;
    for _ in 0..CGROUP_LEVELS {
        if node.id() == 0 {
            break;
        }
        // No call may come between the load and its check, or older verifiers lose the bound.
        let start = load(length);
        if start >= CGROUP_NOTICE_BYTES {
            break;
        }
        // SAFETY: a level that starts inside the notice ends inside the draft.
        *length = start + unsafe { write_level(node, draft.as_mut_ptr().add(start)) };
        node = node.parent();
    }
    send(&draft[..load(length).min(CGROUP_NOTICE_BYTES)])
}

/// Writes a node's id and name, and returns their length.
///
/// # Safety
/// `to` must have room for `4 + NAME_BYTES` bytes.
#[inline(always)]
unsafe fn write_level(node: Node<impl Reader>, to: *mut u8) -> usize {
    // SAFETY: the caller provides the room; the helper checks its source.
    let copied = unsafe {
        to.cast::<u32>().write_unaligned(node.id());
        bpf_probe_read_kernel_str(to.add(4).cast(), NAME_BYTES as u32, node.name().cast())
    };
    4 + copied as usize % (2 * NAME_BYTES)
}

#[inline(always)]
fn send(notice: &[u8]) -> Option<()> {
    // Until the agent has read it, the cgroup is a stranger to the rest of its pod or unit.
    CGROUP_NOTICES.output::<[u8]>(notice, BPF_RB_FORCE_WAKEUP.into()).ok()
}

#[inline(always)]
pub fn mark_removed(id: u32) {
    if let Some(state) = known_slot(id).and_then(|slot| entry(&CGROUP_STATES, slot)) {
        state.is_removed = 1;
    }
}

/// Sends a cgroup's new name. `None` if there was no room.
#[inline(always)]
pub fn announce_rename(node: Node<impl Reader>) -> Option<()> {
    let mut notice = [0u32; 2 + NAME_BYTES / 4];
    notice[0] = RENAMED_CGROUP;
    // SAFETY: the notice has room for one level after its first word.
    unsafe { write_level(node, notice[1..].as_mut_ptr().cast()) };
    CGROUP_NOTICES.output::<[u32]>(&notice[..], BPF_RB_NO_WAKEUP.into()).ok()
}
