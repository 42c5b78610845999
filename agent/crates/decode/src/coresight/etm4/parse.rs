//! Reads ETMv4 and ETE packets.

use super::Config;
use super::packet::{Address, Context, Packet};
use crate::bits::bit;
use crate::coresight::packets::{self, Atoms, Input, Stop};

/// Headers from this one on are whole atom packets.
pub const FIRST_ATOM: u8 = 0xc0;

/// By header, from [`FIRST_ATOM`].
pub static ATOMS: [Atoms; 64] = {
    let mut table = [Atoms::NONE; 64];
    let mut index = 0;
    while index < table.len() {
        table[index] = atoms(FIRST_ATOM as u32 + index as u32);
        index += 1;
    }
    table
};

const fn atoms(header: u32) -> Atoms {
    let oldest = Atoms::NONE.then(bit(header, 0));
    match header {
        0xd5 => Atoms::of("NNNNN"),
        0xd6 => Atoms::of("NENEN"),
        0xd7 => Atoms::of("ENENE"),
        0xd8..=0xdb => oldest.then(bit(header, 1)),
        0xdc => Atoms::of("NEEE"),
        0xdd => Atoms::of("NNNN"),
        0xde => Atoms::of("NENE"),
        0xdf => Atoms::of("ENEN"),
        0xf5 => Atoms::of("NEEEE"),
        0xf6 | 0xf7 => oldest,
        0xf8.. => oldest.then(bit(header, 1)).then(bit(header, 2)),
        _ => Atoms::executed((header & 0x1f) + 3).then(!bit(header, 5)),
    }
}

#[derive(Clone, Debug)]
pub struct Parser {
    config: Config,
    /// The last three addresses, newest first.
    history: [Address; 3],
    timestamp: u64,
    cycle_threshold: u32,
    is_32_bit: bool,
}

impl packets::Parser for Parser {
    type Packet = Packet;

    const SYNC: &'static [u8] = b"\0\0\0\0\0\0\0\0\0\0\0\x80";

    #[inline(always)]
    fn parse(&mut self, header: u8, input: &mut Input) -> Result<Packet, Stop> {
        match header {
            FIRST_ATOM.. => Ok(Packet::Atoms(ATOMS[usize::from(header - FIRST_ATOM)])),
            _ => self.other(header, input),
        }
    }

    fn timestamp(packet: &Packet) -> Option<u64> {
        if let Packet::Timestamp { value, .. } = *packet { Some(value) } else { None }
    }
}

impl Parser {
    pub fn new(config: Config) -> Self {
        let history = [Address::default(); 3];
        Self { config, history, timestamp: 0, cycle_threshold: 0, is_32_bit: false }
    }

    fn other(&mut self, header: u8, input: &mut Input) -> Result<Packet, Stop> {
        let Config { is_ete, minor, .. } = self.config;
        let flag = header & 1 == 1;
        Ok(match header {
            0x00 => Self::extension(input)?,
            0x01 => self.trace_info(input)?,
            0x02 | 0x03 => {
                let value = self.read_timestamp(input)?;
                Packet::Timestamp { value, cycles: flag.then(|| input.varint(3)).transpose()? }
            }
            0x04 => Packet::TraceOn,
            0x06 => self.exception(input)?,
            0x07 if !is_ete => Packet::ExceptionReturn,
            0x09 if is_ete && minor >= 3 => Packet::Instrumentation {
                level: input.byte()?,
                value: u64::from_le_bytes(input.array()?),
            },
            0x0a if is_ete => Packet::TransactionStart,
            0x0b if is_ete => Packet::TransactionCommit,
            0x0c..=0x1f => self.cycles(header, input)?,
            0x2d => Packet::Commit(input.varint(5)?),
            0x2e | 0x2f => {
                Packet::Cancel { atoms: Atoms::NONE, count: input.varint(5)?, mispredict: flag }
            }
            0x30..=0x37 => {
                let atoms = Atoms::of(["", "E", "EE", "N"][usize::from(header & 3)]);
                Packet::Cancel { atoms, count: u32::from(header >> 2 & 1), mispredict: true }
            }
            0x38..=0x3f => {
                let (atoms, count) = (Atoms::executed(flag.into()), u32::from(header >> 1 & 3) + 2);
                Packet::Cancel { atoms, count, mispredict: true }
            }
            0x70 if is_ete || minor >= 3 => Packet::Ignore,
            0x71..=0x7f => Packet::Event(header & 0xf),
            0x80 => Packet::Context(None),
            0x81 => Packet::Context(Some(self.context(input)?)),
            0x82 | 0x83 | 0x85 | 0x86 => {
                // As a plain address. Only the context after it tells how wide that is.
                self.is_32_bit = false;
                self.address(header + 0x18, input)?;
                let context = self.context(input)?;
                if self.is_32_bit {
                    self.history[0].value &= u64::from(u32::MAX);
                }
                Packet::AddressWithContext(self.history[0], context)
            }
            0x88 if minor >= if is_ete { 1 } else { 6 } => Packet::TimestampMarker,
            0x90..=0x9f => Packet::Address(self.address(header, input)?),
            0xa0..=0xaf if self.config.has_q => {
                let address = match header {
                    0xac | 0xaf => None,
                    0xad | 0xae => return Err(Stop::Invalid),
                    _ => Some(self.address(header - 0x10, input)?),
                };
                let instructions = (header != 0xaf).then(|| input.varint(5)).transpose()?;
                Packet::Q { instructions, address }
            }
            0xb0..=0xb9 if is_ete => {
                const AS_TARGET: [u8; 10] =
                    [0x90, 0x91, 0x92, 0x93, 0x95, 0x96, 0x9a, 0x9b, 0x9d, 0x9e];
                Packet::SourceAddress(self.address(AS_TARGET[usize::from(header & 0xf)], input)?)
            }
            _ => return Err(Stop::Invalid),
        })
    }

    pub fn last_address(&self) -> Address {
        self.history[0]
    }

    fn address(&mut self, header: u8, input: &mut Input) -> Result<Address, Stop> {
        self.peek_address(header, input).map(|address| self.remember(address))
    }

    /// The payload of the target address packet that has this header.
    #[inline(always)]
    pub fn peek_address(&self, header: u8, input: &mut Input) -> Result<Address, Stop> {
        let last = self.history[0].value;
        // The two instruction set classes differ in how many low bits alignment spares them.
        let short = |input: &mut Input, aligned: u32| {
            let first = u64::from(input.byte()?);
            let (low, width) = match first {
                ..0x80 => (first, aligned + 7),
                _ => (first & 0x7f | u64::from(input.byte()?) << 7, aligned + 15),
            };
            Ok(last >> width << width | low << aligned)
        };
        let words = |raw: u64| raw & !0xffff | (raw & 0x7f00) << 1 | (raw & 0x7f) << 2;
        let halves = |raw: u64| raw & !0xff | (raw & 0x7f) << 1;
        let high = if self.is_32_bit { 0 } else { last >> 32 << 32 };
        let long = |input: &mut Input| Ok(high | u64::from(u32::from_le_bytes(input.array()?)));
        let (value, is_thumb) = match header {
            0x95 => (short(input, 2)?, false),
            0x9a => (words(long(input)?), false),
            0x90..=0x92 => {
                let Address { value, is_thumb } = self.history[usize::from(header & 3)];
                (value, is_thumb)
            }
            0x9d => (words(u64::from_le_bytes(input.array()?)), false),
            0x96 => (short(input, 1)?, true),
            0x9b => (halves(long(input)?), true),
            0x9e => (halves(u64::from_le_bytes(input.array()?)), true),
            _ => return Err(Stop::Invalid),
        };
        Ok(Address { value, is_thumb })
    }

    #[inline(always)]
    pub fn read_timestamp(&mut self, input: &mut Input) -> Result<u64, Stop> {
        self.timestamp = input.low_bits(self.timestamp, 64)?;
        Ok(self.timestamp)
    }

    #[inline(always)]
    pub fn remember(&mut self, address: Address) -> Address {
        self.history = [address, self.history[0], self.history[1]];
        address
    }

    fn extension(input: &mut Input) -> Result<Packet, Stop> {
        match input.byte()? {
            0x03 => Ok(Packet::Discard),
            0x05 => Ok(Packet::Overflow),
            _ => {
                input.at -= 1;
                input.sync(<Self as packets::Parser>::SYNC).map(|()| Packet::Sync)
            }
        }
    }

    fn trace_info(&mut self, input: &mut Input) -> Result<Packet, Stop> {
        let present = input.varint(5)?;
        let mut sections = [0; 5];
        for (number, section) in (0..).zip(&mut sections) {
            if bit(present, number) {
                *section = input.varint(5)?;
            }
        }
        let [info, _key, speculation, cycle_threshold, _window] = sections;
        if speculation > self.config.max_speculation {
            return Err(Stop::Invalid);
        }
        *self = Self { cycle_threshold, ..Self::new(self.config) };
        Ok(Packet::TraceInfo { speculation, cycle_threshold, in_transaction: bit(info, 6) })
    }

    fn exception(&mut self, input: &mut Input) -> Result<Packet, Stop> {
        let first = input.byte()?;
        let mut number = u16::from(first >> 1 & 0x1f);
        if first >= 0x80 {
            number |= u16::from(input.byte()? & 0x1f) << 5;
        }
        let packet = match number {
            0 if self.config.is_ete => Packet::CoreReset,
            24 if self.config.is_ete => Packet::TransactionFailure,
            _ => return Ok(Packet::Exception { number, at_target: first & 0x41 == 0x40 }),
        };
        // These two carry one byte that stands for an unknown address.
        input.byte()?;
        self.remember(Address::default());
        Ok(packet)
    }

    fn context(&mut self, input: &mut Input) -> Result<Context, Stop> {
        let info = u32::from(input.byte()?);
        let mut id = |flag, size| bit(info, flag).then(|| input.number(size)).transpose();
        self.is_32_bit = !bit(info, 4);
        Ok(Context {
            level: info as u8 & 3,
            is_64_bit: bit(info, 4),
            is_non_secure: bit(info, 5),
            is_extended: bit(info, 3),
            vmid: id(6, self.config.vmid_size)?,
            context_id: id(7, self.config.context_id_size)?,
        })
    }

    #[inline]
    pub fn cycles(&self, header: u8, input: &mut Input) -> Result<Packet, Stop> {
        let commits = self.config.cycle_counts_commit;
        let (commit, count) = match header {
            0x0c | 0x0d => {
                let payload = u32::from(input.byte()?);
                let commit = match header {
                    0x0c => (payload >> 4) + 1,
                    _ => self.config.max_speculation.saturating_sub(15 - (payload >> 4)),
                };
                (commit, Some(payload & 0xf))
            }
            0x0e | 0x0f => {
                let commit = if commits { input.varint(5)? } else { 0 };
                (commit, (header == 0x0e).then(|| input.varint(3)).transpose()?)
            }
            _ => (u32::from(header >> 2 & 3) + 1, Some(u32::from(header & 3))),
        };
        let count = count.map(|count| count.saturating_add(self.cycle_threshold));
        Ok(Packet::Cycles { count, commit: if commits { commit } else { 0 } })
    }
}
