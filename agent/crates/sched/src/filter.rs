//! Which tasks and CPUs are of interest.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::Task;

/// Each criterion that is set must hold.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub pids: Option<NumberList>,
    pub tids: Option<NumberList>,
    /// As [`Name::matches`](crate::Name::matches) takes them.
    pub names: Option<Vec<Vec<u8>>>,
    /// The numbers of [`Switch::cgroup`](crate::Switch::cgroup).
    pub cgroups: Option<BTreeSet<u32>>,
    pub prios: Option<NumberList>,
    pub cpus: Option<NumberList>,
    pub min_delay: Option<u64>,
}

impl Filter {
    /// An unknown priority passes, as in perf. An unknown process or cgroup does not.
    #[inline]
    pub fn has_task(&self, task: &Task, prio: Option<i16>, cgroup: u32) -> bool {
        self.tids.as_ref().is_none_or(|tids| tids.contains(task.tid))
            && self.pids.as_ref().is_none_or(|pids| task.pid.is_some_and(|pid| pids.contains(pid)))
            && self
                .names
                .as_ref()
                .is_none_or(|names| names.iter().any(|name| task.name.matches(name)))
            && self.cgroups.as_ref().is_none_or(|cgroups| cgroups.contains(&cgroup))
            && self.prios.as_ref().zip(prio).is_none_or(|(all, prio)| all.contains(prio as u32))
    }

    #[inline]
    pub fn has_delay(&self, delay: Option<u64>) -> bool {
        delay >= self.min_delay
    }

    #[inline]
    pub fn has_cpu(&self, cpu: u32) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
    }
}

/// Numbers and ranges, written `0,4-7`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct NumberList(Vec<RangeInclusive<u32>>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected numbers and rising ranges, such as 0,4-7")]
pub struct NumberListError;

impl NumberList {
    #[inline]
    pub fn contains(&self, number: u32) -> bool {
        self.0.iter().any(|range| range.contains(&number))
    }

    pub fn max(&self) -> Option<u32> {
        self.0.iter().map(|range| *range.end()).max()
    }
}

impl FromIterator<u32> for NumberList {
    fn from_iter<I: IntoIterator<Item = u32>>(numbers: I) -> Self {
        Self(numbers.into_iter().map(|number| number..=number).collect())
    }
}

impl std::fmt::Display for NumberList {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let ranges = self.0.iter().map(|range| format!("{}-{}", range.start(), range.end()));
        out.write_str(&Vec::from_iter(ranges).join(","))
    }
}

impl FromStr for NumberList {
    type Err = NumberListError;

    fn from_str(text: &str) -> Result<Self, NumberListError> {
        let range = |part: &str| {
            let (low, high) = part.split_once('-').unwrap_or((part, part));
            Some(low.trim().parse().ok()?..=high.trim().parse().ok()?).filter(|all| !all.is_empty())
        };
        text.split(',').map(range).collect::<Option<_>>().map(Self).ok_or(NumberListError)
    }
}
