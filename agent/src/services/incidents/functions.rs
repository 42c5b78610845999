//! What each blocker was running, from hardware trace or the stack sampler.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use runlag_capture::{Capture, StackSample};
use runlag_incident::{Blocker, FunctionSource, Incident, Stack};

use super::processes::{Processes, RawStack, labels};
use super::programs::ProgramKey;
use crate::services::tracer::Snapshot;

/// A delay shorter than the sampler's period may hold no sample, yet its blocker has been busy.
const NEARBY_NS: u64 = 250_000_000;
const PROFILED_BLOCKERS: usize = 4;
const MAX_FUNCTIONS: usize = 8;
const MAX_STACKS: usize = 3;

/// False, and nothing is added, if the trace shows nothing of the main blocker.
pub fn add_from_trace(incident: &mut Incident, trace: &Snapshot) -> bool {
    let of = |tid| trace.functions.iter().filter(move |time| time.tid == tid);
    if incident.blockers.first().is_none_or(|main| of(main.task.tid).next().is_none()) {
        return false;
    }
    for blocker in &mut incident.blockers {
        let times = of(blocker.task.tid).map(|time| (vec![time.function.clone()], time.own_ns));
        set_profile(blocker, times);
    }
    incident.functions_from = Some(FunctionSource::HardwareTrace);
    true
}

pub fn add_from_samples(incident: &mut Incident, capture: &Capture, processes: &mut Processes) {
    let migrations = incident.delay().into_iter().flat_map(|delay| &delay.migrations);
    let cpus: Vec<_> = migrations.map(|moved| moved.from_cpu).chain([incident.cpu]).collect();
    add_from_samples_on(&cpus, incident, capture, processes);
}

pub fn add_from_samples_on(
    cpus: &[u32],
    incident: &mut Incident,
    capture: &Capture,
    processes: &mut Processes,
) {
    let during = incident.time_ns - incident.duration_ns..=incident.time_ns;
    let around = during.start().saturating_sub(NEARBY_NS)..=during.end() + NEARBY_NS;
    let cpus = BTreeSet::from_iter(cpus);
    let samples: Vec<_> =
        cpus.into_iter().flat_map(|&cpu| capture.stack_samples(cpu, around.clone())).collect();

    for blocker in incident.blockers.iter_mut().take(PROFILED_BLOCKERS) {
        let own: Vec<_> = samples.iter().filter(|sample| sample.tid == blocker.task.tid).collect();
        let is_main = blocker.run_ns * 2 >= incident.duration_ns;
        let Some((chosen, source)) = choose(own, &during, is_main) else { continue };
        let pid = chosen[0].pid;
        if let Some(local_pid) = capture.local_id(pid) {
            processes.programs.read(pid, local_pid);
        }
        let stacks = chosen.iter().map(|sample| RawStack {
            program: Some(ProgramKey { pid: sample.pid, id: sample.program }),
            time: sample.time,
            kernel: &sample.kernel,
            user: &sample.user,
        });
        let stacks = processes.symbolize(&stacks.collect::<Vec<_>>());
        set_profile(blocker, stacks.iter().map(|frames| (labels(frames), 1)));
        if !blocker.functions.is_empty() {
            incident.functions_from.get_or_insert(source);
        }
    }
}

/// Those of a blocker's samples that stand for what it ran `during` a delay. Never none.
fn choose<'a>(
    mut samples: Vec<&'a StackSample>,
    during: &RangeInclusive<u64>,
    is_main: bool,
) -> Option<(Vec<&'a StackSample>, FunctionSource)> {
    if samples.iter().any(|sample| during.contains(&sample.time)) {
        samples.retain(|sample| during.contains(&sample.time));
        return Some((samples, FunctionSource::StackSamples));
    }
    // A blocker that ran for a moment would get the profile of other work, and so would one that has
    // called exec nearby.
    let program = samples.first()?.program;
    let is_steady = is_main && samples.iter().all(|sample| sample.program == program);
    is_steady.then_some((samples, FunctionSource::NearbyStackSamples))
}

/// Takes stacks, innermost frame first, each with a weight.
pub fn set_profile(blocker: &mut Blocker, stacks: impl IntoIterator<Item = (Vec<String>, u64)>) {
    let mut weights = BTreeMap::<_, u64>::new();
    for (frames, weight) in stacks {
        *weights.entry(frames).or_default() += weight;
    }
    let total: u64 = weights.values().sum();
    let mut stacks: Vec<_> = weights.into_iter().filter(|(frames, _)| !frames.is_empty()).collect();
    stacks.sort_by_key(|&(_, weight)| std::cmp::Reverse(weight));

    // By the time in a function itself, then by the time below it, then innermost first.
    let mut ranks = BTreeMap::<&str, (u64, u64, std::cmp::Reverse<usize>)>::new();
    for (frames, weight) in &stacks {
        for (depth, name) in frames.iter().enumerate() {
            let rank = ranks.entry(name).or_insert((0, 0, std::cmp::Reverse(depth)));
            if depth == 0 {
                rank.0 += weight;
            } else {
                rank.1 += weight;
            }
        }
    }
    let mut ranked: Vec<_> = ranks.into_iter().collect();
    ranked.sort_by_key(|&(_, rank)| std::cmp::Reverse(rank));
    blocker.functions = ranked.iter().take(MAX_FUNCTIONS).map(|&(name, _)| name.into()).collect();
    let top = stacks.into_iter().take(MAX_STACKS);
    blocker.stacks =
        top.map(|(frames, weight)| Stack { share: weight as f64 / total as f64, frames }).collect();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_cannot_be_named_keeps_its_share() {
        let mut blocker = Blocker::default();
        let unnamed = RawStack { program: None, time: 0, kernel: &[], user: &[0x1000] };
        let unnamed = labels(&Processes::new().symbolize(&[unnamed])[0]);
        set_profile(&mut blocker, [(unnamed, 97), (vec!["do_syscall_64".into()], 3)]);
        assert_eq!(blocker.functions, ["[unknown]", "do_syscall_64"]);
    }

    #[test]
    fn the_busiest_function_leads_and_callers_follow() {
        let stack =
            |frames: &str, weight| (frames.split_whitespace().map(String::from).collect(), weight);
        let mut blocker = Blocker::default();
        set_profile(
            &mut blocker,
            [stack("copy work main", 1), stack("hash work main", 2), stack("", 1)],
        );
        assert_eq!(blocker.functions, ["hash", "copy", "work", "main"]);
        assert_eq!(blocker.stacks[0].share, 0.5);
    }
}
