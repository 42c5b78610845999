//! Reads each cgroup's counters, and takes back the slots of cgroups that were removed.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData, MapError, Queue, RingBuf};
use runlag_layout::{CgroupCounters, OTHER_CGROUP, RENAMED_CGROUP};

use crate::cgroup_names::{Levels, Names};
use crate::error::During;
use crate::mapped::Mapped;
use crate::totals::add_histogram;
use crate::{Capture, Distribution, Error, lock};

/// Exiting tasks can still run in a cgroup just after its removal.
const REMOVAL_GRACE_NS: u64 = 200_000_000;

/// What one cgroup's own tasks did since it was last collected.
#[derive(Debug)]
pub struct CgroupUsage {
    pub id: u32,
    /// `None` for those that got no slot, or are too deep to name.
    pub path: Option<Vec<u8>>,
    pub run_ns: u64,
    pub delay: Distribution,
    /// The cgroup is gone, and this is the last that is heard of it.
    pub is_removed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Collect {
    All,
    /// Only cgroups that have been removed, which is cheap.
    Removed,
}

struct Owner {
    id: u32,
    removal_seen_at: Option<u64>,
}

pub(crate) struct Cgroups {
    counters: Mapped<CgroupCounters>,
    removed: Mapped<u64>,
    slots: HashMap<MapData, u32, u32>,
    free: Queue<MapData, u32>,
    notices: RingBuf<MapData>,
    owners: BTreeMap<u32, Owner>,
    /// By slot. The kernel's counters run on from one owner to the next.
    collected: Vec<CgroupCounters>,
    names: Names,
}

impl Cgroups {
    pub fn new(programs: &mut Ebpf) -> Result<Self, Error> {
        let mut cgroups = Self {
            counters: Mapped::new(programs, "CGROUP_COUNTERS")?,
            removed: Mapped::new(programs, "CGROUP_REMOVED")?,
            slots: take(programs, "CGROUP_SLOTS")?,
            free: take(programs, "CGROUP_FREE")?,
            notices: take(programs, "CGROUP_NOTICES")?,
            owners: BTreeMap::from([(OTHER_CGROUP, Owner { id: 0, removal_seen_at: None })]),
            collected: Vec::new(),
            names: Names::default(),
        };
        for slot in 1..cgroups.removed.len() as u32 {
            cgroups.free.push(slot, 0).during("fill the cgroup table")?;
        }
        Ok(cgroups)
    }

    pub fn bytes(&self) -> u64 {
        self.counters.bytes() + self.removed.bytes()
    }

    fn read_notices(&mut self) {
        while let Some(notice) = self.notices.next() {
            let Some((slot, levels)) = notice.split_first_chunk() else { continue };
            let (slot, levels) = (u32::from_ne_bytes(*slot), Levels::parse(levels));
            if slot == RENAMED_CGROUP {
                self.names.rename(&levels);
            } else if let Some(id) = levels.id() {
                self.owners.insert(slot, Owner { id, removal_seen_at: None });
                self.names.insert(levels);
            }
        }
    }

    /// The slots to collect, each with whether it is for the last time.
    fn due(&mut self, which: Collect, now: u64) -> Vec<(u32, bool)> {
        let due = self.owners.iter_mut().filter_map(|(&slot, owner)| {
            let is_removed = self.removed.get(slot as usize) != 0
                && now >= *owner.removal_seen_at.get_or_insert(now) + REMOVAL_GRACE_NS;
            (is_removed || which == Collect::All).then_some((slot, is_removed))
        });
        due.collect()
    }

    fn sum_over_cpus(&self, slots: &[(u32, bool)]) -> Vec<CgroupCounters> {
        let mut sums = vec![CgroupCounters::default(); slots.len()];
        for first in (0..self.counters.len()).step_by(self.removed.len()) {
            for (sum, &(slot, _)) in sums.iter_mut().zip(slots) {
                let part = self.counters.get(first + slot as usize);
                sum.run = sum.run.wrapping_add(part.run);
                add_histogram(&mut sum.delay, &part.delay);
            }
        }
        sums
    }

    fn settle(&mut self, slot: u32, is_removed: bool, mut sum: CgroupCounters) -> CgroupUsage {
        let index = slot as usize;
        if self.collected.len() <= index {
            self.collected.resize(index + 1, CgroupCounters::default());
        }
        let before = self.collected[index];
        // A stay that ends during a reading is in neither its counter nor its CPU; it shows later.
        let run_ns = (sum.run.wrapping_sub(before.run) as i64).max(0) as u64;
        sum.run = before.run.wrapping_add(run_ns);
        self.collected[index] = sum;

        let id = self.owners[&slot].id;
        let path = self.names.path(id);
        if is_removed {
            self.release(slot, id);
        }
        let delay = Distribution::between(&before.delay, &sum.delay);
        CgroupUsage { id, path, run_ns, delay, is_removed }
    }

    fn release(&mut self, slot: u32, id: u32) {
        self.owners.remove(&slot);
        self.names.retire(id);
        let forgotten = self.slots.remove(&id);
        self.removed.word(slot as usize, 0).store(0, Ordering::Release);
        if let Err(error) = forgotten.and_then(|()| self.free.push(slot, 0)) {
            log::warn!("cannot reuse a removed cgroup's slot: {error}");
        }
    }
}

fn take<M: TryFrom<Map, Error = MapError>>(programs: &mut Ebpf, name: &str) -> Result<M, Error> {
    let action = format!("open the map {name}");
    let map = programs.take_map(name).ok_or("the eBPF object has no such map").during(&action)?;
    map.try_into().during(&action)
}

impl Capture {
    /// What each cgroup in which a task has run did since it was last collected.
    pub fn collect_cgroups(&self, which: Collect) -> Vec<CgroupUsage> {
        let mut cgroups = lock(&self.cgroups);
        cgroups.read_notices();
        let now = self.now();
        let due = cgroups.due(which, now);
        if due.is_empty() {
            return Vec::new();
        }
        let mut sums = cgroups.sum_over_cpus(&due);
        // A CPU hog may not switch for minutes, so the stays in progress count too.
        for current in self.rings.running() {
            if let Ok(at) = due.binary_search_by_key(&current.cgroup_slot, |&(slot, _)| slot) {
                sums[at].run = sums[at].run.wrapping_add(now.saturating_sub(current.since));
            }
        }
        let settled = due.into_iter().zip(sums);
        settled.map(|((slot, is_removed), sum)| cgroups.settle(slot, is_removed, sum)).collect()
    }

    /// The path of the cgroup that an event names, as the host's cgroup namespace sees it.
    pub fn cgroup_path(&self, id: u32) -> Option<Vec<u8>> {
        let mut cgroups = lock(&self.cgroups);
        cgroups.read_notices();
        cgroups.names.path(id)
    }
}
