//! What each packet says about the flow of control.

use super::decoder::Decoder;
use super::packet::{Ip, Packet};
use super::state::{Binding, is_kernel};
use crate::{Block, BranchKind, Gap, Position, Role, Special, Walker};

impl Decoder<'_> {
    pub(super) fn is_in_guest(&self) -> bool {
        self.flow.is_guest && self.config.skips_guests
    }

    /// Whether TNT and TIP packets mean no more than they say.
    pub(super) fn can_decode_fast(&self, walker: &Walker) -> bool {
        let is_plain = self.flow.binding == Binding::None && !self.parser.is_in_block();
        is_plain && walker.can_use_fast_path() && !walker.logging() && !self.is_in_guest()
    }

    pub(super) fn follow(&mut self, packet: Packet, walker: &mut Walker) {
        if self.flow.binding == Binding::Sync && !packet.can_be_status() && packet != Packet::Ovf {
            self.end_sync(walker);
        }
        if matches!(packet, Packet::TipPge(_)) {
            self.flow.resume_at = None;
        } else if matches!(
            packet,
            Packet::Tnt(_) | Packet::Tip(_) | Packet::TipPgd(_) | Packet::Fup(_)
        ) {
            self.resume(walker);
        }
        match packet {
            Packet::Tnt(bits) => self.decisions(bits, bits.ilog2(), walker),
            Packet::Tip(ip) => {
                let address = self.flow.address(ip);
                self.target(address, walker);
            }
            Packet::TipPge(ip) => self.enable(ip, walker),
            Packet::TipPgd(ip) => self.disable(ip, walker),
            Packet::Fup(ip) => self.flow_update(ip, walker),
            Packet::PsbEnd if self.flow.binding == Binding::Sync => self.end_sync(walker),
            Packet::Ovf => self.overflow(walker),
            Packet::ModeTsx { in_transaction, .. }
                if !walker.is_following() || self.flow.binding == Binding::Sync =>
            {
                walker.set_in_transaction(in_transaction);
                self.flow.note(packet);
            }
            Packet::Pip { .. } if self.flow.binding != Binding::Sync => {
                self.change_cr3(walker);
                self.flow.note(packet);
            }
            Packet::TraceStop => {
                walker.end();
                self.flow.note(packet);
            }
            _ => self.flow.note(packet),
        }
    }

    pub(super) fn overflow(&mut self, walker: &mut Walker) {
        self.flow.resume_at = None;
        walker.set_time(self.timer.time());
        walker.gap(Gap::Overflow);
        walker.set_in_transaction(false);
        (self.flow.is_enabled, self.flow.binding) = (false, Binding::Overflow);
    }

    /// A PIP shows that the next MOV to CR3 has run, unless a far branch or a VM exit comes first.
    fn change_cr3(&mut self, walker: &mut Walker) {
        self.flow.has_changed_cr3 = true;
        let (start, mode) = match (walker.position(), self.flow.resume_at) {
            _ if self.flow.binding != Binding::None || self.is_in_guest() => return,
            (Position::At(here), _) => (here, walker.mode()),
            (Position::Unknown, Some(start)) => start,
            _ => return,
        };
        if let Some(address) = walker.find_special(Special::WriteCr3, start, mode) {
            self.resume(walker);
            if walker.run_to(address) {
                walker.step(false);
            }
        }
    }

    fn end_sync(&mut self, walker: &mut Walker) {
        (self.flow.binding, self.flow.has_changed_cr3) = (Binding::None, false);
        self.flow.is_enabled = self.flow.sync_ip.is_some();
        match (self.flow.sync_ip, walker.position()) {
            // The mode cannot change without a packet. Either side may be wrong, so the flow waits
            // for the next address.
            (Some(address), Position::At(_)) if walker.mode() != self.flow.mode => {
                if walker.run_to(address) {
                    walker.gap(Gap::Mismatch);
                }
                self.flow.sync_ip = None;
            }
            (Some(address), Position::At(_)) => _ = walker.run_to(address),
            (_, Position::Unknown) => {}
            // The packets that would have led here are missing.
            _ => walker.gap(Gap::Lost),
        }
        walker.clear_returns();
        walker.forget_gaps();

        self.flow.resume_at = None;
        walker.set_time(self.timer.time());
        if let Some(address) = self.flow.sync_ip.filter(|_| !walker.is_following()) {
            self.resume_at(address, walker);
        }
    }

    fn resume_at(&mut self, address: u64, walker: &mut Walker) {
        walker.set_time(self.timer.time());
        self.flow.resume_at = Some((address, self.flow.mode));
    }

    pub(super) fn resume(&mut self, walker: &mut Walker) {
        if let Some((address, mode)) = self.flow.resume_at.take() {
            walker.follow_cpu();
            if self.is_in_guest() {
                walker.gap(Gap::Guest)
            } else {
                walker.resume(address, mode)
            }
            walker.forget_gaps();
            self.flow.started_at = Some(walker.instructions());
            walker.set_time_of_next_decision(self.timer.time());
        }
    }

    pub(super) fn decisions(&mut self, bits: u64, count: u32, walker: &mut Walker) {
        let is_interrupted = matches!(self.flow.binding, Binding::Target { .. });
        self.flow.binding = Binding::None;
        match walker.position() {
            Position::At(_) if !is_interrupted => {
                self.flow.deferred = (bits, walker.branches(bits, count));
            }
            Position::Unknown => {}
            _ => walker.gap(Gap::Mismatch),
        }
    }

    /// A TIP, which also restores a lost flow: after an overflow with no FUP (SKD010), for one.
    pub(super) fn target(&mut self, address: Option<u64>, walker: &mut Walker) {
        let binding = std::mem::take(&mut self.flow.binding);
        let is_deferred = walker.position() == Position::Pending;
        let was_in_kernel = matches!(walker.position(), Position::At(here) if is_kernel(here));
        self.flow.is_enabled = true;
        self.start_pending(binding, walker);
        let Some(address) = address.filter(|_| !self.is_in_guest()) else {
            walker.end();
            if address.is_some() {
                walker.gap(Gap::Guest);
            }
            return;
        };
        if walker.position() == Position::Unknown {
            walker.follow_cpu();
        } else if was_in_kernel && !is_kernel(address) {
            self.estimate_time(walker);
        }
        walker.goto(address, self.flow.mode);
        if is_deferred {
            self.decisions(self.flow.deferred.0, self.flow.deferred.1, walker);
        }
    }

    /// Runs to the branch or interrupt that a TIP or TIP.PGD completes.
    fn start_pending(&mut self, binding: Binding, walker: &mut Walker) {
        match binding {
            _ if !walker.is_following() => {}
            Binding::Target { is_abort: true } => walker.abort(),
            Binding::Target { is_abort: false } => walker.interrupt(),
            _ => walker.run_through_indirect(),
        }
    }

    /// Follows perf, so that times agree with it and the kernel's records come before user code.
    fn estimate_time(&mut self, walker: &mut Walker) {
        let instructions = walker.instructions() - self.instructions_at_tick;
        walker.set_time_of_next_decision(self.timer.estimate(instructions));
    }

    fn enable(&mut self, ip: Ip, walker: &mut Walker) {
        (self.flow.is_enabled, self.flow.binding) = (true, Binding::None);
        (self.flow.has_changed_cr3, self.flow.started_at) = (false, Some(walker.instructions()));
        if walker.position() != Position::Unknown {
            walker.gap(Gap::Lost);
        }
        let Some(address) = self.flow.address(ip) else { return };
        walker.set_time(self.timer.time());
        walker.follow_cpu();
        if !is_kernel(address) {
            self.estimate_time(walker);
        }
        if self.is_in_guest() {
            return walker.gap(Gap::Guest);
        }
        walker.goto(address, self.flow.mode);
        let carries_on = self.flow.interrupted_at.take_if(|at| *at == address).is_some();
        if self.flow.has_left_filter && !carries_on {
            walker.notice_untraced_return();
        }
    }

    /// A TIP.PGD. With no flow to end, as after an overflow (APL11), it only turns tracing off.
    fn disable(&mut self, ip: Ip, walker: &mut Walker) {
        let last_ip = self.flow.last_ip;
        let (binding, address) = (std::mem::take(&mut self.flow.binding), self.flow.address(ip));
        self.flow.is_enabled = false;
        let is_vm_entry = walker.block().is_some_and(|block| {
            block.instructions == 1 && block.branch.is_some_and(|it| it.kind == BranchKind::VmEntry)
        });
        match binding {
            Binding::Target { .. } if !is_vm_entry => {
                self.flow.interrupted_at = Some(last_ip);
                self.start_pending(binding, walker);
            }
            _ if walker.is_following() => self.leave_filter(address, walker),
            _ => {}
        }
        match address {
            Some(address) => walker.end_at(address, self.flow.mode),
            None => walker.end(),
        }
    }

    /// Runs through the branch that turned tracing off, which under a filter can be of any kind.
    fn leave_filter(&mut self, address: Option<u64>, walker: &mut Walker) {
        let (sideband, space) = (walker.sideband(), walker.space());
        let leaves = |target| match address {
            Some(address) => target == address,
            // A bare buffer has no record of its filters, but its images seldom reach beyond them.
            None => sideband
                .place(space, target)
                .is_none_or(|it| self.config.is_filtered_out(target, it)),
        };
        // Under a CR3 filter, a MOV to CR3 turns tracing off. One that leaves it on has a PIP, as on
        // the way out of a kernel with page table isolation.
        let leaves_by_cr3 = |block: &Block| {
            block.special == Some(Special::WriteCr3)
                && !self.flow.has_changed_cr3
                && address.is_none_or(|address| address == block.end)
        };
        walker.run_to_decision(|block| {
            let target = block.branch.and_then(|branch| branch.target);
            leaves_by_cr3(block) || target.is_some_and(|(target, _)| leaves(target))
        });
        let Some(block) = walker.block() else { return };
        if leaves_by_cr3(&block) {
            walker.catch_up();
            walker.step(false);
            return walker.end();
        }
        self.flow.has_left_filter |=
            !block.branch.is_some_and(|it| matches!(it.role, Role::FarCall | Role::FarReturn));
        let Some((target, _)) = block.branch.and_then(|branch| branch.target) else {
            return walker.leave_block();
        };
        if leaves(target) {
            walker.leave_block();
            walker.end_at(target, self.flow.mode);
        } else if leaves(block.end) {
            walker.catch_up();
            walker.step(false);
            walker.end();
        } else if address.is_none() {
            walker.leave_block();
        } else {
            walker.mismatch_at_branch();
        }
    }

    fn flow_update(&mut self, ip: Ip, walker: &mut Walker) {
        let Some(address) = self.flow.address(ip) else { return };
        let binding = self.flow.binding;
        self.flow.binding = match binding {
            Binding::Sync => return self.flow.sync_ip = Some(address),
            Binding::Overflow => {
                (self.flow.is_enabled, self.flow.binding) = (true, Binding::None);
                return self.resume_at(address, walker);
            }
            _ if !self.flow.is_enabled => return self.flow.binding = Binding::None,
            Binding::Event | Binding::Transaction { .. } => Binding::None,
            _ => Binding::Target { is_abort: binding == Binding::Abort },
        };
        match walker.position() {
            Position::Pending => walker.gap(Gap::Mismatch),
            Position::At(_) if binding == Binding::Abort => self.abort_at(address, walker),
            Position::At(_) if self.is_past_trap(address, walker) => {
                self.flow.binding = Binding::None
            }
            Position::At(_) => _ = walker.run_to(address),
            Position::Unknown => {}
        }
        if !walker.is_following() && !self.is_in_guest() {
            walker.follow_cpu();
            walker.goto(address, self.flow.mode);
        }
        // With no TIP to come, the FUP itself says that the flow has got here by now.
        if self.flow.binding == Binding::None {
            walker.set_time(self.timer.time());
        }
        match binding {
            Binding::Transaction { begins } => walker.set_in_transaction(begins),
            Binding::Abort => walker.set_in_transaction(false),
            _ => {}
        }
    }

    /// BDM64: the branch just before an abort may have been given the wrong target.
    fn abort_at(&mut self, address: u64, walker: &mut Walker) {
        let follows_branch = self.flow.started_at != Some(walker.instructions());
        if follows_branch && walker.stop_short_of(address).is_some() {
            walker.goto(address, self.flow.mode);
        } else {
            walker.run_to(address);
        }
    }

    /// Goldmont's FUP for a software interrupt holds the address behind the instruction.
    fn is_past_trap(&self, address: u64, walker: &mut Walker) -> bool {
        let is_trap = |kind| matches!(kind, BranchKind::Trap | BranchKind::FarCall);
        let obstacle = walker.stop_short_of(address);
        obstacle.is_some_and(|it| it.end == address && it.branch.is_some_and(|it| is_trap(it.kind)))
    }
}
