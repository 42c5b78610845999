//! Adds delay up into a [`Profile`] of bounded size.

use std::hash::Hash;

use indexmap::{IndexMap, IndexSet};
use runlag_symbols::Function;
use rustc_hash::FxBuildHasher;

use crate::account::{Account, Blocker};
use crate::profile::{Period, Profile, Samples};
use crate::task::Workload;

/// Stands for the callers of a rare stack, of which only the innermost function is kept.
pub const CALLERS_NOT_KEPT: &str = "[callers not kept]";

/// How much detail a profile keeps. Time is never dropped: the smallest parts lose their detail.
#[derive(Clone, Copy, Debug)]
pub struct Detail {
    pub accounts: usize,
    /// Pairs of an account and a stack.
    pub stacks: usize,
}

#[derive(Default)]
pub struct ProfileBuilder {
    pub period: Period,
    workloads: IndexSet<Workload, FxBuildHasher>,
    delays_ns: IndexMap<Account<u32>, u64, FxBuildHasher>,
    functions: IndexSet<Function, FxBuildHasher>,
    stacks: IndexSet<Box<[u32]>, FxBuildHasher>,
    samples: IndexMap<(u32, u32), Samples, FxBuildHasher>,
}

fn number_of<T: Clone + Eq + Hash>(set: &mut IndexSet<T, FxBuildHasher>, item: &T) -> u32 {
    set.get_index_of(item).unwrap_or_else(|| set.insert_full(item.clone()).0) as u32
}

impl ProfileBuilder {
    pub fn workload(&mut self, workload: &Workload) -> u32 {
        number_of(&mut self.workloads, workload)
    }

    /// `functions` are innermost first.
    pub fn stack<'a>(&mut self, functions: impl IntoIterator<Item = &'a Function>) -> u32 {
        let numbers = functions.into_iter().map(|name| number_of(&mut self.functions, name));
        self.stacks.insert_full(numbers.collect()).0 as u32
    }

    /// Returns the account's number.
    pub fn add_delay(&mut self, account: Account<u32>, delay_ns: u64) -> u32 {
        let entry = self.delays_ns.entry(account);
        let number = entry.index() as u32;
        let total = entry.or_default();
        *total = total.saturating_add(delay_ns);
        number
    }

    pub fn add_samples(&mut self, account: u32, stack: u32, samples: Samples) {
        *self.samples.entry((account, stack)).or_default() += samples;
    }

    pub fn merge(&mut self, profile: &Profile) {
        self.merge_with(profile, |account, _| Some(account), |_| StackDetail::Whole);
    }

    /// Adds the accounts that are wanted. `classify` is asked once about each workload, and `is_wanted`
    /// gets its answers.
    pub fn merge_if<J: Copy>(
        &mut self,
        profile: &Profile,
        classify: impl FnMut(&Workload) -> J,
        is_wanted: impl Fn(Account<J>) -> bool,
    ) {
        let answers = Vec::from_iter(profile.workloads.iter().map(classify));
        let keep = |account: Account<u32>, _| {
            is_wanted(account.map(|number| answers[number as usize])).then_some(account)
        };
        self.merge_with(profile, keep, |_| StackDetail::Whole);
    }

    /// Cuts the detail down if it has grown far past `detail`, which bounds the memory of many merges.
    pub fn bound(&mut self, detail: Detail) {
        // However far it is cut down, each account keeps one entry for the count of its samples.
        let stacks = self.samples.len().saturating_sub(self.delays_ns.len());
        if self.delays_ns.len() > 4 * detail.accounts || stacks > 4 * detail.stacks {
            let twice = Detail { accounts: 2 * detail.accounts, stacks: 2 * detail.stacks };
            let profile = self.build(twice);
            *self = Self::default();
            self.merge(&profile);
        }
    }

    pub fn build(&self, detail: Detail) -> Profile {
        let mut profile = self.build_whole();
        // Each step leaves fewer kinds of account, and the last only a few for each cgroup.
        for step in [Folding::Blocker, Folding::VictimComm] {
            if profile.delays_ns.len() > detail.accounts {
                profile = fold_accounts(profile, detail.accounts, step);
            }
        }
        for lesser in [StackDetail::Innermost, StackDetail::None] {
            if profile.samples.len() > detail.stacks {
                let kept =
                    if lesser == StackDetail::None { detail.stacks } else { detail.stacks / 2 };
                let weights = profile.samples.iter().map(|(.., samples)| samples.weight_ns);
                let is_kept = largest(weights, kept);
                let mut builder = Self::default();
                let detail =
                    |index: usize| if is_kept[index] { StackDetail::Whole } else { lesser };
                builder.merge_with(&profile, |account, _| Some(account), detail);
                profile = builder.build_whole();
            }
        }
        profile
    }

    fn build_whole(&self) -> Profile {
        let mut samples = Vec::from_iter(
            self.samples.iter().map(|(&(account, stack), &it)| (account, stack, it)),
        );
        samples.sort_unstable_by_key(|&(account, stack, _)| (account, stack));
        Profile {
            period: self.period,
            workloads: self.workloads.iter().cloned().collect(),
            delays_ns: self.delays_ns.iter().map(|(&account, &time)| (account, time)).collect(),
            functions: self.functions.iter().cloned().collect(),
            stacks: self.stacks.iter().cloned().collect(),
            samples,
        }
    }

    /// `refile` takes each account and its place, and `detail` the place of each entry of samples.
    fn merge_with(
        &mut self,
        profile: &Profile,
        mut refile: impl FnMut(Account<u32>, usize) -> Option<Account<u32>>,
        detail: impl Fn(usize) -> StackDetail,
    ) {
        self.period = self.period.join(profile.period);
        let mut workloads = vec![None; profile.workloads.len()];
        let mut accounts = Vec::with_capacity(profile.delays_ns.len());
        for (index, &(account, delay_ns)) in profile.delays_ns.iter().enumerate() {
            let account = refile(account, index).map(|account| {
                account.map(|old| {
                    let old = old as usize;
                    *workloads[old].get_or_insert_with(|| self.workload(&profile.workloads[old]))
                })
            });
            accounts.push(account.map(|it| (self.add_delay(it, delay_ns), it.blocker)));
        }
        let (mut functions, mut numbers) = (vec![None; profile.functions.len()], Vec::new());
        for (index, &(account, stack, samples)) in profile.samples.iter().enumerate() {
            let Some((account, Blocker::Workload(_))) = accounts[account as usize] else {
                continue;
            };
            let (whole, detail) = (&profile.stacks[stack as usize], detail(index));
            let depth = match detail {
                StackDetail::Whole => whole.len(),
                StackDetail::Innermost => whole.len().min(1),
                StackDetail::None => 0,
            };
            numbers.clear();
            numbers.extend(whole[..depth].iter().map(|&old| {
                let name = &profile.functions[old as usize];
                *functions[old as usize].get_or_insert_with(|| number_of(&mut self.functions, name))
            }));
            if detail == StackDetail::Innermost && whole.len() > 1 {
                numbers.push(number_of(&mut self.functions, &CALLERS_NOT_KEPT.into()));
            }
            let known = self.stacks.get_index_of(&numbers[..]);
            let stack = known.unwrap_or_else(|| self.stacks.insert_full(numbers[..].into()).0);
            self.add_samples(account, stack as u32, samples);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum StackDetail {
    Whole,
    Innermost,
    None,
}

#[derive(Clone, Copy, PartialEq)]
enum Folding {
    Blocker,
    VictimComm,
}

/// Keeps the largest half of `limit` as they are, and files the rest with less detail.
fn fold_accounts(mut profile: Profile, limit: usize, folding: Folding) -> Profile {
    let is_kept = largest(profile.delays_ns.iter().map(|&(_, delay_ns)| delay_ns), limit / 2);
    let count = profile.workloads.len() as u32;
    let nameless = Vec::from_iter(profile.workloads.iter().map(Workload::without_comm));
    profile.workloads.extend(nameless);
    let refile = |mut account: Account<u32>, index: usize| {
        if !is_kept[index] {
            if let Blocker::Workload(_) = account.blocker {
                account.blocker = Blocker::Minor;
            }
            if folding == Folding::VictimComm {
                account.victim += count;
            }
        }
        Some(account)
    };
    let mut builder = ProfileBuilder::default();
    builder.merge_with(&profile, refile, |_| StackDetail::Whole);
    builder.build_whole()
}

/// Marks the `count` largest.
fn largest(sizes: impl Iterator<Item = u64>, count: usize) -> Vec<bool> {
    let mut ranked = Vec::from_iter(sizes.map(std::cmp::Reverse).zip(0..));
    let mut marks = vec![false; ranked.len()];
    if count < ranked.len() {
        ranked.select_nth_unstable(count);
    }
    for &(_, index) in ranked.iter().take(count) {
        marks[index] = true;
    }
    marks
}
