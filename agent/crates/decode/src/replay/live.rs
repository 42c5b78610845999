//! What a replay needs to go on for as long as a host runs.

use super::{Context, Replay, Sink, WindowFilter};
use crate::Sideband;

impl Replay<'_> {
    /// Lets go of the sideband, so that it can grow. [`Self::attach`] gives it back.
    pub fn detach(self) -> Replay<'static> {
        self.attach(Sideband::empty())
    }

    pub fn attach(self, sideband: &Sideband) -> Replay<'_> {
        let Self { window, streams, stacks, stack_numbers, totals, profile, sideband: _ } = self;
        Replay { window, streams, stacks, stack_numbers, totals, profile, sideband }
    }

    /// Ends the open calls of threads that have exited, as partial ones, and drops their stacks.
    pub fn retire(&mut self, has_exited: impl Fn(u32) -> bool, sink: &mut impl Sink) {
        let mut numbers = Vec::with_capacity(self.stacks.len());
        let mut kept = 0;
        self.stacks.retain_mut(|(stack, seen)| {
            let is_kept = !seen.thread.is_some_and(|thread| has_exited(thread.tid));
            if is_kept {
                numbers.push(Some(kept));
                kept += 1;
            } else {
                numbers.push(None);
                let (context, profile) =
                    (&Context { time: stack.now(), ..*seen }, &mut self.profile);
                let is_open = self.window.contains(&context.time);
                stack.abandon(&mut WindowFilter { sink, profile, context, is_open });
            }

            is_kept
        });
        self.stack_numbers.retain(|_, number| {
            let Some(new) = numbers[*number] else { return false };
            *number = new;
            true
        });
        self.streams
            .iter_mut()
            .for_each(|stream| stream.stack = stream.stack.and_then(|it| numbers[it]));
    }
}
