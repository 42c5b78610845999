//! What each blocker was running, from hardware trace or the stack sampler.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use runlag_blame::common_function;
use runlag_capture::{Capture, NEARBY_NS, StackSample};
use runlag_incident::{Blocker, CommonFunction, FunctionSource, Incident, Stack};
use runlag_symbols::{CALLERS_UNKNOWN, Frame, UNKNOWN};

use super::processes::{NamedStack, Processes, labels};
use crate::services::tracer::Snapshot;

const PROFILED_BLOCKERS: usize = 4;
const MAX_FUNCTIONS: usize = 8;
const MAX_STACKS: usize = 3;

/// False, and nothing is added, if the trace shows nothing of the main blocker.
pub fn add_from_trace(incident: &mut Incident, trace: &Snapshot) -> bool {
    let of = |tid| trace.functions.iter().filter(move |time| time.tid == tid);
    if incident.blockers.first().is_none_or(|main| of(main.task.tid).next().is_none()) {
        return false;
    }
    for blocker in incident.blockers.iter_mut().chain(&mut incident.blocker_groups) {
        let own = trace.functions.iter().filter(|time| blocker.includes(time.tid));
        let times =
            Vec::from_iter(own.map(|time| ((vec![time.function.clone()], None), time.own_ns)));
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
    // A delay shorter than the sampler's period may hold no sample, yet its blocker has been busy.
    let around = during.start().saturating_sub(NEARBY_NS)..=during.end() + NEARBY_NS;
    let cpus = BTreeSet::from_iter(cpus);
    let samples: Vec<_> =
        cpus.into_iter().flat_map(|&cpu| capture.stack_samples(cpu, around.clone())).collect();

    let lists = [&mut incident.blocker_groups, &mut incident.blockers];
    let mut profiled = Vec::new();
    for blocker in lists.into_iter().flat_map(|list| list.iter_mut().take(PROFILED_BLOCKERS)) {
        let own = samples.iter().filter(|sample| blocker.includes(sample.tid)).collect();
        let is_main = blocker.run_ns * 2 >= incident.duration_ns;
        if let Some((chosen, source)) = choose(own, &during, is_main) {
            profiled.push((blocker, chosen, source));
        }
    }
    // Single tasks come first, so that a large group does not use up their reads.
    let wanted = profiled.iter().rev().flat_map(|(_, chosen, _)| chosen.iter().copied());
    let frames = symbolize(wanted, capture, processes);
    for (blocker, chosen, source) in profiled {
        let stacks = chosen.iter().map(|it| &frames[&(it.tid, it.time)]);
        let stacks = stacks.map(|it| (&it.frames[..], it.kernel_frames));
        set_samples(blocker, &Vec::from_iter(stacks));
        if !blocker.functions.is_empty() {
            incident.functions_from.get_or_insert(source);
        }
    }
}

/// Each sample's frames, by its tid and time. One that is given twice is named once.
fn symbolize<'a>(
    samples: impl Iterator<Item = &'a StackSample>,
    capture: &Capture,
    processes: &mut Processes,
) -> BTreeMap<(u32, u64), NamedStack> {
    let mut seen = BTreeSet::new();
    let samples = Vec::from_iter(samples.filter(|sample| seen.insert((sample.tid, sample.time))));
    let frames = processes.name_samples(capture, samples.iter().copied());
    samples.iter().map(|sample| (sample.tid, sample.time)).zip(frames).collect()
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

/// Each sample is its frames, innermost first, and how many of them are the kernel's.
fn set_samples(blocker: &mut Blocker, samples: &[(&[Frame], usize)]) {
    let stacks =
        Vec::from_iter(samples.iter().map(|&(frames, in_kernel)| {
            (labels(frames), Some(labels(&frames[..in_kernel]).len()))
        }));
    let files = || {
        Vec::from_iter(
            samples.iter().map(|(frames, _)| Vec::from_iter(frames.iter().map(Frame::file_label))),
        )
    };
    // Samples whose stacks are cut may share no function, only its file.
    blocker.common_function = most_shared(stacks.iter().map(|(labels, _)| labels))
        .or_else(|| most_shared(files().iter()));
    blocker.samples = Some(samples.len() as u64);
    set_profile(blocker, stacks.into_iter().map(|stack| (stack, 1)));
    blocker.locate_unnamed(samples.iter().flat_map(|(frames, _)| *frames));
}

fn most_shared<'a>(
    stacks: impl ExactSizeIterator<Item = &'a Vec<String>>,
) -> Option<CommonFunction> {
    let count = stacks.len() as f64;
    let known =
        |stack: &'a Vec<String>| stack.iter().map(String::as_str).filter(|&it| it != UNKNOWN);
    let (name, share) = common_function(stacks.map(|stack| (known(stack), 1.0)))?;
    Some(CommonFunction { name: name.into(), samples: (share * count).round() as u64 })
}

/// The frames, innermost first, and how many of them are the kernel's, if that is known.
type Labels = (Vec<String>, Option<usize>);

/// Each stack comes with a weight.
fn set_profile(blocker: &mut Blocker, stacks: impl IntoIterator<Item = (Labels, u64)>) {
    let mut weights = BTreeMap::<_, u64>::new();
    for (frames, weight) in stacks {
        *weights.entry(frames).or_default() += weight;
    }
    let total: u64 = weights.values().sum();
    let mut stacks: Vec<_> =
        weights.into_iter().filter(|((frames, _), _)| !frames.is_empty()).collect();
    stacks.sort_by_key(|&(_, weight)| std::cmp::Reverse(weight));

    // By the time in a function itself, then by the time below it, then innermost first.
    let mut ranks = BTreeMap::<&str, (u64, u64, std::cmp::Reverse<usize>)>::new();
    for ((frames, _), weight) in &stacks {
        for (depth, name) in frames.iter().enumerate().filter(|(_, it)| *it != CALLERS_UNKNOWN) {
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
    blocker.stacks = top
        .map(|((frames, kernel_frames), weight)| Stack {
            share: weight as f64 / total as f64,
            frames,
            kernel_frames,
        })
        .collect();
}

#[cfg(test)]
mod tests {
    use runlag_symbols::UserStack;

    use super::super::UnwoundStack;
    use super::*;

    #[test]
    fn code_that_cannot_be_named_keeps_its_share() {
        let mut blocker = Blocker::default();
        let unnamed = UnwoundStack {
            program: None,
            kernel: Vec::new(),
            user: UserStack { addresses: vec![0x1000], is_cut: true },
            python: None,
        };
        let unnamed =
            labels(&Processes::new(Default::default()).symbolize(&[(&unnamed, 0)])[0].frames);
        set_profile(
            &mut blocker,
            [((unnamed, None), 97), ((vec!["do_syscall_64".into()], None), 3)],
        );
        assert_eq!(blocker.functions, ["[unknown]", "do_syscall_64"]);
    }

    #[test]
    fn what_most_samples_share_is_named_and_failing_that_their_file() {
        let common = |stacks: &[&str]| {
            let frame = |name: &str| match name {
                "?" => Frame::default(),
                _ => Frame {
                    name: Some(name.into()),
                    file: Some("/bin/xz".into()),
                    ..Frame::default()
                },
            };
            let stacks =
                Vec::from_iter(stacks.iter().map(|it| Vec::from_iter(it.split(' ').map(frame))));
            let mut blocker = Blocker::default();
            set_samples(&mut blocker, &Vec::from_iter(stacks.iter().map(|it| (&it[..], 0))));
            assert_eq!(blocker.samples, Some(stacks.len() as u64));
            blocker.common_function.map(|it| format!("{} {}", it.name, it.samples))
        };
        assert_eq!(
            common(&["a code main", "b code main", "c code main", "d main"]).unwrap(),
            "code 3"
        );
        assert_eq!(common(&["a", "b", "c", "d", "?"]).unwrap(), "[xz] 4");
        assert_eq!(common(&["a", "?", "?"]), None);
    }

    #[test]
    fn the_busiest_function_leads_and_callers_follow() {
        let stack = |frames: &str, weight| {
            ((frames.split_whitespace().map(String::from).collect(), None), weight)
        };
        let mut blocker = Blocker::default();
        set_profile(
            &mut blocker,
            [stack("copy work main", 1), stack("hash work main", 2), stack("", 1)],
        );
        assert_eq!(blocker.functions, ["hash", "copy", "work", "main"]);
        assert_eq!(blocker.stacks[0].share, 0.5);
    }
}
