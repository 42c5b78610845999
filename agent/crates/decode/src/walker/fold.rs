//! Settles regular calls on the spot, so that the replay need not see them.
//!
//! Whatever else is emitted, the open calls are emitted first. The replay's stacks therefore end up as
//! if it had seen everything.

use super::blocks::NodeId;
use super::{Detail, Walker};
use crate::event::Event;
use crate::stack::{Destination, EntryKind, Frame, Frames, Jump, Link};
use crate::{Function, Role};

const MAX_OPEN_CALLS: usize = 1024;

impl Walker<'_> {
    /// Applies a branch that matters to the call stack. `next` is the address behind the branch.
    pub(super) fn cross(&mut self, role: Role, to: NodeId, next: u64) {
        let destination = self.blocks.destination(to);
        let is_settled = match role {
            Role::Return => self.fold_return(to),
            Role::Jump => self.fold_jump(destination),
            _ => false,
        };
        if !is_settled {
            self.emit(Event::Move { role, to: destination, return_to: next });
        }
    }

    /// Applies a direct jump to another function.
    pub(super) fn cross_directly(&mut self, to: NodeId) {
        let mut to = self.blocks.destination(to);
        if to.entry_kind == EntryKind::Inside {
            to.entry_kind = EntryKind::Shared;
        }
        if !self.fold_jump(to) {
            self.emit(Event::Move { role: Role::Jump, to, return_to: 0 });
        }
    }

    #[inline]
    pub(super) fn call(&mut self, to: NodeId, returns_to: NodeId) {
        let to = self.blocks.destination(to);
        if self.detail == Detail::Profile {
            self.fold_call(to.function, returns_to);
        } else {
            let return_to = self.blocks.get(returns_to).range.start;
            self.emit(Event::Move { role: Role::Call, to, return_to });
        }
    }

    #[inline(always)]
    pub(super) fn fold_call(&mut self, function: Function, returns_to: NodeId) {
        if self.frames.len() >= MAX_OPEN_CALLS {
            self.emit_open_calls();
        }
        self.frames.push(Frame::new(function, Link::Call, returns_to.into(), self.time));
    }

    #[inline(always)]
    pub(super) fn fold_return(&mut self, to: NodeId) -> bool {
        match self.frames.last() {
            _ if self.detail != Detail::Profile => return false,
            Some(top) if top.return_to == u64::from(to) => self.end_call(),
            _ => match self.frames.base() {
                Some(base) if self.frames[base].return_to == u64::from(to) => self.end_calls(base),
                _ => return false,
            },
        }
        true
    }

    fn fold_jump(&mut self, to: Destination) -> bool {
        match (self.frames.jump(to), self.frames.last_mut()) {
            _ if self.detail != Detail::Profile || to.address == 0 => return false,
            (Some(Jump::Resolve), Some(top)) => top.function = to.function,
            (Some(Jump::Unwind(kept)), _) => self.end_calls(kept),
            (Some(Jump::Tail(kept)), _) => {
                self.end_calls(kept);
                self.frames.push(Frame::new(to.function, Link::Tail, 0, self.time));
            }
            _ => return false,
        }
        true
    }

    fn end_calls(&mut self, kept: usize) {
        while self.frames.len() > kept {
            self.end_call();
        }
    }

    #[inline(always)]
    fn end_call(&mut self) {
        let Some(frame) = self.frames.pop() else { return };
        let duration = self.time - frame.start;
        *self.frames.last_mut().map_or(&mut self.folded, |caller| &mut caller.elsewhere) +=
            duration;
        self.profile.add_plain(frame.function, duration, frame.elsewhere);
        if frame.function.is_watched() && duration >= self.sideband.shortest_watched {
            self.emit_whole(&frame);
        }
    }

    #[inline(never)]
    fn emit_whole(&mut self, frame: &Frame) {
        let (function, start, end) = (frame.function, frame.start, self.time);
        let own = (end - start).saturating_sub(frame.elsewhere);
        self.batch.events.push(Event::Whole { function, start, end, own });
    }

    #[inline]
    pub(super) fn emit_open_calls(&mut self) {
        if self.folded > 0 {
            self.batch.events.push(Event::Folded(std::mem::take(&mut self.folded)));
        }
        for index in 0..self.frames.len() {
            let Frame { function, link, return_to, start, elsewhere } = self.frames[index];
            let return_to = self.blocks.get(return_to as NodeId).range.start;
            self.emit_time(start);
            self.batch.events.push(Event::Open { function, link, return_to });
            if elsewhere > 0 {
                self.batch.events.push(Event::Folded(elsewhere));
            }
        }
        self.frames.clear();
    }
}
