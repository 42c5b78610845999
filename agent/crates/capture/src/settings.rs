//! What the caller chooses, and the table sizes that follow from it.

use runlag_layout::{BUCKETS, CGROUP_BUCKETS, Record};

use crate::host::Cpus;
use crate::{Error, GroupOf};

pub const MAX_BOUNDS: usize = BUCKETS - 1;
pub const MAX_CGROUP_BOUNDS: usize = CGROUP_BUCKETS - 1;

const MIB: u64 = 1 << 20;
const MIN_RING_BYTES: u64 = 64 << 10;
const MAX_ARRAY_BYTES: u64 = 2048 * MIB;

#[derive(Clone, Default)]
pub struct Settings {
    /// Upper bounds of the histograms' buckets in nanoseconds: ascending, whole microseconds.
    pub bounds: Vec<u64>,
    pub cgroup_bounds: Vec<u64>,
    /// `None` scales with the number of CPUs.
    pub recorder_bytes: Option<u64>,
    pub max_tasks: Option<u32>,
    pub max_cgroups: Option<u32>,
    pub group_of: Option<GroupOf>,
    /// Given this, [`crate::Capture::notable_delays`] has something to tell.
    pub incident_ns: Option<u64>,
    /// Saves two hooks on each softirq. Unless the kernel times interrupts, they are then no cause.
    pub skips_softirqs: bool,
    /// Samples then have no registers and no bytes of their stacks.
    pub skips_stack_copies: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub cpus: Cpus,
    pub ring_records: u32,
    pub task_slots: u32,
    pub cgroup_slots: u32,
    /// The one ring for copies of stacks, and each CPU's ring for records of mappings.
    pub copy_bytes: u32,
    pub mapping_ring_bytes: u32,
}

impl Settings {
    pub(crate) fn sizes(&self, cpus: Cpus) -> Result<Sizes, Error> {
        let recorded = u64::from(cpus.recorded());
        let recorder = self.recorder_bytes.unwrap_or((recorded * 4 * MIB).min(256 * MIB));
        if !(recorded * MIN_RING_BYTES..=MAX_ARRAY_BYTES).contains(&recorder) {
            return Err(Error::Settings(format!(
                "recorder-memory must be between {} KiB and 2 GiB on this host",
                recorded * MIN_RING_BYTES / 1024
            )));
        }
        let cgroup_slots = self.max_cgroups.unwrap_or(4095) + 1;
        let per_slot = recorded * size_of::<runlag_layout::CgroupCounters>() as u64;
        if u64::from(cgroup_slots) * per_slot > MAX_ARRAY_BYTES {
            let most = MAX_ARRAY_BYTES / per_slot - 1;
            return Err(Error::Settings(format!("max-cgroups can be at most {most} on this host")));
        }
        let tasks = self.max_tasks.unwrap_or((cpus.present * 4096).clamp(1 << 15, 1 << 18));
        Ok(Sizes {
            cpus,
            ring_records: 1 << (recorder / recorded / size_of::<Record>() as u64).ilog2(),
            // Half empty, a table turns away fewer than one task in a billion.
            task_slots: (tasks * 2).next_power_of_two(),
            cgroup_slots,
            copy_bytes: cpus.present.next_power_of_two().clamp(2, 8)
                << if self.skips_stack_copies { 17 } else { 20 },
            mapping_ring_bytes: (4096 / cpus.present.next_power_of_two()).clamp(16, 128) << 10,
        })
    }
}

#[cfg(test)]
mod tests {
    use runlag_layout::{
        CGROUP_NOTICE_BYTES, CgroupCounters, CgroupState, Cpu, Interruptions, SAMPLES_PER_CPU,
        StackSample, TaskSlot,
    };

    use super::*;

    const HASH_ENTRY_BYTES: usize = 96;
    const NOTICE_RINGS_BYTES: usize = 1 << 20;

    fn default_mib(present: u32, possible: u32) -> u64 {
        let sizes = Settings::default().sizes(Cpus { present, possible }).unwrap();
        let per_cpu = sizes.ring_records as usize * size_of::<Record>()
            + sizes.cgroup_slots as usize
                * (size_of::<CgroupCounters>() + size_of::<Interruptions>())
            + SAMPLES_PER_CPU as usize * size_of::<StackSample>();
        let bytes = per_cpu * sizes.cpus.recorded() as usize
            + possible as usize * (size_of::<Cpu>() + CGROUP_NOTICE_BYTES + 512)
            + sizes.cgroup_slots as usize * (size_of::<CgroupState>() + HASH_ENTRY_BYTES)
            + NOTICE_RINGS_BYTES
            + (sizes.copy_bytes + present * (sizes.mapping_ring_bytes + 4096)) as usize
            + sizes.task_slots as usize * size_of::<TaskSlot>();
        bytes as u64 / MIB
    }

    #[test]
    fn default_tables_leave_room_for_the_agent() {
        assert!(default_mib(2, 2) <= 24);
    }

    /// The other half is for the agent's heap, and for the page cache of its store.
    #[test]
    fn up_to_256_cpus_the_maps_take_at_most_half_of_the_charts_memory_limit() {
        let values = include_str!("../../../../deploy/helm/runlag/values.yaml");
        let limit = values.split_once("limits:").unwrap().1.split_once("memory: ").unwrap().1;
        let limit_mib: u64 = limit.split_once("Mi").unwrap().0.parse().unwrap();
        for present in 1..=256 {
            for possible in [present, 256, 512, 1024] {
                let maps = default_mib(present, possible);
                assert!(maps <= limit_mib / 2, "{maps} MiB for {present} of {possible} CPUs");
            }
        }
    }

    #[test]
    fn cpus_that_may_never_come_cost_little() {
        assert!(default_mib(2, 240) <= 36);
    }
}
