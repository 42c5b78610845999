//! Decides which delays one minute of the history keeps.
//!
//! Each cgroup has a main entry: its worst delay, or background work's if it has no other. It also
//! has extra entries for the worst delays of a few more tasks, so that a noisy task does not hide
//! the others. Background work has slots of its own, and is the first to lose them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::Incident;

/// Extra entries are not worth their disk space for shorter delays.
pub const EXTRA_NS: u64 = 5_000_000;
const TASKS_PER_GROUP: usize = 4;
const MAX_GROUPS: usize = 1000;
const MAX_EXTRAS: usize = 250;

/// What the decision needs to know of a delay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delay<'a> {
    pub tid: u32,
    pub comm: Option<&'a str>,
    pub delay_ns: u64,
    pub is_background: bool,
}

impl<'a> From<&'a Incident> for Delay<'a> {
    fn from(incident: &'a Incident) -> Self {
        let (task, delay_ns, is_background) =
            (&incident.task, incident.duration_ns, incident.is_background());
        Self { tid: task.tid, comm: task.comm.as_deref(), delay_ns, is_background }
    }
}

impl Delay<'_> {
    fn priority(&self) -> (bool, u64) {
        (!self.is_background, self.delay_ns)
    }
}

/// The indices of the delays that a cgroup keeps, the main entry first. Of equal delays the earlier
/// is kept.
fn select(delays: &[Delay]) -> Vec<usize> {
    let mut order: Vec<_> = (0..delays.len()).collect();
    order.sort_by_key(|&at| Reverse(delays[at].priority()));
    let mut kept = Vec::from_iter(order.first().copied());
    // Names come before threads, so that a pool of noisy threads takes one slot at first.
    for needs_new_name in [true, false] {
        for &at in &order {
            let delay = &delays[at];
            let peers = kept.iter().map(|&at| &delays[at]);
            let mut peers = peers.filter(|it| it.is_background == delay.is_background);
            let has_room = peers.clone().count() < TASKS_PER_GROUP;
            let is_repeat =
                peers.any(|it| it.tid == delay.tid || (needs_new_name && it.comm == delay.comm));
            if has_room && !is_repeat && delay.delay_ns >= EXTRA_NS {
                kept.push(at);
            }
        }
    }
    kept
}

#[derive(Default)]
pub struct Minute {
    /// By the group's path. No list is empty, and each has its main entry first.
    groups: BTreeMap<String, Vec<Incident>>,
    extras: usize,
}

impl Minute {
    /// Whether [`keep`](Self::keep) would, so that no work is spent on a delay that it would not.
    pub fn wants(&self, group: &str, delay: Delay) -> bool {
        let Some(incidents) = self.groups.get(group) else {
            return self.groups.len() < MAX_GROUPS
                || self.least(false).is_some_and(|(least, ..)| delay.priority() > least);
        };
        let delays: Vec<_> = incidents.iter().map(Delay::from).chain([delay]).collect();
        let kept = select(&delays);
        match kept.iter().position(|&at| at == incidents.len()) {
            None => false,
            Some(0) => true,
            Some(_) if kept.len() <= incidents.len() || self.extras < MAX_EXTRAS => true,
            Some(_) => self.least(true).is_some_and(|(least, ..)| delay.priority() > least),
        }
    }

    pub fn keep(&mut self, group: &str, incident: Incident) {
        let incidents = self.groups.entry(group.into()).or_default();
        self.extras -= incidents.len().saturating_sub(1);
        incidents.push(incident);
        let kept = select(&Vec::from_iter(incidents.iter().map(Delay::from)));
        *incidents = kept.into_iter().map(|at| std::mem::take(&mut incidents[at])).collect();
        self.extras += incidents.len() - 1;
        if self.groups.len() > MAX_GROUPS
            && let Some((_, group, _)) = self.least(false)
            && let Some(incidents) = self.groups.remove(&group)
        {
            self.extras -= incidents.len() - 1;
        }
        while self.extras > MAX_EXTRAS
            && let Some((_, group, at)) = self.least(true)
            && let Some(incidents) = self.groups.get_mut(&group)
        {
            incidents.remove(at);
            self.extras -= 1;
        }
    }

    /// Each entry's group, its slot there, and its incident.
    pub fn entries(&self) -> impl Iterator<Item = (&str, usize, &Incident)> {
        self.groups.iter().flat_map(|(group, incidents)| {
            incidents.iter().enumerate().map(move |(at, incident)| (group.as_str(), at, incident))
        })
    }

    /// The main or extra entry of least worth: that, its group and its slot there.
    fn least(&self, is_extra: bool) -> Option<((bool, u64), String, usize)> {
        let entries = self.entries().filter(|&(_, at, _)| (at > 0) == is_extra);
        let least = entries.map(|(group, at, it)| (Delay::from(it).priority(), group, at)).min();
        least.map(|(priority, group, at)| (priority, group.into(), at))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{DelayDetails, IncidentKind, seeded};

    fn offer(minute: &mut Minute, group: &str, task: (&str, u32), ms: u64, is_background: bool) {
        let mut incident = Incident {
            duration_ns: ms * 1_000_000,
            kind: IncidentKind::Delay(DelayDetails { is_background, ..DelayDetails::default() }),
            ..Incident::default()
        };
        (incident.task.comm, incident.task.tid) = (Some(task.0.into()), task.1);
        if minute.wants(group, Delay::from(&incident)) {
            minute.keep(group, incident);
        }
    }

    fn foreground(minute: &Minute) -> Vec<(&str, u32, u64)> {
        let entries = minute.entries().filter(|(.., incident)| !incident.is_background());
        entries.map(|(group, _, it)| (group, it.task.tid, it.duration_ns / 1_000_000)).collect()
    }

    #[test]
    fn a_pool_of_noisy_threads_does_not_hide_the_server() {
        let mut minute = Minute::default();
        offer(&mut minute, "/", ("api", 1), 200, false);
        (10..100).for_each(|tid| offer(&mut minute, "/", ("pool", tid), 900 + tid as u64, false));
        assert_eq!(foreground(&minute)[..2], [("/", 99, 999), ("/", 1, 200)]);
        assert_eq!(minute.entries().count(), TASKS_PER_GROUP);
    }

    #[test]
    fn a_full_minute_gives_up_background_work_first_and_stays_bounded() {
        let mut minute = Minute::default();
        for group in 0..MAX_GROUPS + 10 {
            offer(&mut minute, &format!("/job{group}"), ("job", 1), 900, true);
            offer(&mut minute, &format!("/job{group}"), ("job", 2), 800, true);
        }
        offer(&mut minute, "/api", ("api", 3), 1, false);
        offer(&mut minute, "/job5", ("api", 4), 7, false);
        offer(&mut minute, "/job5", ("db", 5), 6, false);
        offer(&mut minute, "/late", ("job", 6), 5000, true);
        assert_eq!(foreground(&minute), [("/api", 3, 1), ("/job5", 4, 7), ("/job5", 5, 6)]);
        assert_eq!(minute.entries().count(), MAX_GROUPS + MAX_EXTRAS);
    }

    proptest! {
        #![proptest_config(seeded())]

        /// Tids 0 to 3 have a name each. The rest are one pool, or background work.
        #[test]
        fn each_name_keeps_its_worst_whatever_else_waits(
            delays in prop::collection::vec((0..30u32, 5..1000u64), 1..200),
        ) {
            let name = |tid| ["api", "db", "cache", "pool"][(tid as usize).min(3)];
            let mut minute = Minute::default();
            for &(tid, ms) in &delays {
                offer(&mut minute, "/", (name(tid), tid), ms, tid >= 15);
            }
            for wanted in (0..4).map(name) {
                let offered = delays.iter().filter(|&&(tid, _)| tid < 15 && name(tid) == wanted);
                let kept = foreground(&minute).into_iter().filter(|it| name(it.1) == wanted);
                prop_assert_eq!(kept.map(|it| it.2).max(), offered.map(|it| it.1).max());
            }
        }
    }
}
