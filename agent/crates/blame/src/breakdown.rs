//! A profile's delay as rows, largest first.

use std::cmp::Reverse;

use runlag_layout::Cause;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::account::{Account, Blocker};
use crate::profile::Entry;
use crate::task::Workload;

/// How far blockers are told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum By {
    Cgroup,
    Comm,
    Function,
}

/// The entries of one victim's cgroup, one cause and one blocker.
pub struct Row<'a> {
    /// A name that the entries do not all share is `None`.
    pub victim: Workload,
    pub cause: Option<Cause>,
    pub blocker: Blocker<Workload>,
    pub quota: Option<&'a Workload>,
    /// The innermost one, with [`By::Function`].
    pub function: Option<&'a str>,
    pub delay_ns: u64,
    pub samples: u64,
    pub entries: Vec<&'a Entry<'a>>,
}

pub fn rows<'a>(entries: impl IntoIterator<Item = &'a Entry<'a>>, by: By) -> Vec<Row<'a>> {
    let mut rows = FxHashMap::default();
    for entry in entries {
        let Account { victim, cause, blocker, quota } = entry.account;
        let comm = blocker.workload().filter(|_| by >= By::Comm).map(|it| &it.comm);
        let function = entry.stack.first().copied().filter(|_| by == By::Function);
        let key = (entry.account.map(|workload| &workload.cgroup), comm, function);
        let row = rows.entry(key).or_insert_with(|| Row {
            victim: victim.clone(),
            cause,
            blocker: entry.account.map(Workload::clone).blocker,
            quota,
            function,
            delay_ns: 0,
            samples: 0,
            entries: Vec::new(),
        });
        keep_shared(&mut row.victim, victim);
        if let (Blocker::Workload(shared), Blocker::Workload(blocker)) = (&mut row.blocker, blocker)
        {
            keep_shared(shared, blocker);
        }
        row.delay_ns = row.delay_ns.saturating_add(entry.delay_ns);
        row.samples = row.samples.saturating_add(entry.samples);
        row.entries.push(entry);
    }
    let mut rows = Vec::from_iter(rows);
    rows.sort_by(|(key, row), (other_key, other)| {
        (Reverse(row.delay_ns), key).cmp(&(Reverse(other.delay_ns), other_key))
    });
    rows.into_iter().map(|(_, row)| row).collect()
}

/// A pod is the same throughout its cgroup, though its name may have come late.
fn keep_shared(shared: &mut Workload, other: &Workload) {
    if shared.comm != other.comm {
        shared.comm = None;
    }
    if shared.pod.is_none() {
        shared.pod.clone_from(&other.pod);
    }
}

/// The deepest function that more than half of the weight has on its stack, and that share.
///
/// Each stack is innermost first, and comes with its weight.
pub fn common_function<'a, S: IntoIterator<Item = &'a str>>(
    stacks: impl IntoIterator<Item = (S, f64)>,
) -> Option<(&'a str, f64)> {
    #[derive(Default)]
    struct Presence {
        weight: f64,
        weighted_depth: f64,
        last_stack: Option<usize>,
    }
    let (mut functions, mut total) = (FxHashMap::<&str, Presence>::default(), 0.0);
    for (number, (stack, weight)) in stacks.into_iter().enumerate() {
        total += weight;
        for (depth, function) in stack.into_iter().enumerate() {
            let presence = functions.entry(function).or_default();
            // A recursive function counts once, where it is innermost.
            if presence.last_stack.replace(number) != Some(number) {
                presence.weight += weight;
                presence.weighted_depth += weight * depth as f64;
            }
        }
    }
    // Such as `CALLERS_NOT_KEPT`, and the unwinder's mark.
    functions.retain(|name, _| !name.starts_with("[callers "));
    let depth = |presence: &Presence| presence.weighted_depth / presence.weight;
    let common = functions.into_iter().filter(|(_, presence)| presence.weight > total / 2.0);
    let (function, presence) = common.min_by(|(name, one), (other_name, other)| {
        depth(one).total_cmp(&depth(other)).then(name.cmp(other_name))
    })?;
    Some((function, presence.weight / total))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn common(stacks: &[(&'static str, f64)]) -> Option<(&'static str, f64)> {
        common_function(stacks.iter().map(|&(stack, weight)| (stack.split(' '), weight)))
    }

    #[test]
    fn the_function_that_most_samples_share_is_named_and_never_a_small_one() {
        let spread =
            [("a code main", 2.0), ("b code main", 2.0), ("c code main", 2.0), ("read main", 2.0)];
        assert_eq!(common(&spread), Some(("code", 0.75)));
        assert_eq!(common(&[("a code main", 3.0), ("b code main", 1.0)]), Some(("a", 0.75)));
        assert_eq!(common(&[("f f f", 1.0), ("g", 1.0), ("h", 1.0)]), None);
    }
}
