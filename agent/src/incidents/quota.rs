//! Decides which long delays become incidents, so that a storm keeps its worst cases and leaves
//! room for other victims.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::allowance::Allowance;

/// After this long without an incident, a cgroup is a newcomer again.
const MEMORY: Duration = Duration::from_secs(600);
/// The same thread gets no second incident this soon, unless it is worse.
const REPEAT: Duration = Duration::from_secs(30);
const MAX_GROUPS: usize = 4096;
const BURST_SECONDS: f64 = 0.3;

/// CPU time for the work that [`Quota`] does not limit: 1% of a core in all. Each kind has its own,
/// so that one dear symbol table does not stop the others.
pub struct Budgets {
    pub scans: Allowance,
    pub history: Allowance,
    pub profiles: Allowance,
}

impl Budgets {
    pub fn new(now: Instant) -> Self {
        let [scans, history, profiles] =
            [0.003, 0.003, 0.002].map(|share| Allowance::new(BURST_SECONDS, share, now));
        Self { scans, history, profiles }
    }

    pub fn for_hogs(now: Instant) -> Allowance {
        Allowance::new(BURST_SECONDS, 0.002, now)
    }
}

struct Group {
    allowance: Allowance,
    worst_ns: u64,
    last: (u32, Instant),
}

pub struct Quota {
    host: Allowance,
    groups: FxHashMap<String, Group>,
}

impl Quota {
    pub fn new(now: Instant) -> Self {
        Self { host: Allowance::new(60.0, 1.0 / 3.0, now), groups: FxHashMap::default() }
    }

    pub fn is_newcomer(&self, group: &str, now: Instant) -> bool {
        self.groups.get(group).is_none_or(|group| now - group.last.1 > MEMORY)
    }

    /// Whether to keep this delay, which then counts against the quotas.
    pub fn admit(&mut self, group: &str, tid: u32, delay_ns: u64, now: Instant) -> bool {
        let host = self.host.left(now);
        if self.is_newcomer(group, now) {
            self.groups.retain(|_, group| now - group.last.1 <= MEMORY);
            if host < 1.0 || self.groups.len() >= MAX_GROUPS {
                return false;
            }
            let allowance = Allowance::new(8.0, 1.0 / 30.0, now);
            self.groups.insert(group.into(), Group { allowance, worst_ns: 0, last: (0, now) });
        }
        let Some(group) = self.groups.get_mut(group) else { return false };
        let is_repeat = group.last.0 == tid && now - group.last.1 < REPEAT;
        // The host's last incidents are reserved for newcomers, and those before for new worsts.
        let is_admitted = group.worst_ns == 0
            || delay_ns > group.worst_ns + group.worst_ns / 20 && host >= 15.0
            || !is_repeat && group.allowance.left(now) >= 1.0 && host >= 30.0;
        if is_admitted {
            self.host.spend(1.0);
            group.allowance.spend(1.0);
            (group.worst_ns, group.last) = (group.worst_ns.max(delay_ns), (tid, now));
        }
        is_admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_is_thinned_yet_keeps_its_worst_and_leaves_room() {
        let start = Instant::now();
        let mut quota = Quota::new(start);
        let at = |tick: u32| start + Duration::from_millis(tick.into());
        let kept = (0..60_000)
            .filter(|&tick| quota.admit(&format!("/storm{}", tick % 20), tick, 100, at(tick)));
        assert!((20..=60).contains(&kept.count()));
        assert!(quota.admit("/storm3", 1, 500, at(60_000)));
        assert!(!quota.admit("/storm3", 1, 400, at(60_000)));
        assert!(quota.admit("/quiet", 1, 60, at(60_000)));
    }
}
