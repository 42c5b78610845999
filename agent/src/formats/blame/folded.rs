//! Stacks rooted at the cause, the blocker's cgroup and its name, for flame graphs and profiles.

use std::collections::BTreeMap;
use std::io::{self, Write};

use runlag_blame::{Blocker, Entry};

use super::{MINOR_BLOCKERS, UNKNOWN};

/// What stands above an entry's stack.
pub fn roots<'a>(entry: &Entry<'a>) -> Vec<&'a str> {
    let mut frames = vec![entry.account.cause.map_or("unknown_cause", |cause| cause.name())];
    match entry.account.blocker {
        Blocker::Nobody => {}
        Blocker::Minor => frames.push(MINOR_BLOCKERS),
        Blocker::Unknown => frames.push(UNKNOWN),
        Blocker::Workload(blocker) => {
            frames.extend(
                [&blocker.cgroup, &blocker.comm].map(|it| it.as_deref().unwrap_or(UNKNOWN)),
            );
        }
    }
    frames
}

/// Outermost first.
pub fn frames<'a>(entry: &Entry<'a>) -> Vec<&'a str> {
    let mut frames = roots(entry);
    frames.extend(entry.stack.iter().rev());
    frames
}

/// Each distinct stack and its delay, in the order of their frames.
pub fn stacks<'a>(entries: &[Entry<'a>]) -> BTreeMap<Vec<&'a str>, u64> {
    let mut stacks = BTreeMap::new();
    for entry in entries {
        *stacks.entry(frames(entry)).or_default() += entry.delay_ns;
    }
    stacks
}

/// A line for each stack, with its delay in microseconds.
pub fn write(out: &mut impl Write, entries: &[Entry]) -> io::Result<()> {
    for (frames, delay_ns) in stacks(entries) {
        let microseconds = (delay_ns + 500) / 1000;
        if microseconds > 0 {
            let frames = Vec::from_iter(frames.iter().map(|frame| frame.replace(';', r"\x3b")));
            writeln!(out, "{} {microseconds}", frames.join(";"))?;
        }
    }
    Ok(())
}
