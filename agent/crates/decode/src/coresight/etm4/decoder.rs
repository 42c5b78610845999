//! Reads a piece of ETMv4 or ETE trace, and passes on what is sure to have happened.

use super::elements::Elements;
use super::packet::Packet;
use super::parse::{ATOMS, FIRST_ATOM};
use super::speculation::Speculation;
use super::{Config, Parser};
use crate::coresight::flow::Flow;
use crate::coresight::packets::Input;
use crate::coresight::piece::UnitPiece;
use crate::{Gap, Walker};

const CONTEXT: u8 = 0x81;
const TIMESTAMP: u8 = 0x02;
const LONGEST_ATOM_PACKET: u32 = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaiting {
    Sync,
    TraceInfo,
    Nothing,
}

pub fn decode(config: Config, piece: &UnitPiece, walker: &mut Walker) {
    let mut elements = Elements::new(config, Flow::new(Parser::new(config), piece, walker));
    let mut speculation = Speculation::new(config);
    let (mut awaiting, mut last_sync) = (Awaiting::Sync, 0);
    loop {
        if awaiting == Awaiting::Nothing && config.max_speculation == 0 && elements.is_plain() {
            follow_plain(&mut elements);
        }
        let Some((mut offset, packet)) = elements.flow.next_packet() else { break };
        let gap = match (packet, awaiting) {
            (None, _) => Gap::BadPacket,
            (Some(Packet::Sync), _) => {
                last_sync = offset;
                if awaiting == Awaiting::Sync {
                    awaiting = Awaiting::TraceInfo;
                }
                continue;
            }
            (Some(Packet::Overflow), _) => Gap::Overflow,
            (Some(Packet::Discard), Awaiting::Nothing) => Gap::Unrecorded,
            (Some(packet @ Packet::TraceInfo { .. }), Awaiting::TraceInfo)
            | (Some(packet), Awaiting::Nothing) => {
                awaiting = Awaiting::Nothing;
                if matches!(packet, Packet::TraceInfo { .. }) {
                    offset = last_sync;
                }
                if config.max_speculation == 0 {
                    elements.apply(offset, packet);
                    continue;
                }
                if speculation.push(offset, packet).is_ok() {
                    while let Some((offset, packet)) = speculation.pop() {
                        elements.apply(offset, packet);
                    }
                    continue;
                }
                Gap::BadPacket
            }
            _ => continue,
        };
        elements.lose(gap);
        (awaiting, speculation) = (Awaiting::Sync, Speculation::new(config));
    }
    elements.finish();
}

/// Atoms, addresses, timestamps and cycle counts are nearly all of a trace. This does for them
/// what [`Elements::apply`] would, and stops at any other packet.
fn follow_plain(elements: &mut Elements) {
    elements.flow.account();
    let (piece, has_return_stack) = (elements.flow.piece, elements.config.has_return_stack);
    let modes = [false, true].map(|is_thumb| elements.mode(is_thumb));
    let flow = &mut elements.flow;
    let mut input = Input { bytes: &piece.bytes[..piece.own], at: flow.packets.input.at };
    let mut packets = 0;
    loop {
        let (start, mut bits, mut count) = (input.at, 0, 0);
        let header = loop {
            match input.bytes.get(input.at) {
                Some(&header @ FIRST_ATOM..) if count <= u64::BITS - LONGEST_ATOM_PACKET => {
                    let atoms = ATOMS[usize::from(header - FIRST_ATOM)];
                    (bits, count) =
                        (bits << atoms.count | u64::from(atoms.bits), count + atoms.count);
                    input.at += 1;
                }
                header => break header.copied().unwrap_or(0),
            }
        };
        packets += input.at - start;
        flow.walker.atoms(bits, count, has_return_stack);
        if flow.walker.is_lost() {
            flow.walker.skip((input.at - start) as u64);
        }
        let mut rest = Input { at: input.at + 1, ..input };
        let is_taken = match header {
            0x90..=0x9f => match flow.packets.parser.peek_address(header, &mut rest) {
                // The context that follows decides the instruction set.
                Ok(address) if rest.bytes.get(rest.at) != Some(&CONTEXT) => {
                    flow.packets.parser.remember(address);
                    flow.walker.reach(address.value, modes[usize::from(address.is_thumb)]);
                    true
                }
                _ => false,
            },
            TIMESTAMP => {
                let ticks = flow.packets.parser.read_timestamp(&mut rest);
                ticks.map(|ticks| flow.timestamp(ticks)).is_ok()
            }
            0x0c..=0x1f => flow.packets.parser.cycles(header, &mut rest).is_ok(),
            _ => false,
        };
        if is_taken {
            if flow.walker.is_lost() {
                flow.walker.skip((rest.at - input.at) as u64);
            }
            (input.at, packets) = (rest.at, packets + 1);
        } else if header < FIRST_ATOM {
            break;
        }
    }
    flow.packets.input.at = input.at;
    flow.walker.count_packets(packets as u64);
}
