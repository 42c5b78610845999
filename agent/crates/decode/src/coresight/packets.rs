//! What the packet layers of all four protocols share: finding sync, reading fields, atoms.

use std::fmt;

/// A packet parser, with the state that compressed packets refer back to.
pub trait Parser: Clone {
    type Packet: fmt::Display + Copy;

    /// The alignment sync packet, which no run of other packets can imitate.
    const SYNC: &'static [u8];

    /// Reads the rest of the packet that starts with `header`.
    fn parse(&mut self, header: u8, input: &mut Input) -> Result<Self::Packet, Stop>;

    fn timestamp(packet: &Self::Packet) -> Option<u64>;
}

/// Why there is no packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The trace ends inside it, as it may wherever a buffer filled.
    End,
    Invalid,
}

/// A packet that is reserved or malformed. Nothing can be read before the next sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BadPacket {
    pub header: u8,
}

impl fmt::Display for BadPacket {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "BAD header={:#04x}", self.header)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
}

impl Input<'_> {
    #[inline(always)]
    pub fn byte(&mut self) -> Result<u8, Stop> {
        self.array().map(|[byte]| byte)
    }

    #[inline(always)]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Stop> {
        let bytes = self.bytes.get(self.at..self.at + N).ok_or(Stop::End)?;
        self.at += N;
        bytes.try_into().map_err(|_| Stop::End)
    }

    /// A little-endian number of up to four bytes.
    pub fn number(&mut self, size: u8) -> Result<u32, Stop> {
        (0..size).try_fold(0, |value, index| Ok(value | u32::from(self.byte()?) << (8 * index)))
    }

    /// Seven bits a byte, lowest first, while the top bit is set and for at most `limit` bytes.
    pub fn varint(&mut self, limit: u32) -> Result<u32, Stop> {
        self.low_bits(0, 7 * limit).map(|value| value as u32)
    }

    /// Replaces as many low bits of `previous` as a varint of at most `width` bits supplies. The
    /// last byte that fits has no continuation bit, and may hold eight bits.
    #[inline(always)]
    pub fn low_bits(&mut self, previous: u64, width: u32) -> Result<u64, Stop> {
        let (mut value, mut shift) = (0, 0);
        while width - shift > 8 {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            shift += 7;
            if byte < 0x80 {
                return Ok(previous >> shift << shift | value);
            }
        }
        Ok((value | u64::from(self.byte()?) << shift) & u64::MAX >> (64 - width))
    }

    /// The rest of a sync packet, after its first zero. Padding may add more zeros.
    pub fn sync(&mut self, sync: &[u8]) -> Result<(), Stop> {
        let start = self.at - 1;
        while self.byte()? == 0 {}
        if self.bytes[start..self.at].ends_with(sync) { Ok(()) } else { Err(Stop::Invalid) }
    }
}

/// The packets of one trace unit with their offsets, from its first sync on.
#[derive(Clone, Debug)]
pub struct Packets<'a, P> {
    pub parser: P,
    pub input: Input<'a>,
    /// The parser as it was before any packet, to start again with.
    uncommitted: P,
}

impl<'a, P: Parser> Packets<'a, P> {
    pub fn new(parser: P, bytes: &'a [u8]) -> Self {
        let at = find_sync(P::SYNC, bytes, 0).unwrap_or(bytes.len());
        Self { uncommitted: parser.clone(), parser, input: Input { bytes, at } }
    }

    #[cold]
    fn resync(&mut self, from: usize) {
        let bytes = self.input.bytes;
        self.input.at = find_sync(P::SYNC, bytes, from).unwrap_or(bytes.len());
        self.parser = self.uncommitted.clone();
    }
}

impl<P: Parser> Iterator for Packets<'_, P> {
    type Item = (usize, Result<P::Packet, BadPacket>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let offset = self.input.at;
        let header = self.input.byte().ok()?;
        match self.parser.parse(header, &mut self.input) {
            Ok(packet) => Some((offset, Ok(packet))),
            Err(Stop::End) => {
                self.input.at = self.input.bytes.len();
                None
            }
            Err(Stop::Invalid) => {
                // The sync may have begun inside what was misread as the packet before.
                self.resync((offset + 1).saturating_sub(P::SYNC.len()));
                Some((offset, Err(BadPacket { header })))
            }
        }
    }
}

/// The offset of the first sync packet that starts at `from` or later.
pub fn find_sync(sync: &[u8], bytes: &[u8], from: usize) -> Option<usize> {
    memchr::memmem::find(bytes.get(from..)?, sync).map(|offset| from + offset)
}

/// Whether each of some instructions was executed (E, a one) or not (N), oldest in the highest bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Atoms {
    pub bits: u32,
    pub count: u32,
}

impl Atoms {
    pub const NONE: Self = Self { bits: 0, count: 0 };

    /// From letters, oldest first.
    pub const fn of(letters: &str) -> Self {
        let (mut atoms, letters) = (Self::NONE, letters.as_bytes());
        while (atoms.count as usize) < letters.len() {
            atoms = atoms.then(letters[atoms.count as usize] == b'E');
        }
        atoms
    }

    pub const fn executed(count: u32) -> Self {
        Self { bits: (1 << count) - 1, count }
    }

    pub const fn then(self, is_executed: bool) -> Self {
        Self { bits: self.bits << 1 | is_executed as u32, count: self.count + 1 }
    }

    /// The oldest `count` atoms, and the others.
    pub const fn split(self, count: u32) -> (Self, Self) {
        let rest = self.count - count;
        let newest = Self { bits: self.bits & ((1 << rest) - 1), count: rest };
        (Self { bits: self.bits >> rest, count }, newest)
    }
}

impl fmt::Display for Atoms {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let letter = |bit: u32| if self.bits >> bit & 1 == 1 { "E" } else { "N" };
        (0..self.count).rev().try_for_each(|bit| f.write_str(letter(bit)))
    }
}

/// Prints ` NAME=VALUE` for a field that a packet may leave out.
pub struct Field<T>(pub &'static str, pub Option<T>);

impl<T: fmt::Display> fmt::Display for Field<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.1.as_ref().map_or(Ok(()), |value| write!(f, " {}={value}", self.0))
    }
}

/// Prints ` NAME` for a flag that is set.
pub struct Flag(pub &'static str, pub bool);

impl fmt::Display for Flag {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.1 { write!(f, " {}", self.0) } else { Ok(()) }
    }
}
