//! What each committed element of ETMv4 or ETE trace means for the flow of control.

use super::packet::{Address, CALL, Context, Packet};
use super::{Config, Parser};
use crate::coresight::ThreadIds;
use crate::coresight::flow::Flow;
use crate::coresight::identity::{Regime, Report};
use crate::coresight::packets::Atoms;
use crate::isa::arm::WAITS;
use crate::{Gap, Isa, Mode, Position};

/// An element that the next address completes.
#[derive(Clone, Copy)]
enum Opened {
    Exception { number: u16, at_target: bool },
    Q(Option<u32>),
}

/// Between an exception and its vector, which never comes if the handler is not traced.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pause {
    Undated,
    /// Timestamps after the first may be of time in which nothing was traced.
    Dated {
        latest: Option<u64>,
    },
}

pub struct Elements<'a, 'b> {
    pub config: Config,
    pub flow: Flow<'a, 'b, Parser>,
    /// `None` until there is a context.
    is_64_bit: Option<bool>,
    has_context_since_sync: bool,
    /// A virtual machine is running, whose code the recording does not have.
    is_in_guest: bool,
    /// The address of the next instruction, kept for a context that may follow it.
    target: Option<Address>,
    opened: Option<Opened>,
    pause: Option<Pause>,
}

impl<'a, 'b> Elements<'a, 'b> {
    pub fn new(config: Config, flow: Flow<'a, 'b, Parser>) -> Self {
        Self {
            config,
            flow,
            is_64_bit: None,
            has_context_since_sync: false,
            is_in_guest: false,
            target: None,
            opened: None,
            pause: None,
        }
    }

    /// Whether atoms, addresses and timestamps can go straight to the walker.
    #[inline]
    pub fn is_plain(&self) -> bool {
        let is_waiting = self.target.is_some() || self.opened.is_some() || self.pause.is_some();
        !is_waiting && self.can_classify() && self.flow.is_plain()
    }

    fn can_classify(&self) -> bool {
        self.is_64_bit.is_some() && !self.is_in_guest
    }

    pub fn mode(&self, is_thumb: bool) -> Mode {
        let isa = match (self.is_64_bit, is_thumb) {
            (Some(true), _) => Isa::A64,
            (_, true) => Isa::T32,
            (_, false) => Isa::A32,
        };
        Mode { isa, options: if self.config.waits_are_p0 { WAITS } else { 0 } }
    }

    /// `offset` is that of the sync, for a trace info.
    #[inline]
    pub fn apply(&mut self, offset: usize, packet: Packet) {
        match packet {
            Packet::Atoms(atoms) => self.atoms(atoms),
            _ => self.apply_other(offset, packet),
        }
    }

    #[inline(never)]
    fn atoms(&mut self, Atoms { bits, count }: Atoms) {
        self.begin_p0();
        if !self.flow.is_done() {
            self.end_pause();
            self.flow.walker.atoms(bits.into(), count, self.config.has_return_stack);
        }
    }

    /// A P0 element starts from the target, even one that still lacks its context after a sync.
    #[inline]
    fn begin_p0(&mut self) {
        self.reach_target();
        if let Some(target) = self.target.take().filter(|_| self.can_classify()) {
            self.end_pause();
            self.flow.arrive(target.value, self.mode(target.is_thumb));
        }
    }

    fn apply_other(&mut self, offset: usize, packet: Packet) {
        match packet {
            Packet::Context(_) => {}
            Packet::Exception { .. } | Packet::Q { .. } | Packet::SourceAddress(_) => {
                self.begin_p0()
            }
            _ => self.reach_target(),
        }
        if self.flow.is_done() {
            return;
        }
        match packet {
            Packet::Address(address) => self.address(address),
            Packet::AddressWithContext(address, context) => {
                self.context(context);
                self.address(address);
                self.reach_target();
            }
            Packet::Context(Some(context)) => {
                self.context(context);
                self.reach_target();
            }
            Packet::Timestamp { value, .. } => match &mut self.pause {
                Some(Pause::Dated { latest }) => *latest = Some(value),
                pause => {
                    *pause = pause.map(|_| Pause::Dated { latest: None });
                    self.flow.timestamp(value);
                }
            },
            Packet::TraceInfo { in_transaction, .. } => {
                self.flow.sync(offset);
                self.flow.walker.set_in_transaction(in_transaction);
                (self.has_context_since_sync, self.target, self.opened) = (false, None, None);
            }
            Packet::TraceOn | Packet::CoreReset => {
                self.flow.restart();
                self.end_pause();
                (self.target, self.opened, self.is_in_guest) = (None, None, false);
            }
            Packet::Exception { number, at_target } => {
                self.opened = Some(Opened::Exception { number, at_target });
            }
            Packet::Q { instructions, address } => {
                self.opened = Some(Opened::Q(instructions));
                address.into_iter().for_each(|address| self.address(address));
            }
            Packet::SourceAddress(source) if self.can_walk() => {
                self.pop_return();
                self.flow.walker.take_branch_at(source.value, self.mode(source.is_thumb));
            }
            Packet::TransactionStart => self.flow.walker.set_in_transaction(true),
            Packet::TransactionCommit => self.flow.walker.set_in_transaction(false),
            Packet::TransactionFailure => {
                self.flow.walker.set_in_transaction(false);
                self.flow.walker.abort();
            }
            _ => {}
        }
    }

    /// Nothing is known until the next sync.
    pub fn lose(&mut self, gap: Gap) {
        self.reach_target();
        if gap.is_error() {
            self.flow.gap(gap);
        } else if self.flow.is_leading() {
            self.flow.walker.end();
        }
        self.flow.walker.clear_returns();
        (self.is_64_bit, self.target, self.opened, self.pause) = (None, None, None, None);
    }

    pub fn finish(mut self) {
        self.reach_target();
        self.flow.finish();
    }

    fn can_walk(&self) -> bool {
        self.can_classify() && self.flow.is_leading() && !self.flow.walker.quick()
    }

    /// After a sync the target waits for a context. Without one, it may be where tracing stopped.
    fn reach_target(&mut self) {
        let is_ready = self.can_classify() && self.has_context_since_sync;
        if let Some(Address { value, is_thumb }) = self.target.take_if(|_| is_ready) {
            self.end_pause();
            self.flow.settle(value, self.mode(is_thumb));
        }
    }

    fn end_pause(&mut self) {
        if let Some(Pause::Dated { latest: Some(ticks) }) = self.pause.take() {
            self.flow.timestamp(ticks);
        }
    }

    fn address(&mut self, address: Address) {
        match self.opened.take() {
            None => self.target = Some(address),
            Some(Opened::Exception { number, at_target }) if self.can_walk() => {
                if at_target {
                    self.end_pause();
                    self.flow.arrive(address.value, self.mode(address.is_thumb));
                } else {
                    self.pop_return();
                    self.flow.walker.run_to_exception(address.value);
                }
                self.flow.exception(address.value, number == CALL);
                self.pause = Some(Pause::Undated);
            }
            Some(Opened::Exception { number, .. }) => {
                self.flow.exception(address.value, number == CALL)
            }
            Some(Opened::Q(instructions)) => {
                if self.can_walk() {
                    self.pop_return();
                    self.flow.walker.run_uncertain(instructions, address.value);
                }
                self.target = Some(address);
            }
        }
    }

    /// A P0 element in place of a target address says that the return stack has it.
    fn pop_return(&mut self) {
        self.flow.walker.resolve_branch(self.config.has_return_stack);
    }

    fn context(&mut self, context: Context) {
        let Context { level, is_64_bit, vmid, context_id, .. } = context;
        let was_64_bit = self.is_64_bit.replace(is_64_bit);
        self.has_context_since_sync = true;
        self.flow.context(Report { context_id, vmid, regime: Some(regime(context)) });
        // With the kernel at EL2, only a guest's runs at EL1.
        if self.flow.piece.setup.identity.ids == ThreadIds::Vmid && level > 0 {
            self.is_in_guest = level == 1;
            if self.is_in_guest {
                self.flow.gap(Gap::NoCode);
            }
        }
        if let Position::At(value) = self.flow.walker.position()
            && was_64_bit != self.is_64_bit
            && self.target.is_none()
        {
            let is_thumb = self.flow.packets.parser.last_address().is_thumb;
            self.flow.walker.goto(value, self.mode(is_thumb));
        }
    }
}

fn regime(Context { level, is_non_secure, is_extended, .. }: Context) -> Regime {
    match (level, is_extended, is_non_secure) {
        (_, true, false) | (3, true, _) => Regime::Root,
        (3, ..) => Regime::Monitor,
        (2, true, _) => Regime::Realm2,
        (2, _, true) => Regime::NonSecure2,
        (2, ..) => Regime::Secure2,
        (_, true, _) => Regime::Realm1,
        (_, _, true) => Regime::NonSecure1,
        _ => Regime::Secure1,
    }
}
