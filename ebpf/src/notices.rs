//! Sends long delays to the agent.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use runlag_layout::{Admission, DelayNotice, WATCHED_TASKS};

use crate::kernel::{config, load};
use crate::maps::{CGROUP_STATES, DELAY_NOTICES, WATCHED, entry, publish};

/// Whether the cgroup's filter and the room in the ring allow a notice.
#[cold]
#[inline(never)]
#[unsafe(export_name = "admit_notice")]
pub fn admit(notice: &DelayNotice, cgroup_slot: u32, now: u64, delay: u64) -> bool {
    let (is_incident, is_background) = (delay >= config!(incident_ns), notice.is_background != 0);
    let Some(cgroup) = entry(&CGROUP_STATES, cgroup_slot) else { return false };
    let [ordinary, background] = &mut cgroup.filters;
    let filter = if is_background { background } else { ordinary };
    let mut admission = filter.admit(now, notice.tid, delay, is_incident);
    if let Some(watched) = entry(&WATCHED, notice.tid % WATCHED_TASKS)
        && load(watched) == notice.tid.into()
    {
        publish(watched, 0);
        admission = Some(Admission::Worst);
    }
    let Some(admission) = admission else { return false };
    DELAY_NOTICES.query(BPF_RB_AVAIL_DATA.into())
        < admission.ring_limit(is_incident, is_background).into()
}

/// False if the ring had no room.
#[inline(always)]
pub fn send(notice: &DelayNotice, is_incident: bool) -> bool {
    let flags = if is_incident { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    DELAY_NOTICES.output::<DelayNotice>(notice, flags.into()).is_ok()
}
