//! Reads ETMv3 and PTM packets. The two share their headers, and differ in atoms, in the layout
//! of an instruction sync, and in where cycle counts go.

use super::Config;
use super::packet::{Address, Exception, Packet, Reason, State};
use crate::bits::{bit, field};
use crate::coresight::packets::{self, Atoms, Input, Stop};

#[derive(Clone, Debug)]
pub struct Parser {
    config: Config,
    last: Address,
    /// As traced, which may be in Gray code.
    timestamp: u64,
}

impl packets::Parser for Parser {
    type Packet = Packet;

    const SYNC: &'static [u8] = b"\0\0\0\0\0\x80";

    #[inline(always)]
    fn parse(&mut self, header: u8, input: &mut Input) -> Result<Packet, Stop> {
        if header & 1 == 1 {
            let (address, exception) = self.address(header, input)?;
            Ok(Packet::Branch { address, exception, cycles: self.trailing_cycles(input)? })
        } else if header < 0x80 {
            self.other(header, input)
        } else if self.config.is_ptm {
            self.waypoint_atoms(header.into(), input)
        } else {
            self.instruction_atoms(header.into())
        }
    }

    fn timestamp(packet: &Packet) -> Option<u64> {
        if let Packet::Timestamp { value, .. } = *packet { Some(value) } else { None }
    }
}

impl Parser {
    pub fn new(config: Config) -> Self {
        Self { config, last: Address::default(), timestamp: 0 }
    }

    fn other(&mut self, header: u8, input: &mut Input) -> Result<Packet, Stop> {
        let is_ptm = self.config.is_ptm;
        Ok(match header {
            0x00 => input.sync(<Self as packets::Parser>::SYNC).map(|()| Packet::Sync)?,
            0x04 if !is_ptm => Packet::Cycles(input.varint(5)?),
            0x08 => self.instruction_sync(None, input)?,
            0x0c => Packet::Trigger,
            0x3c => Packet::Vmid(input.byte()?),
            0x42 | 0x46 => {
                self.timestamp = input.low_bits(self.timestamp, self.config.timestamp_bits)?;
                let mut value = self.timestamp;
                if self.config.has_gray_timestamps {
                    value = [1, 2, 4, 8, 16, 32].iter().fold(value, |sum, by| sum ^ sum >> by);
                }
                Packet::Timestamp { value, cycles: self.trailing_cycles(input)? }
            }
            0x66 => Packet::Ignore,
            0x6e => Packet::ContextId(input.number(self.config.context_id_size)?),
            0x70 if !is_ptm => self.instruction_sync(Some(input.varint(5)?), input)?,
            0x72 if is_ptm => Packet::WaypointUpdate(self.address(input.byte()?, input)?.0),
            0x76 => Packet::ExceptionReturn,
            _ => return Err(Stop::Invalid),
        })
    }

    #[inline(always)]
    fn instruction_atoms(&self, header: u32) -> Result<Packet, Stop> {
        let run = |width| {
            let atoms = Atoms::executed(field(header, 2, width));
            if bit(header, 6) { atoms.then(false) } else { atoms }
        };
        let pair = Atoms { bits: field(!header, 2, 2), count: 2 };
        let (atoms, cycles) = match (self.config.is_cycle_accurate, header & 0x22) {
            (false, 0x00 | 0x20) => (run(4), None),
            (false, _) => (pair, None),
            (true, 0x00) => (run(3), Some(run(3).count)),
            (true, 0x02) if bit(header, 4) => (pair.split(1).1, Some(0)),
            (true, 0x02) => (pair, Some(1)),
            (true, 0x20) => (Atoms::executed(field(header, 6, 1)), Some(field(header, 2, 3) + 1)),
            (true, _) => return Err(Stop::Invalid),
        };
        Ok(Packet::Atoms { atoms, cycles })
    }

    #[inline(always)]
    fn waypoint_atoms(&self, header: u32, input: &mut Input) -> Result<Packet, Stop> {
        let (count, cycles) = if self.config.is_cycle_accurate {
            (1, Some(waypoint_cycles(header, input)?))
        } else {
            // A marker bit stands above the atoms.
            (((header & 0x7f | 4) >> 1).ilog2(), None)
        };
        Ok(Packet::Atoms { atoms: Atoms { bits: field(!header, 1, count), count }, cycles })
    }

    #[inline(always)]
    fn trailing_cycles(&self, input: &mut Input) -> Result<Option<u32>, Stop> {
        let is_present = self.config.is_ptm && self.config.is_cycle_accurate;
        is_present.then(|| waypoint_cycles(input.byte()?.into(), input)).transpose()
    }

    /// One to five bytes that replace the low bits of the last address, and any exception bytes.
    #[inline(always)]
    fn address(
        &mut self,
        first: u8,
        input: &mut Input,
    ) -> Result<(Address, Option<Exception>), Stop> {
        let (mut low, mut width) = (field(first.into(), 1, 6), 6);
        let (mut byte, mut has_details, mut exception) = (u32::from(first), false, None);
        while bit(byte, 7) && width < 27 {
            byte = input.byte()?.into();
            let has_flag = !bit(byte, 7) && self.config.has_short_exceptions;
            let bits = 7 - u32::from(has_flag);
            has_details = has_flag && bit(byte, 6);
            low |= field(byte, 0, bits) << width;
            width += bits;
        }
        if bit(byte, 7) {
            byte = input.byte()?.into();
            has_details = byte >> 6 == 1;
            self.last.state = match byte {
                0x80.. if !self.config.is_ptm => {
                    // The form that ETMv3.0 used for exceptions taken to Arm state.
                    let number = [13, 14, 6, 7, 5, 15, 4, 1][field(byte, 3, 3) as usize];
                    exception = Some(Exception { number, cancels: bit(byte, 6) });
                    State::Arm
                }
                _ if bit(byte, 5) => State::Jazelle,
                _ if bit(byte, 4) && self.last.state == State::ThumbEe => State::ThumbEe,
                _ if bit(byte, 4) => State::Thumb,
                _ => State::Arm,
            };
            // The bits above the address fall off the top.
            low |= byte << 27;
            width = 32;
        }
        let aligned = match self.last.state {
            State::Arm => 2,
            State::Thumb | State::ThumbEe => 1,
            State::Jazelle => 0,
        };
        let kept = (u64::MAX << (width + aligned)) as u32;
        self.last.value = self.last.value & kept | low << aligned;
        if has_details {
            exception = self.exception(input)?;
        }
        Ok((self.last, exception))
    }

    /// Exception bytes also tell of changes of state, with the number 0.
    fn exception(&mut self, input: &mut Input) -> Result<Option<Exception>, Stop> {
        let first = u32::from(input.byte()?);
        // Later bytes tell of Hyp mode, and of M-profile exceptions.
        if bit(first, 7) && input.byte()? >= 0x80 && !self.config.is_ptm {
            input.byte()?;
        }
        if matches!(self.last.state, State::Thumb | State::ThumbEe) {
            self.last.state = if bit(first, 6) { State::ThumbEe } else { State::Thumb };
        }
        self.last.is_non_secure = bit(first, 0);
        let number = field(first, 1, 4) as u16;
        let cancels = !self.config.is_ptm && bit(first, 5);
        Ok((number != 0 || cancels).then_some(Exception { number, cancels }))
    }

    fn instruction_sync(
        &mut self,
        mut cycles: Option<u32>,
        input: &mut Input,
    ) -> Result<Packet, Stop> {
        let size = self.config.context_id_size;
        let (id, info, raw);
        if self.config.is_ptm {
            (raw, info) = (input.number(4)?, input.number(1)?);
            if field(info, 5, 2) != 0 {
                cycles = self.trailing_cycles(input)?;
            }
            id = input.number(size)?;
        } else {
            (id, info, raw) = (input.number(size)?, input.number(1)?, input.number(4)?);
        }
        let is_jazelle = !self.config.is_ptm && bit(info, 4);
        let (value, state) = match (is_jazelle, bit(raw, 0), bit(info, 2)) {
            (true, ..) => (raw, State::Jazelle),
            (_, false, _) => (raw, State::Arm),
            (_, true, false) => (raw - 1, State::Thumb),
            (_, true, true) => (raw - 1, State::ThumbEe),
        };
        self.last = Address { value, state, is_non_secure: bit(info, 3) };
        // That was the address of a load or store still in progress, and the next one follows.
        if !self.config.is_ptm && bit(info, 7) {
            self.address(input.byte()?, input)?;
        }
        let reasons = [Reason::Periodic, Reason::TraceOn, Reason::Overflow, Reason::DebugExit];
        let (reason, context_id) = (reasons[field(info, 5, 2) as usize], (size > 0).then_some(id));
        Ok(Packet::InstructionSync { address: self.last, reason, context_id, cycles })
    }
}

/// PTM's cycle count, whose first byte leaves room for an atom.
#[inline(always)]
fn waypoint_cycles(first: u32, input: &mut Input) -> Result<u32, Stop> {
    let high = if bit(first, 6) { input.varint(4)? } else { 0 };
    Ok(high << 4 | field(first, 2, 4))
}
