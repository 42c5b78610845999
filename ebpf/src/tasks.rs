//! The task table: open addressing on the tid, without locks.
//!
//! A claim writes only the address and the tag, because the last owner left the slot clear. A task's waker and
//! its own switch can therefore both claim for it: they pick the same slot and write the same tag.

use runlag_layout::{Stamp, TASK_PROBES, TaskSlot, task_probe};

use crate::kernel::{Reader, Task, config};
use crate::maps::{TASKS, entry, publish};

/// The task's slot, claimed now if it had none. `None` when the table is full.
#[inline(always)]
pub fn slot(task: Task<impl Reader>, tid: u32) -> Option<&'static mut TaskSlot> {
    match entry(&TASKS, tid & config!(task_mask)) {
        Some(slot) if slot.tid == tid => Some(slot),
        _ => search(tid, task.0.address()),
    }
}

#[cold]
#[inline(never)]
#[unsafe(export_name = "search_tasks")]
fn search(tid: u32, address: u64) -> Option<&'static mut TaskSlot> {
    let probed = |probe| entry(&TASKS, task_probe(tid, probe) & config!(task_mask));
    // Exits leave holes, so the owner may lie beyond a free slot.
    for probe in 1..TASK_PROBES {
        let slot = probed(probe)?;
        if slot.tid == tid {
            return Some(slot);
        }
    }
    for probe in 0..TASK_PROBES {
        let slot = probed(probe)?;
        if slot.tid == 0 || slot.tid == tid {
            publish(&mut slot.address, address);
            publish(&mut slot.tid, tid);
            return Some(slot);
        }
    }
    None
}

#[inline(always)]
pub fn clear(slot: &mut TaskSlot) {
    publish(&mut slot.woken, 0);
    publish(&mut slot.switched, Stamp::default());
    publish(&mut slot.woken_before, 0);
    publish(&mut slot.css_set, 0);
    publish(&mut slot.cgroup_id, 0);
    publish(&mut slot.has_quota, 0);
    publish(&mut slot.switch_count, 0);
}

#[inline(always)]
pub fn release(slot: &mut TaskSlot) {
    clear(slot);
    publish(&mut slot.tid, 0);
}
