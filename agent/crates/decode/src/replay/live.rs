//! What a replay needs to go on for as long as a host runs.

use super::{Context, Replay, Sink, Watcher};
use crate::Sideband;

impl Replay<'_> {
    /// Lets go of the sideband, so that it can grow. [`Self::moved`] gives it back.
    pub fn parked(self) -> Replay<'static> {
        self.moved(Sideband::empty())
    }

    pub fn moved(self, sideband: &Sideband) -> Replay<'_> {
        let Self { window, lanes, stacks, stack_numbers, totals, profile, sideband: _ } = self;
        Replay { window, lanes, stacks, stack_numbers, totals, profile, sideband }
    }

    /// Ends the open calls of threads that have exited, as partial ones, and drops their stacks.
    pub fn retire(&mut self, has_exited: impl Fn(u32) -> bool, sink: &mut impl Sink) {
        let mut numbers = Vec::with_capacity(self.stacks.len());
        let mut kept = 0;
        self.stacks.retain_mut(|(stack, seen)| {
            let stays = !seen.thread.is_some_and(|thread| has_exited(thread.tid));
            if !stays {
                let (context, profile) =
                    (&Context { time: stack.now(), ..*seen }, &mut self.profile);
                let is_open = self.window.contains(&context.time);
                stack.abandon(&mut Watcher { sink, profile, context, is_open });
            }
            numbers.push(stays.then_some(kept));
            kept += usize::from(stays);
            stays
        });
        self.stack_numbers.retain(|_, number| numbers[*number].map(|new| *number = new).is_some());
        self.lanes.iter_mut().for_each(|lane| lane.stack = lane.stack.and_then(|it| numbers[it]));
    }
}
