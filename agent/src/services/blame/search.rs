//! Adds up the accounts that a question is about, from memory and from a state directory.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::mpsc::sync_channel;
use std::time::SystemTime;

use anyhow::{Result, bail};
use runlag_api::blame::{BlameAnswer, BlameQuery};
use runlag_api::query::warn_of_skipped;
use runlag_api::{Selection, Unmatched};
use runlag_blame::{Account, Detail, Profile, ProfileBuilder, Step, Workload};
use runlag_host::CgroupLevel;
use runlag_host::cgroup::without_mount;
use runlag_incident::blame_history::{self, Part};
use runlag_incident::disk::if_present;
use runlag_sched::Task;
use runlag_text::unescape;
use rustc_hash::FxHashSet;

pub use super::recent::Held;

pub const ANSWER_DETAIL: Detail = Detail { accounts: 20_000, stacks: 20_000 };
/// Cutting a sum down is slow, so while it grows it has room for every pair of a few hundred workloads.
const SUM_DETAIL: Detail = Detail { accounts: 40_000, ..ANSWER_DETAIL };

/// Nanoseconds since 1970, as profiles count time.
pub fn unix_ns(time: SystemTime) -> u64 {
    let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since_1970.as_nanos().try_into().unwrap_or(u64::MAX)
}

pub fn answer_from(query: &BlameQuery, state_dir: &Path, held: &Held) -> Result<BlameAnswer> {
    let Selection { pid, tid, cpu, min_delay, .. } = &query.selection;
    if !pid.is_empty() || !tid.is_empty() || cpu.is_some() || min_delay.is_some() {
        bail!(
            "the history knows tasks by cgroup and name, so it cannot answer --pid, --tid, --cpu or \
             --min-delay; select by --cgroup, --unit, --pod or --comm, or use -i with a recording"
        );
    }
    let mut search = Search::new(query);
    let mut warnings = Vec::new();
    if !held.is_enough {
        let span_ms = search.span_ns.start / 1_000_000..search.span_ns.end.div_ceil(1_000_000);
        let parts = blame_history::parts_in(state_dir, span_ms)?;
        let is_held = |part| held.profiles.iter().any(|minute| Part::of_minute(minute) == part);
        let wanted = Vec::from_iter(parts.iter().filter(|&&part| !is_held(part)));
        std::thread::scope(|scope| {
            // Reading a file takes about as long as adding it up.
            let (sender, files) = sync_channel(2);
            let read_all =
                move || wanted.iter().try_for_each(|part| sender.send(part.read(state_dir)).ok());
            std::thread::Builder::new()
                .name("runlag-history".into())
                .spawn_scoped(scope, read_all)?;
            for file in files {
                match if_present(file) {
                    Ok(profile) => profile.iter().for_each(|profile| search.add(profile)),
                    Err(error) => warn_of_skipped(&mut warnings, error),
                }
            }
            anyhow::Ok(())
        })?;
        // The last minute of an hour can be in memory and in that hour's file.
        let is_summed = |minute: &Profile| parts.contains(&Part::of_minute(minute).whole_hour());
        held.profiles
            .iter()
            .filter(|minute| !is_summed(minute))
            .for_each(|minute| search.add(minute));
    } else {
        held.profiles.iter().for_each(|interval| search.add(interval));
    }
    Ok(BlameAnswer { warnings, ..search.finish()? })
}

#[derive(Clone, Copy)]
struct Match {
    is_victim: bool,
    is_blocker: bool,
    is_named: bool,
}

struct Search<'a> {
    query: &'a BlameQuery,
    /// Its cgroups are those of `--blocker`.
    blockers: Selection,
    span_ns: Range<u64>,
    sum: ProfileBuilder,
    steps: Vec<Step>,
    matches: rustc_hash::FxHashMap<Workload, Match>,
}

impl<'a> Search<'a> {
    fn new(query: &'a BlameQuery) -> Self {
        let blockers = Selection { cgroup: query.blockers.clone(), ..Selection::default() };
        let (sum, steps, matches) = Default::default();
        Self {
            query,
            blockers,
            span_ns: unix_ns(query.since)..unix_ns(query.until),
            sum,
            steps,
            matches,
        }
    }

    fn add(&mut self, profile: &Profile) {
        if profile.period.end_ns <= self.span_ns.start
            || self.span_ns.end <= profile.period.start_ns
        {
            return;
        }
        let (selection, has_blockers) = (&self.query.selection, !self.query.blockers.is_empty());
        let mut classify = |workload: &Workload| {
            if let Some(&known) = self.matches.get(workload) {
                return known;
            }
            let found = Match {
                is_victim: picks(selection, workload),
                is_blocker: has_blockers && picks(&self.blockers, workload),
                is_named: workload.comm.is_some(),
            };
            self.matches.insert(workload.clone(), found);
            found
        };
        let is_wanted = |Account { victim, blocker, .. }: Account<Match>| {
            let is_theirs =
                blocker.workload().is_some_and(|it| it.is_blocker) && !victim.is_blocker;
            victim.is_victim && (is_theirs || !has_blockers)
        };
        // `finish` leaves out what is not known by name, if names were asked for.
        let is_shown = |account: Account<Match>| {
            is_wanted(account) && (account.victim.is_named || selection.comm.is_empty())
        };
        self.steps.push(Step::of(profile, &mut classify, is_shown));
        self.sum.merge_if(profile, classify, is_wanted);
        self.sum.bound(SUM_DETAIL);
    }

    fn finish(self) -> Result<BlameAnswer> {
        let mut selection = self.query.selection.clone();
        selection.cgroup.extend(self.blockers.cgroup);
        let (mut unmatched, mut cgroups) = (Unmatched::new(&selection), FxHashSet::default());
        for workload in self.matches.keys() {
            workload.comm.iter().for_each(|comm| unmatched.see_task(&task_named(comm)));
            workload.pod.iter().for_each(|pod| unmatched.see_pod(pod));
            cgroups.extend(workload.cgroup.as_deref());
        }
        cgroups.iter().for_each(|cgroup| unmatched.see_cgroup(&unescape(cgroup)));
        for typed in &selection.cgroup {
            refuse_part_of_a_group(without_mount(typed.as_bytes()), &cgroups)?;
        }

        let mut answer = BlameAnswer {
            profile: self.sum.build(ANSWER_DETAIL),
            unmatched,
            steps: self.steps,
            ..Default::default()
        };
        if !selection.comm.is_empty() {
            let victims =
                || answer.profile.delays().map(|(account, delay_ns)| (account.victim, delay_ns));
            let named = victims().filter(|(victim, _)| victim.comm.is_some());
            let homes = FxHashSet::from_iter(named.map(|(victim, _)| &victim.cgroup));
            let unnamed = victims()
                .filter(|(victim, _)| victim.comm.is_none() && homes.contains(&victim.cgroup));
            answer.unnamed_ns = unnamed.map(|(_, delay_ns)| delay_ns).sum();
            let mut named = ProfileBuilder::default();
            named.merge_if(&answer.profile, |it| it.comm.is_some(), |account| account.victim);
            answer.profile = named.build(ANSWER_DETAIL);
        }
        Ok(answer)
    }
}

fn task_named(comm: &str) -> Task {
    Task::new(0, None, &unescape(comm))
}

/// Tasks without a name may be the selected ones.
fn picks(selection: &Selection, workload: &Workload) -> bool {
    let cgroup = || workload.cgroup.as_deref().map(unescape);
    workload.comm.as_deref().is_none_or(|comm| selection.picks_comm(&unescape(comm)))
        && (!selection.needs_cgroups()
            || selection.picks_cgroup_or_pod(cgroup().as_deref(), workload.pod.as_deref()))
}

/// A cgroup inside a pod or unit would otherwise seem to have had no delay.
fn refuse_part_of_a_group(typed: &[u8], known: &FxHashSet<&str>) -> Result<()> {
    let path = [b"/", typed.strip_prefix(b"/").unwrap_or(typed)].concat();
    let path = path.strip_suffix(b"/").unwrap_or(&path);
    let whole = CgroupLevel::Leaf.group(path);
    if known.contains(&*whole) {
        return Ok(());
    }
    for level in [CgroupLevel::Container, CgroupLevel::Workload] {
        let group = level.group(path);
        if known.contains(&*group) {
            bail!(
                "the history counts {whole} with the rest of {group}; select that, with --comm if \
                 need be, or change the agent's --cgroup-level"
            );
        }
    }
    Ok(())
}
