//! The delay of a period, by account and stack. Names and stacks are held once, and numbered.

use std::collections::BTreeMap;
use std::sync::Arc;

use runlag_symbols::{Function, Location};
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::task::Workload;

/// Nanoseconds since 1970 or, for a recording, on its clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    pub start_ns: u64,
    pub end_ns: u64,
    /// How much of it was accounted for.
    pub covered_ns: u64,
    /// For how much of that the blockers' shares come from a part of the switches.
    pub estimated_ns: u64,
}

impl Period {
    pub fn join(self, other: Self) -> Self {
        if self == Self::default() || other == Self::default() {
            return if self == Self::default() { other } else { self };
        }
        Self {
            start_ns: self.start_ns.min(other.start_ns),
            end_ns: self.end_ns.max(other.end_ns),
            covered_ns: self.covered_ns.saturating_add(other.covered_ns),
            estimated_ns: self.estimated_ns.saturating_add(other.estimated_ns),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Samples {
    pub count: u64,
    /// The delay that they stand for: a sampling period for each task that was waiting.
    pub weight_ns: u64,
}

impl std::ops::AddAssign for Samples {
    fn add_assign(&mut self, more: Self) {
        self.count = self.count.saturating_add(more.count);
        self.weight_ns = self.weight_ns.saturating_add(more.weight_ns);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub period: Period,
    pub(crate) workloads: Vec<Workload>,
    pub(crate) delays_ns: Vec<(Account<u32>, u64)>,
    pub(crate) functions: Vec<Function>,
    /// Innermost first. An empty one stands for samples whose stacks were not kept.
    pub(crate) stacks: Vec<Box<[u32]>>,
    /// By the account's place in `delays_ns`, in order, and the stack's in `stacks`.
    pub(crate) samples: Vec<(u32, u32, Samples)>,
}

/// An account's delay with one stack.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry<'a> {
    pub account: Account<&'a Workload>,
    /// Innermost first. Empty for delay that no sample speaks for.
    pub stack: Vec<&'a str>,
    /// For each function of the stack that has no name, where it is.
    pub locations: Vec<Option<&'a Location>>,
    pub delay_ns: u64,
    pub samples: u64,
}

impl Profile {
    /// Whether every number refers to something. Check it on one that was read from anywhere.
    pub fn is_consistent(&self) -> bool {
        let mut largest_workload = None;
        for (account, _) in &self.delays_ns {
            account.map(|number| largest_workload = largest_workload.max(Some(number as usize)));
        }
        largest_workload < Some(self.workloads.len())
            && self.stacks.iter().flatten().all(|&it| (it as usize) < self.functions.len())
            && self.samples.is_sorted_by_key(|&(account, ..)| account)
            && self.samples.iter().all(|&(account, stack, _)| {
                (account as usize) < self.delays_ns.len() && (stack as usize) < self.stacks.len()
            })
    }

    /// Each account and its delay.
    pub fn delays(&self) -> impl Iterator<Item = (Account<&Workload>, u64)> {
        self.delays_ns.iter().map(|&(account, delay_ns)| (self.named(account), delay_ns))
    }

    /// Where the functions without a name are.
    pub fn unnamed_functions(&self) -> impl Iterator<Item = &Location> {
        self.functions.iter().filter_map(|function| function.location.as_deref())
    }

    pub fn name_functions(&mut self, names: &BTreeMap<Location, Arc<str>>) {
        for function in &mut self.functions {
            if let Some(name) = function.location.as_deref().and_then(|it| names.get(it)) {
                *function = Function { name: name.clone(), location: None };
            }
        }
    }

    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + size_of_val(&self.workloads[..])
            + size_of_val(&self.delays_ns[..])
            + size_of_val(&self.samples[..])
            + self.functions.iter().map(Function::bytes).sum::<usize>()
            + self.stacks.iter().map(|stack| 32 + size_of_val(&**stack)).sum::<usize>()
    }

    /// Shares each account's delay among its stacks. The entries add up to the delay.
    pub fn entries(&self) -> Vec<Entry<'_>> {
        let (mut entries, mut rest) = (Vec::new(), &self.samples[..]);
        for (number, &(account, delay_ns)) in (0..).zip(&self.delays_ns) {
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|&(of, ..)| of == number));
            let mut all = Samples::default();
            own.iter().for_each(|&(.., samples)| all += samples);
            let (account, sampled_ns) = (self.named(account), sampled_part(delay_ns, all));
            let mut unsampled =
                Entry { account, stack: Vec::new(), locations: Vec::new(), delay_ns, samples: 0 };
            let (mut weight_ns, mut shared_ns) = (0, 0);
            for &(_, stack, samples) in own {
                weight_ns = samples.weight_ns.saturating_add(weight_ns);
                let so_far = u128::from(sampled_ns) * u128::from(weight_ns);
                let so_far = (so_far / u128::from(all.weight_ns.max(1))) as u64;
                let delay_ns = so_far - std::mem::replace(&mut shared_ns, so_far);
                let stack =
                    self.stacks[stack as usize].iter().map(|&it| &self.functions[it as usize]);
                let (stack, locations): (Vec<_>, _) =
                    stack.map(|it| (&*it.name, it.location.as_deref())).unzip();
                if !stack.is_empty() {
                    unsampled.delay_ns -= delay_ns;
                    entries.push(Entry {
                        account,
                        stack,
                        locations,
                        delay_ns,
                        samples: samples.count,
                    });
                }
            }
            if unsampled.delay_ns > 0 {
                entries.push(unsampled);
            }
        }
        entries
    }

    pub(crate) fn named(&self, account: Account<u32>) -> Account<&Workload> {
        account.map(|number| &self.workloads[number as usize])
    }
}

/// The part of a delay that its samples can speak for. That is all of it, unless they are fewer than
/// chance allows, as when a CPU was not being sampled.
fn sampled_part(delay_ns: u64, samples: Samples) -> u64 {
    const STANDARD_DEVIATIONS: f64 = 4.0;
    let chance = 1.0 + STANDARD_DEVIATIONS / (samples.count.max(1) as f64).sqrt();
    delay_ns.min((samples.weight_ns as f64 * chance) as u64)
}
