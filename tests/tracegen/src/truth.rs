//! The ground truth, and how a decoder's output is compared with it.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Context, Result, ensure};

use crate::recording::{Recording, Seen, Source};
use crate::run::Exit;
use crate::timeline::{self, Task};

/// An executed instruction that the trace shows.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub address: u64,
    pub len: u8,
    pub task: Task,
    /// When its block ended.
    pub time_ns: u64,
    /// How it branches, if it ends a block.
    pub exit: Exit,
    /// Where it led, if it is a taken branch that stays at its privilege level.
    pub taken_to: Option<u64>,
    /// A decoder may stop before it; see [`Seen::Maybe`].
    pub is_optional: bool,
}

pub struct Truth(pub BTreeMap<Source, Vec<Instruction>>);

/// Instructions that a decoder reports as following each other in memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Decoded {
    pub start: u64,
    pub count: usize,
    pub end: Option<u64>,
    pub tid: Option<u32>,
}

pub type Output = BTreeMap<Source, Vec<Decoded>>;

impl Recording<'_> {
    pub fn truth(&self) -> Truth {
        let (timeline, mut sources) = (self.timeline, BTreeMap::<_, Vec<_>>::new());
        for stretch in &timeline.stretches {
            let stay = &timeline.stays[stretch.stay];
            for index in stretch.pieces.clone().filter(|&index| self.seen[index] != Seen::No) {
                let piece = &timeline.pieces[index];
                let block = timeline.block(piece);
                let (exit, next) = (timeline.exit(piece), timeline.after(stretch, index));
                let is_branch =
                    !matches!(exit, Exit::Plain | Exit::Repeat | Exit::Barrier | Exit::Far);
                let taken_to = (is_branch && block.is_taken(next)).then_some(next);
                let instructions = (piece.first..piece.end).map(|at| Instruction {
                    address: block.address(at),
                    len: (block.address(at + 1) - block.address(at)) as u8,
                    task: stay.task,
                    time_ns: timeline::nanoseconds(piece.time),
                    exit: if at + 1 == piece.end { exit } else { Exit::Plain },
                    taken_to: taken_to.filter(|_| at + 1 == piece.end),
                    is_optional: self.seen[index] == Seen::Maybe,
                });
                sources.entry(self.event.scope.source(stay)).or_default().extend(instructions);
            }
        }
        Truth(sources)
    }

    /// How many instructions every decoder finds.
    pub fn instruction_count(&self) -> u64 {
        let pieces = self.timeline.pieces.iter().zip(&self.seen);
        let certain = pieces.filter(|(_, seen)| **seen == Seen::Yes);
        certain.map(|(piece, _)| u64::from(piece.end - piece.first)).sum()
    }
}

impl Truth {
    /// Fails at the first instruction at which the output departs from the truth.
    pub fn check(&self, output: &Output) -> Result<()> {
        ensure!(!self.0.is_empty(), "nothing was traced");
        let (expected, found) = (Vec::from_iter(self.0.keys()), Vec::from_iter(output.keys()));
        ensure!(expected == found, "expected trace of {expected:?}, found {found:?}");
        for (source, truth) in &self.0 {
            check_source(truth, &output[source]).with_context(|| format!("in {source}"))?;
        }
        Ok(())
    }

    /// `SOURCE START END INSTRUCTIONS` for each run of adjacent instructions, with `?` after those
    /// that are optional.
    pub fn ranges(&self) -> String {
        let mut text = String::new();
        let end = |last: &Instruction| last.address + u64::from(last.len);
        for (source, truth) in &self.0 {
            for run in truth.chunk_by(|a, b| end(a) == b.address && a.is_optional == b.is_optional)
            {
                let (start, end) = (run[0].address, end(&run[run.len() - 1]));
                let mark = if run[0].is_optional { " ?" } else { "" };
                writeln!(text, "{source} {start:x} {end:x} {}{mark}", run.len())
                    .expect("strings grow");
            }
        }
        text
    }
}

fn check_source(truth: &[Instruction], output: &[Decoded]) -> Result<()> {
    // Optional instructions leave several places at which the output may be.
    let ways_on = |place: usize| {
        let skipped = truth[place..].iter().take_while(|next| next.is_optional).count();
        [place, place + skipped]
    };
    let mut places = vec![0];
    for (number, decoded) in output.iter().enumerate() {
        let before = places[0];
        for step in 0..decoded.count {
            let fits = |from: usize, place: usize| {
                let Some(next) = truth.get(place) else { return false };
                let start = match step {
                    0 => decoded.start,
                    _ => truth[from - 1].address + u64::from(truth[from - 1].len),
                };
                let end = decoded.end.filter(|_| step + 1 == decoded.count);
                next.address == start
                    && end.is_none_or(|end| end == start + u64::from(next.len))
                    && decoded.tid.is_none_or(|tid| tid == next.task.tid)
            };
            let moves = places.iter().flat_map(|&from| ways_on(from).map(|place| (from, place)));
            places = moves.filter(|&(from, to)| fits(from, to)).map(|(_, to)| to + 1).collect();
            places.sort_unstable();
            places.dedup();
            ensure!(
                !places.is_empty(),
                "item {number} is {decoded:x?}, but around instruction {} the truth is{}",
                before + step,
                excerpt(truth, before + step),
            );
        }
    }
    let is_complete = places.iter().any(|&place| ways_on(place)[1] == truth.len());
    let (done, all) = (places[0], truth.len());
    ensure!(is_complete, "it ends after {done} of {all} instructions:{}", excerpt(truth, done));
    Ok(())
}

fn excerpt(truth: &[Instruction], place: usize) -> String {
    let around = truth.iter().enumerate().take(place + 3).skip(place.saturating_sub(3));
    around
        .map(|(index, Instruction { address, task, time_ns, exit, is_optional, .. })| {
            let mark = if *is_optional { " (optional)" } else { "" };
            format!("\n  {index}: {address:x} {exit:x?}, tid {} at {time_ns} ns{mark}", task.tid)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Instructions of one byte at 0, 1 and 2, of which the last is optional, and at 7.
    fn accepts(ranges: &[(u64, usize, u64)]) -> bool {
        let truth = [0, 1, 2, 7].map(|address| {
            let (task, exit, is_optional) = (Task::IDLE, Exit::Plain, address == 2);
            Instruction { address, len: 1, task, time_ns: 0, exit, taken_to: None, is_optional }
        });
        let range = |&(start, count, end)| Decoded { start, count, end: Some(end), tid: None };
        check_source(&truth, &Vec::from_iter(ranges.iter().map(range))).is_ok()
    }

    #[test]
    fn any_split_passes_with_or_without_optional_instructions() {
        assert!(accepts(&[(0, 3, 3), (7, 1, 8)]));
        assert!(accepts(&[(0, 1, 1), (1, 1, 2), (7, 1, 8)]));
    }

    #[test]
    fn a_missing_extra_or_misplaced_instruction_fails() {
        assert!(!accepts(&[(0, 1, 1), (7, 1, 8)]));
        assert!(!accepts(&[(0, 3, 3)]));
        assert!(!accepts(&[(0, 3, 3), (7, 2, 9)]));
        assert!(!accepts(&[(0, 4, 8)]));
        assert!(!accepts(&[(0, 3, 4), (7, 1, 8)]));
    }
}
