//! A part of one unit's trace, and the way from there to its protocol.

use std::fmt;
use std::sync::Arc;

use super::flow::OVERLAP;
use super::packets::{Packets, Parser};
use super::{Capture, Protocol, Setup, etm3, etm4};
use crate::{Clock, Piece, Walker};

/// What comes before a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Nothing,
    Barrier,
    /// The piece before, which hands over at this one's first sync.
    Split,
}

pub struct UnitPiece {
    pub setup: Arc<Setup>,
    pub capture: Capture,
    pub bytes: Vec<u8>,
    /// Where the next piece begins in `bytes`, or their length.
    pub own: usize,
    /// In the stream.
    pub offset: u64,
    pub start: Start,
    pub ends_in_loss: bool,
}

impl UnitPiece {
    fn times_with<P: Parser>(&self, parser: P) -> Option<(u64, u64)> {
        let first_after = |sync: usize, distance: usize| {
            let packets = Packets::new(parser.clone(), &self.bytes[sync..]);
            let mut later = packets.filter(|(offset, _)| *offset >= distance);
            self.setup.timebase.convert(later.find_map(|(_, packet)| P::timestamp(&packet.ok()?))?)
        };
        // By then the next piece has taken over.
        let end = first_after(self.own, OVERLAP).or(self.capture.time)?;
        Some((first_after(0, 0)?, end))
    }

    fn dump_with(&self, parser: impl Parser, line: &mut dyn FnMut(u64, fmt::Arguments)) {
        let packets = Packets::new(parser, &self.bytes);
        for (offset, packet) in packets.take_while(|(offset, _)| *offset < self.own) {
            let offset = self.offset + offset as u64;
            match packet {
                Ok(packet) => line(offset, format_args!("{packet}")),
                Err(bad) => line(offset, format_args!("{bad}")),
            }
        }
    }
}

impl Piece for UnitPiece {
    fn bytes(&self) -> u64 {
        self.own as u64
    }

    fn decode(&self, walker: &mut Walker) {
        match self.capture.unit.protocol {
            Protocol::Etm3(config) => etm3::decode(config, self, walker),
            Protocol::Etm4(config) => etm4::decode(config, self, walker),
        }
    }

    fn times(&self) -> Option<(u64, u64)> {
        match self.capture.unit.protocol {
            _ if self.setup.timebase.clock() != Clock::Kernel => None,
            Protocol::Etm3(config) => self.times_with(etm3::Parser::new(config)),
            Protocol::Etm4(config) => self.times_with(etm4::Parser::new(config)),
        }
    }

    fn dump(&self, line: &mut dyn FnMut(u64, fmt::Arguments)) {
        match self.capture.unit.protocol {
            Protocol::Etm3(config) => self.dump_with(etm3::Parser::new(config), line),
            Protocol::Etm4(config) => self.dump_with(etm4::Parser::new(config), line),
        }
    }
}
