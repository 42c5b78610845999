//! Reads each cgroup's counters, and takes back the slots of cgroups that were removed.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use aya::Ebpf;
use aya::maps::{HashMap, MapData, Queue, RingBuf};
use runlag_layout::{
    CGROUP_BUCKETS, COMMON_CAUSES, CgroupCounters, CgroupState, Control, Interruptions,
    OTHER_CGROUP, RENAMED_CGROUP,
};
use runlag_sync::lock;
use rustc_hash::FxHashMap;

use crate::cgroup_names::{Levels, Names};
use crate::error::During;
use crate::mapped::Mapped;
use crate::programs::take_map;
use crate::totals::add_each;
use crate::{Capture, Causes, Distribution, Error};

/// Exiting tasks can still run in a cgroup just after its removal.
const REMOVAL_GRACE_NS: u64 = 200_000_000;

/// Names the pod or unit that a cgroup's path lies in. Its cgroups share one set of counters, so
/// they are each other's "own cgroup".
pub type GroupOf = Arc<dyn Fn(&[u8]) -> String + Send + Sync>;

/// What the tasks of one cgroup, and of those counted with it, did since it was last collected.
#[derive(Debug)]
pub struct CgroupUsage {
    pub id: u32,
    /// `None` for those that got no slot, or are too deep to name.
    pub path: Option<Vec<u8>>,
    pub run_ns: u64,
    pub delay: Distribution,
    pub causes: Causes,
    /// The cgroup is gone, and this is the last that is heard of it.
    pub is_removed: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Collect {
    All,
    /// Only cgroups that have been removed, which is cheap.
    Removed,
}

#[derive(Default)]
struct Owner {
    id: u32,
    removal_seen_at: Option<u64>,
    group: Option<String>,
    /// Cgroups that are counted in this one's slot, which therefore outlives them.
    followers: u32,
}

#[derive(Clone, Copy, Default)]
struct Sums {
    run: u64,
    causes: runlag_layout::Causes,
    delays: [u64; CGROUP_BUCKETS],
}

pub(crate) struct Cgroups {
    counters: Mapped<CgroupCounters>,
    interruptions: Mapped<Interruptions>,
    states: Mapped<CgroupState>,
    control: Mapped<Control>,
    slots: HashMap<MapData, u32, u32>,
    free: Queue<MapData, u32>,
    notices: RingBuf<MapData>,
    owners: BTreeMap<u32, Owner>,
    group_of: Option<GroupOf>,
    /// The slot that each group is counted in.
    leaders: FxHashMap<String, u32>,
    /// By slot. The kernel's counters run on from one owner to the next.
    collected: Vec<Sums>,
    names: Names,
    /// Only once [`Capture::take_causes`] has been called.
    untaken: Option<UntakenCauses>,
}

#[derive(Default)]
struct UntakenCauses {
    /// By slot, the counters as they were last taken.
    taken: FxHashMap<u32, runlag_layout::Causes>,
    of_removed: Vec<(u32, Causes)>,
}

impl UntakenCauses {
    fn take(&mut self, slot: u32, counters: runlag_layout::Causes) -> Causes {
        let before = self.taken.insert(slot, counters).unwrap_or_default();
        Causes(std::array::from_fn(|at| counters[at].wrapping_sub(before[at])))
    }
}

impl Cgroups {
    pub fn new(programs: &mut Ebpf, group_of: Option<GroupOf>) -> Result<Self, Error> {
        let mut cgroups = Self {
            counters: Mapped::new(programs, "CGROUP_COUNTERS")?,
            interruptions: Mapped::new(programs, "CGROUP_INTERRUPTIONS")?,
            states: Mapped::new(programs, "CGROUP_STATES")?,
            control: Mapped::new(programs, "CONTROL")?,
            slots: take_map(programs, "CGROUP_SLOTS")?,
            free: take_map(programs, "CGROUP_FREE")?,
            notices: take_map(programs, "CGROUP_NOTICES")?,
            owners: BTreeMap::from([(OTHER_CGROUP, Owner::default())]),
            group_of,
            leaders: FxHashMap::default(),
            collected: Vec::new(),
            names: Names::default(),
            untaken: None,
        };
        for slot in 1..cgroups.states.len() as u32 {
            cgroups.free.push(slot, 0).during("fill the cgroup table")?;
        }
        Ok(cgroups)
    }

    pub fn bytes(&self) -> u64 {
        self.counters.bytes() + self.interruptions.bytes() + self.states.bytes()
    }

    /// Becomes readable when there is a new cgroup.
    pub fn notices_fd(&self) -> std::io::Result<OwnedFd> {
        self.notices.as_fd().try_clone_to_owned()
    }

    pub fn read_notices(&mut self) {
        while let Some(notice) = self.notices.next().map(|notice| notice.to_vec()) {
            let Some((slot, levels)) = notice.split_first_chunk() else { continue };
            let (slot, levels) = (u32::from_ne_bytes(*slot), Levels::parse(levels));
            if slot == RENAMED_CGROUP {
                self.names.rename(&levels);
            } else if let Some(id) = levels.id() {
                self.names.insert(levels);
                let group = self.group_of.as_ref().and_then(|of| Some(of(&self.names.path(id)?)));
                if let Some(group) = &group {
                    self.join(slot, group);
                }
                self.owners.insert(slot, Owner { id, group, ..Owner::default() });
            }
        }
    }

    fn join(&mut self, slot: u32, group: &str) {
        let leader = *self.leaders.entry(group.into()).or_insert(slot);
        if let Some(owner) = self.owners.get_mut(&leader) {
            owner.followers += 1;
            owner.removal_seen_at = None;
            let counted_in = self.states.word(slot as usize, offset_of!(CgroupState, counted_in));
            counted_in.store(leader.into(), Ordering::Release);
            self.control
                .word(0, offset_of!(Control, cgroup_generation))
                .fetch_add(1, Ordering::SeqCst);
        }
    }

    /// The slots to collect, each with whether it is for the last time.
    fn due(&mut self, which: Collect, now: u64) -> Vec<(u32, bool)> {
        let due = self.owners.iter_mut().filter_map(|(&slot, owner)| {
            let is_removed = self.states.get(slot as usize).is_removed != 0
                && owner.followers == 0
                && now >= *owner.removal_seen_at.get_or_insert(now) + REMOVAL_GRACE_NS;
            (is_removed || which == Collect::All).then_some((slot, is_removed))
        });
        due.collect()
    }

    /// Time slices in progress are included, because a busy task may not switch for minutes.
    fn sum_over_cpus(&self, slots: &[(u32, bool)], until: impl Fn(usize) -> u64) -> Vec<Sums> {
        let mut sums = vec![Sums::default(); slots.len()];
        for (cpu, first) in (0..self.counters.len()).step_by(self.states.len()).enumerate() {
            let now = until(cpu);
            for (sum, &(slot, _)) in sums.iter_mut().zip(slots) {
                let part = self.counters.get(first + slot as usize);
                sum.run = part.run.iter().fold(sum.run, |sum, run| sum.wrapping_add(run.at(now)));
                add_each(&mut sum.causes, &part.causes);
                let Interruptions { interrupt, steal } =
                    self.interruptions.get(first + slot as usize);
                add_each(&mut sum.causes[COMMON_CAUSES..], &[interrupt, steal]);
                add_each(&mut sum.delays, &part.delays);
            }
        }
        sums
    }

    fn settle(&mut self, slot: u32, is_removed: bool, mut sum: Sums) -> CgroupUsage {
        let index = slot as usize;
        if self.collected.len() <= index {
            self.collected.resize(index + 1, Sums::default());
        }
        let before = self.collected[index];
        // A task that moves takes its time slice in progress along, which must not turn a counter back.
        let run_ns = (sum.run.wrapping_sub(before.run) as i64).max(0) as u64;
        if !is_removed {
            sum.run = before.run.wrapping_add(run_ns);
        }
        self.collected[index] = sum;

        let id = self.owners[&slot].id;
        let path = self.names.path(id);
        if is_removed {
            if let Some(untaken) = &mut self.untaken {
                let causes = untaken.take(slot, sum.causes);
                untaken.of_removed.push((id, causes));
            }
            self.release(slot);
        }
        let causes =
            Causes(std::array::from_fn(|at| sum.causes[at].wrapping_sub(before.causes[at])));
        let delay = Distribution::between(&before.delays, &sum.delays, causes.total());
        CgroupUsage { id, path, run_ns, delay, causes, is_removed }
    }

    fn release(&mut self, slot: u32) {
        let Some(Owner { id, group, .. }) = self.owners.remove(&slot) else { return };
        if let Some(group) = group {
            match self.leaders.get(&group).and_then(|leader| self.owners.get_mut(leader)) {
                Some(leader) => leader.followers -= 1,
                None => drop(self.leaders.remove(&group)),
            }
        }
        self.names.retire(id);
        let forgotten = self.slots.remove(&id);
        for offset in (0..size_of::<CgroupState>()).step_by(8) {
            self.states.word(slot as usize, offset).store(0, Ordering::Release);
        }
        if let Err(error) = forgotten.and_then(|()| self.free.push(slot, 0)) {
            log::warn!("cannot reuse a removed cgroup's slot: {error}");
        }
    }
}

impl Capture {
    /// Up to when each CPU's task has run. The last on an offline CPU is never seen to leave.
    fn running_until(&self) -> impl Fn(usize) -> u64 {
        let online = aya::util::online_cpus().ok();
        move |cpu| match &online {
            Some(online) if online.binary_search(&(cpu as u32)).is_err() => {
                self.rings.last_switch(cpu)
            }
            _ => self.now(),
        }
    }

    /// What each cgroup in which a task has run did since it was last collected.
    pub fn collect_cgroups(&self, which: Collect) -> Vec<CgroupUsage> {
        let mut cgroups = lock(&self.cgroups);
        cgroups.read_notices();
        let due = cgroups.due(which, self.now());
        if due.is_empty() {
            return Vec::new();
        }
        let sums = cgroups.sum_over_cpus(&due, self.running_until());
        let settled = due.into_iter().zip(sums);
        settled.map(|((slot, is_removed), sum)| cgroups.settle(slot, is_removed, sum)).collect()
    }

    /// Each cgroup's id, its group and its running counters, without collecting them.
    pub fn cause_counters(&self) -> Vec<(u32, String, Causes)> {
        let mut cgroups = lock(&self.cgroups);
        cgroups.read_notices();
        let slots: Vec<_> = cgroups.owners.keys().map(|&slot| (slot, false)).collect();
        let owners =
            cgroups.owners.values().zip(cgroups.sum_over_cpus(&slots, self.running_until()));
        owners
            .filter_map(|(it, sum)| Some((it.id, it.group.clone()?, Causes(sum.causes))))
            .collect()
    }

    /// Each cgroup's id and its delay since the last call, whatever has been collected meanwhile.
    /// There can be only one caller, and it must go on calling.
    pub fn take_causes(&self) -> Vec<(u32, Causes)> {
        let cgroups = &mut *lock(&self.cgroups);
        cgroups.read_notices();
        let slots: Vec<_> = cgroups.owners.keys().map(|&slot| (slot, false)).collect();
        // The run times are not used.
        let sums = cgroups.sum_over_cpus(&slots, |_| 0);
        let untaken = cgroups.untaken.get_or_insert_default();
        let mut causes = std::mem::take(&mut untaken.of_removed);
        for ((&slot, owner), sum) in cgroups.owners.iter().zip(sums) {
            causes.push((owner.id, untaken.take(slot, sum.causes)));
        }
        causes.retain(|(_, causes)| *causes != Causes::default());
        causes
    }

    /// The paths of the cgroups in which a task has run, and of those that were removed lately.
    pub fn cgroup_paths(&self) -> Vec<Vec<u8>> {
        let mut cgroups = lock(&self.cgroups);
        cgroups.read_notices();
        cgroups.names.paths()
    }

    /// The path of the cgroup that an event names, as the host's cgroup namespace sees it.
    pub fn cgroup_path(&self, id: u32) -> Option<Vec<u8>> {
        let mut cgroups = lock(&self.cgroups);
        cgroups.read_notices();
        cgroups.names.path(id)
    }
}
