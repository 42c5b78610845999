//! What each blocker was running, from hardware trace or the stack sampler.

use std::collections::{BTreeMap, BTreeSet};

use runlag_capture::Capture;

use super::processes::Processes;
use super::story::{Blocker, FunctionSource, Stack, Story};
use crate::hwtrace::Snapshot;

/// A delay shorter than the sampler's period may hold no sample, yet its blocker has been busy.
const NEARBY_NS: u64 = 250_000_000;
const PROFILED_BLOCKERS: usize = 4;
const MAX_FUNCTIONS: usize = 8;
const MAX_STACKS: usize = 3;

/// False, and nothing is added, if the trace shows nothing of the main blocker.
pub fn add_from_trace(story: &mut Story, trace: &Snapshot) -> bool {
    let of = |tid| trace.functions.iter().filter(move |time| time.tid == tid);
    if story.blockers.first().is_none_or(|main| of(main.task.tid).next().is_none()) {
        return false;
    }
    for blocker in &mut story.blockers {
        let times = of(blocker.task.tid).map(|time| (vec![time.function.clone()], time.own_ns));
        set_profile(blocker, times);
    }
    story.functions_from = Some(FunctionSource::HardwareTrace);
    true
}

pub fn add_from_samples(story: &mut Story, capture: &Capture, processes: &mut Processes) {
    let cpus: Vec<_> =
        story.migrations.iter().map(|moved| moved.from_cpu).chain([story.cpu]).collect();
    add_from_samples_on(&cpus, story, capture, processes);
}

pub fn add_from_samples_on(
    cpus: &[u32],
    story: &mut Story,
    capture: &Capture,
    processes: &mut Processes,
) {
    let during = story.time_ns - story.delay_ns..=story.time_ns;
    let around = during.start().saturating_sub(NEARBY_NS)..=during.end() + NEARBY_NS;
    let cpus = BTreeSet::from_iter(cpus);
    let samples: Vec<_> =
        cpus.into_iter().flat_map(|&cpu| capture.stack_samples(cpu, around.clone())).collect();

    for blocker in story.blockers.iter_mut().take(PROFILED_BLOCKERS) {
        let nearby = samples.iter().filter(|sample| sample.tid == blocker.task.tid);
        let inside: Vec<_> =
            nearby.clone().filter(|sample| during.contains(&sample.time)).collect();
        let (chosen, source) = match inside.is_empty() {
            false => (inside, FunctionSource::StackSamples),
            // Only for the main blocker, or one that ran for a moment would get another's profile.
            true if blocker.run_ns * 2 >= story.delay_ns => {
                (nearby.collect(), FunctionSource::NearbyStackSamples)
            }
            true => continue,
        };
        let Some(pid) = chosen.first().map(|sample| sample.pid) else { continue };
        if let Some(local) = capture.local_id(pid) {
            processes.look_at(pid, local);
        }
        set_profile(
            blocker,
            chosen.iter().map(|sample| (processes.frames(pid, &sample.kernel, &sample.user), 1)),
        );
        story.functions_from =
            story.functions_from.or((!blocker.functions.is_empty()).then_some(source));
    }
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
            *(if depth == 0 { &mut rank.0 } else { &mut rank.1 }) += weight;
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
