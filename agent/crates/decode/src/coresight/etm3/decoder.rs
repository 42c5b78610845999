//! What each ETMv3 or PTM packet means for the flow of control.

use super::packet::{Address, Exception, Packet, Reason, State};
use super::{Config, Parser};
use crate::coresight::flow::Flow;
use crate::coresight::identity::{Regime, Report};
use crate::coresight::packets::{Atoms, Input, Parser as _};
use crate::coresight::piece::UnitPiece;
use crate::isa::arm::BARRIERS;
use crate::{Gap, Isa, Mode, Walker};

const LONGEST_ATOM_PACKET: u32 = 16;

struct Decoder<'a, 'b> {
    config: Config,
    flow: Flow<'a, 'b, Parser>,
    /// Addresses are compressed against an instruction sync, and mean nothing before one.
    has_address: bool,
    /// Atoms that the walker has not had yet, oldest highest. In ETMv3, an exception can cancel
    /// the last.
    bits: u64,
    count: u32,
    /// The packets that they came in, of a byte each or little more.
    packets: u64,
    /// ETMv3: the instructions of the walker's next block that have run.
    progress: u32,
}

pub fn decode(config: Config, piece: &UnitPiece, walker: &mut Walker) {
    let flow = Flow::new(Parser::new(config), piece, walker);
    let mut decoder =
        Decoder { config, flow, has_address: false, bits: 0, count: 0, packets: 0, progress: 0 };
    loop {
        if decoder.has_address && decoder.flow.is_plain() {
            decoder.follow_plain();
        }
        match decoder.flow.next_packet() {
            Some((offset, Some(packet))) => decoder.apply(offset, packet),
            Some((_, None)) => {
                decoder.catch_up();
                decoder.flow.gap(Gap::BadPacket);
                decoder.has_address = false;
            }
            None => break,
        }
    }
    decoder.catch_up();
    decoder.flow.finish();
}

impl Decoder<'_, '_> {
    /// Atoms and branches are nearly all of a trace. This takes them until any other packet.
    fn follow_plain(&mut self) {
        self.flow.account();
        let piece = self.flow.piece;
        let mut input = Input { at: self.flow.packets.input.at, bytes: &piece.bytes };
        let mut packets = 0;
        while let Some(&header) = piece.bytes[..piece.own].get(input.at)
            && header & 0x81 != 0
        {
            let mut rest = Input { at: input.at + 1, ..input };
            match self.flow.packets.parser.parse(header, &mut rest) {
                Ok(Packet::Atoms { atoms, .. }) => self.add(atoms),
                Ok(Packet::Branch { address, exception, .. }) => self.branch(address, exception),
                _ => break,
            }
            if self.flow.walker.is_lost() {
                self.flow.walker.skip((rest.at - input.at) as u64);
            }
            (input, packets) = (rest, packets + 1);
        }
        self.flow.packets.input.at = input.at;
        self.flow.walker.count_packets(packets);
    }

    fn apply(&mut self, offset: usize, packet: Packet) {
        match packet {
            Packet::Sync => self.flow.sync(offset),
            Packet::InstructionSync { address, reason, context_id, .. } => {
                self.catch_up();
                if reason == Reason::Overflow {
                    self.flow.gap(Gap::Overflow);
                }
                if reason != Reason::Periodic {
                    self.flow.restart();
                }
                self.has_address = true;
                self.identify(address, context_id);
                match self.mode(address) {
                    Some(mode) => self.flow.settle(address.value.into(), mode),
                    None => self.flow.gap(Gap::NoCode),
                }
                self.flow.walker.clear_returns();
            }
            Packet::Timestamp { value, .. } => {
                self.pass_atoms(self.cancellable());
                self.flow.timestamp(value);
            }
            _ if !self.has_address => {}
            Packet::Atoms { atoms, .. } => self.add(atoms),
            Packet::Branch { address, exception, .. } => self.branch(address, exception),
            Packet::WaypointUpdate(last) => {
                self.catch_up();
                self.flow.walker.run_through(last.value.into());
            }
            Packet::ContextId(id) => {
                self.catch_up();
                self.flow.identify(Report { context_id: Some(id), ..Report::default() });
            }
            _ => {}
        }
    }

    fn cancellable(&self) -> u32 {
        self.count.min(u32::from(!self.config.is_ptm))
    }

    #[inline(always)]
    fn add(&mut self, atoms: Atoms) {
        self.bits = self.bits << atoms.count | u64::from(atoms.bits);
        (self.count, self.packets) = (self.count + atoms.count, self.packets + 1);
        if self.count > u64::BITS - LONGEST_ATOM_PACKET {
            self.pass_atoms(self.cancellable());
        }
    }

    /// Gives the walker all atoms but the last `kept`.
    #[inline(always)]
    fn pass_atoms(&mut self, kept: u32) {
        let (bits, count, walker) = (self.bits >> kept, self.count - kept, &mut *self.flow.walker);
        let (was_lost, packets) = (walker.is_lost(), std::mem::take(&mut self.packets));
        if self.config.is_ptm {
            // An indirect branch that has an atom, and no address, goes where the stack says.
            walker.atoms(bits, count, self.config.has_return_stack);
            walker.resolve_branch(self.config.has_return_stack);
        } else {
            self.progress = walker.instruction_atoms(bits, count, self.progress);
        }
        if walker.is_lost() && !was_lost {
            walker.skip(packets);
        }
        self.count = kept;
    }

    /// Brings the walker to the instruction that runs next.
    #[inline(always)]
    fn catch_up(&mut self) {
        self.pass_atoms(0);
        if self.progress > 0 {
            self.flow.walker.run_count(std::mem::take(&mut self.progress).into());
        }
    }

    #[inline(always)]
    fn branch(&mut self, address: Address, exception: Option<Exception>) {
        if let Some(exception) = exception {
            self.exception(exception);
        } else {
            self.catch_up();
            if self.config.is_ptm {
                self.flow.walker.atoms(1, 1, false);
            }
        }
        if self.flow.piece.setup.identity.processes.is_some() {
            self.identify(address, None);
        }
        match self.mode(address) {
            Some(mode) => self.flow.arrive(address.value.into(), mode),
            None => self.flow.gap(Gap::NoCode),
        }
    }

    #[cold]
    fn exception(&mut self, exception: Exception) {
        if exception.cancels && self.count > 0 {
            (self.bits, self.count) = (self.bits >> 1, self.count - 1);
        }
        self.catch_up();
        self.flow.exception(0, exception.is_call());
    }

    fn identify(&mut self, address: Address, context_id: Option<u32>) {
        let regime = if address.is_non_secure { Regime::NonSecure1 } else { Regime::Secure1 };
        self.flow.identify(Report { context_id, vmid: None, regime: Some(regime) });
    }

    /// `None` for the instruction sets that Armv8 dropped.
    #[inline(always)]
    fn mode(&self, address: Address) -> Option<Mode> {
        let isa = match address.state {
            State::Arm => Isa::A32,
            State::Thumb => Isa::T32,
            State::ThumbEe | State::Jazelle => return None,
        };
        Some(Mode { isa, options: if self.config.barriers_are_waypoints { BARRIERS } else { 0 } })
    }
}
