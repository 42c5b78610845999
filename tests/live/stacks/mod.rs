//! Blockers' stacks are whole and true, and their bytes stay in the agent.

mod native;
mod reference;
mod secrets;
mod short_lived;

use anyhow::{Context, Result};
use runlag_symbols::CALLERS_UNKNOWN;
use runlag_testkit::agent::Agent;

use crate::scene::stdout;

/// A blocker's stacks, outermost function first, each with its microseconds of delay.
#[derive(Debug)]
struct Stacks(Vec<(Vec<String>, f64)>);

impl Stacks {
    /// Of the tasks in the cgroup `victims`, as far as samples were taken.
    fn read(agent: &Agent, victims: &str, is_blocker: impl Fn(&str) -> bool) -> Result<Self> {
        let mut stacks = Vec::new();
        for line in stdout(agent.command("blame").args(["--folded", "--cgroup", victims]))?.lines()
        {
            let (frames, delay) = line.rsplit_once(' ').context("no delay")?;
            if let [_cause, _cgroup, comm, frames @ ..] = &Vec::from_iter(frames.split(';'))[..]
                && is_blocker(comm)
                && !frames.is_empty()
            {
                stacks.push((frames.iter().map(|&frame| frame.into()).collect(), delay.parse()?));
            }
        }
        Ok(Self(stacks))
    }

    fn share(&self, is_counted: impl Fn(&[String]) -> bool) -> f64 {
        let counted = self.0.iter().filter(|(frames, _)| is_counted(frames));
        counted.map(|it| it.1).sum::<f64>() / self.0.iter().map(|it| it.1).sum::<f64>()
    }

    fn only(mut self, is_kept: impl Fn(&[String]) -> bool) -> Self {
        self.0.retain(|(frames, _)| is_kept(frames));
        self
    }
}

fn is_whole(frames: &[String]) -> bool {
    frames[0] != CALLERS_UNKNOWN
}

fn has(frames: &[String], name: &str) -> bool {
    frames.iter().any(|frame| frame.ends_with(name))
}

/// Whether these functions call each other, with no other between them.
fn has_calls(frames: &[String], names: &[&str]) -> bool {
    frames
        .windows(names.len())
        .any(|calls| calls.iter().zip(names).all(|(it, name)| it.ends_with(name)))
}
