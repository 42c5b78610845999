//! Bytes to packets.

pub(super) const PSB: [u8; 16] =
    *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
/// No packet is longer.
pub(super) const LONGEST: usize = PSB.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Pad,
    /// Branch decisions, oldest highest, behind a leading 1.
    Tnt(u64),
    Tip(Ip),
    TipPge(Ip),
    TipPgd(Ip),
    Fup(Ip),
    /// `bits` is 16, 32 or 64.
    ModeExec {
        bits: u8,
        interrupts: bool,
    },
    ModeTsx {
        in_transaction: bool,
        is_abort: bool,
    },
    Pip {
        cr3: u64,
        is_guest: bool,
    },
    Vmcs(u64),
    Psb,
    PsbEnd,
    Ovf,
    TraceStop,
    Tsc(u64),
    Tma {
        crystal: u16,
        fast: u16,
    },
    Mtc(u8),
    Cyc(u64),
    Cbr(u8),
    Mnt(u64),
    Ptw {
        payload: u64,
        has_fup: bool,
    },
    ExStop {
        has_fup: bool,
    },
    Mwait {
        hints: u32,
        extensions: u32,
    },
    Pwre(u16),
    Pwrx(u64),
    Bbp {
        kind: u8,
        item_len: u8,
    },
    Bip {
        id: u8,
        value: u64,
    },
    Bep {
        has_fup: bool,
    },
    Cfe {
        kind: u8,
        vector: u8,
        has_fup: bool,
    },
    Evd {
        kind: u8,
        payload: u64,
    },
    Trig {
        has_fup: bool,
        triggers: u8,
    },
}

/// An address, as the bits that differ from the last one sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ip {
    /// The packet's IPBytes field.
    pub form: u8,
    pub bits: u64,
}

/// By form: the payload's length, and the bits that it gives. Forms 5 and 7 are reserved.
const IP_LEN: u64 = u64::from_le_bytes([0, 2, 4, 6, 6, 0, 8, 0]);
const IP_MASK: [u64; 8] = [0, 0xffff, 0xffff_ffff, !0 >> 16, !0 >> 16, 0, !0, 0];

impl Ip {
    /// Reads the payload of the packet that starts with `header`, and gives the packet's length.
    #[inline(always)]
    pub(super) fn read(header: u8, payload: u64) -> Option<(Self, usize)> {
        let form = header >> 5;
        let ip = Self { form, bits: payload & IP_MASK[usize::from(form)] };
        (form | 2 != 7).then_some((ip, 1 + usize::from((IP_LEN >> (8 * form)) as u8)))
    }

    /// `None` when the address is suppressed.
    #[inline(always)]
    pub fn expand(self, last: u64) -> Option<u64> {
        let merged = last & !IP_MASK[usize::from(self.form & 7)] | self.bits;
        let extended = ((self.bits << 16) as i64 >> 16) as u64;
        (self.form != 0).then_some(std::hint::select_unpredictable(
            self.form == 3,
            extended,
            merged,
        ))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// More bytes are needed to tell.
    Incomplete,
    Invalid,
}

/// Holds the one thing on which a packet's meaning depends: whether a PEBS block is open.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parser {
    item_len: u8,
}

/// The little-endian number of `len` bytes at `start`.
#[inline(always)]
fn field(bytes: &[u8; LONGEST], start: usize, len: usize) -> u64 {
    (u128::from_le_bytes(*bytes) >> (8 * start)) as u64 & (!0 >> (64 - 8 * len))
}

impl Parser {
    /// The packet at the start of `bytes`, and its length.
    #[inline(always)]
    pub fn parse(&mut self, bytes: &[u8]) -> Result<(Packet, usize), Fault> {
        match bytes.first_chunk() {
            Some(window) => self.parse_window(window).ok_or(Fault::Invalid),
            None => self.parse_last(bytes),
        }
    }

    /// Calls `visit` with each packet until one is cut or invalid, and says how many bytes they took.
    #[inline(always)]
    pub fn for_each(&mut self, bytes: &[u8], mut visit: impl FnMut(Packet)) -> usize {
        let mut rest = bytes;
        loop {
            // These two are nineteen packets in twenty.
            while let Some(window) = rest.first_chunk::<LONGEST>().filter(|_| !self.is_in_block()) {
                let word = field(window, 0, 8);
                let count = leading_short_tnts(word);
                window[..count]
                    .iter()
                    .for_each(|header| visit(Packet::Tnt(u64::from(header >> 1))));
                let header = (word >> (8 * (count & 7))) as u8;
                let payload =
                    window[(count & 7) + 1..].first_chunk().map_or(0, |it| u64::from_le_bytes(*it));
                let tip = if is_tip(header) { Ip::read(header, payload) } else { None };
                match tip {
                    _ if count == 8 => rest = &rest[count..],
                    Some((ip, len)) => {
                        visit(Packet::Tip(ip));
                        rest = &rest[count + len..];
                    }
                    None => {
                        rest = &rest[count..];
                        break;
                    }
                }
            }
            let Ok((packet, len)) = self.parse(rest) else { return bytes.len() - rest.len() };
            visit(packet);
            rest = &rest[len..];
        }
    }

    /// Near the end, a packet stands if it fits and comes out the same whatever follows.
    #[cold]
    fn parse_last(&mut self, bytes: &[u8]) -> Result<(Packet, usize), Fault> {
        let with = |filler: u8| {
            let (mut parser, mut window) = (*self, [filler; LONGEST]);
            window[..bytes.len()].copy_from_slice(bytes);
            (parser.parse_window(&window), parser)
        };
        let could_be_valid = PSB.starts_with(bytes) || bytes == [0x02, 0xc3];
        match (with(0), with(OVF[1]).0) {
            ((Some(packet), parser), other) if packet.1 <= bytes.len() && other == Some(packet) => {
                *self = parser;
                Ok(packet)
            }
            ((None, _), None) if !could_be_valid => Err(Fault::Invalid),
            _ => Err(Fault::Incomplete),
        }
    }

    pub(super) fn is_in_block(&self) -> bool {
        self.item_len != 0
    }

    #[inline(always)]
    fn parse_window(&mut self, bytes: &[u8; LONGEST]) -> Option<(Packet, usize)> {
        if self.is_in_block() {
            return self.parse_in_block(bytes);
        }
        let parsed = plain(bytes)?;
        if let (Packet::Bbp { item_len, .. }, _) = parsed {
            self.item_len = item_len;
        }
        Some(parsed)
    }

    #[cold]
    fn parse_in_block(&mut self, bytes: &[u8; LONGEST]) -> Option<(Packet, usize)> {
        use Packet::*;
        // Outside a block this would be a TNT.
        if bytes[0] & 7 == 4 {
            let len = usize::from(self.item_len);
            return Some((Bip { id: bytes[0] >> 3, value: field(bytes, 1, len) }, 1 + len));
        }
        let (packet, len) = plain(bytes)?;
        self.item_len = match packet {
            Bbp { item_len, .. } => item_len,
            Pad | Tsc(_) | Tma { .. } | Mtc(_) | Cyc(_) | Cbr(_) | Mnt(_) | Fup(_) => self.item_len,
            ExStop { .. } | Pwre(_) | Pwrx(_) => self.item_len,
            _ => 0,
        };
        Some((packet, len))
    }
}

#[inline(always)]
pub(super) fn is_short_tnt(header: u8) -> bool {
    header & 1 == 0 && header > 2
}

/// How many of the eight bytes of `word`, from the lowest, are TNT packets.
#[inline(always)]
fn leading_short_tnts(word: u64) -> usize {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // A byte below 3 borrows, which can only mark bytes after the first that is marked.
    let is_small = word.wrapping_sub(3 * ONES) & !word & (ONES << 7);
    ((word & ONES | is_small).trailing_zeros() / 8) as usize
}

#[inline(always)]
pub(super) fn is_tip(header: u8) -> bool {
    header & 0x1f == 0x0d
}

#[inline(always)]
fn plain(bytes: &[u8; LONGEST]) -> Option<(Packet, usize)> {
    let header = bytes[0];
    if is_short_tnt(header) {
        return Some((Packet::Tnt(u64::from(header >> 1)), 1));
    }
    let ip = |packet: fn(Ip) -> Packet| {
        Ip::read(header, field(bytes, 1, 8)).map(|(ip, len)| (packet(ip), len))
    };
    match header {
        _ if is_tip(header) => ip(Packet::Tip),
        0x00 => Some((Packet::Pad, 1)),
        0x59 => Some((Packet::Mtc(bytes[1]), 2)),
        _ if header & 3 == 3 => cycles(bytes).map(|(count, len)| (Packet::Cyc(count), len)),
        0x02 => extended(bytes),
        0x19 => Some((Packet::Tsc(field(bytes, 1, 7)), 8)),
        0x99 => Some((mode(bytes[1])?, 2)),
        0xd9 => {
            let has_count = bytes[1] & 0x40 != 0;
            let packet = Packet::Trig { has_fup: bytes[1] & 0x80 != 0, triggers: bytes[2] };
            Some((packet, if has_count { 5 } else { 3 }))
        }
        _ if header & 0x1f == 0x11 => ip(Packet::TipPge),
        _ if header & 0x1f == 0x01 => ip(Packet::TipPgd),
        _ if header & 0x1f == 0x1d => ip(Packet::Fup),
        _ => None,
    }
}

const OVF: [u8; 2] = [0x02, 0xf3];

/// A CYC packet's count and length.
#[inline(always)]
pub(super) fn cycles(bytes: &[u8; LONGEST]) -> Option<(u64, usize)> {
    let mut count = u64::from(bytes[0] >> 3);
    // SKD007. Read otherwise, these bytes would be two CYCs in a row, which no CPU sends.
    if bytes[0] & 4 == 0 || bytes[1..3] == OVF {
        return Some((count, 1));
    }
    for (index, byte) in bytes[1..10].iter().enumerate() {
        count |= u64::from(byte >> 1) << (5 + 7 * index);
        if byte & 1 == 0 {
            return Some((count, 2 + index));
        }
    }
    None
}

fn mode(byte: u8) -> Option<Packet> {
    match (byte >> 5, byte & 3) {
        (_, 3) => None,
        (0, width) => Some(Packet::ModeExec {
            bits: [16, 64, 32][usize::from(width)],
            interrupts: byte & 4 != 0,
        }),
        (1, state) => Some(Packet::ModeTsx { in_transaction: state == 1, is_abort: state == 2 }),
        _ => None,
    }
}

#[inline(never)]
fn extended(bytes: &[u8; LONGEST]) -> Option<(Packet, usize)> {
    use Packet::*;
    let payload = |len| field(bytes, 2, len);
    let has_fup = bytes[1] & 0x80 != 0;
    Some(match bytes[1] {
        0xa3 => (Tnt(payload(6).max(1)), 8),
        0x43 => (Pip { cr3: payload(6) >> 1 << 5, is_guest: bytes[2] & 1 != 0 }, 8),
        0xc8 => (Vmcs(payload(5) << 12), 7),
        0x82 if *bytes == PSB => (Psb, 16),
        0x23 => (PsbEnd, 2),
        0xf3 => (Ovf, 2),
        0x83 => (TraceStop, 2),
        0x73 => (Tma { crystal: payload(2) as u16, fast: field(bytes, 5, 2) as u16 & 0x1ff }, 7),
        0x03 => (Cbr(bytes[2]), 4),
        0xc3 if bytes[2] == 0x88 => (Mnt(field(bytes, 3, 8)), 11),
        0x12 | 0x92 => (Ptw { payload: payload(4), has_fup }, 6),
        0x32 | 0xb2 => (Ptw { payload: payload(8), has_fup }, 10),
        0x62 | 0xe2 => (ExStop { has_fup }, 2),
        0xc2 => (Mwait { hints: payload(4) as u32, extensions: field(bytes, 6, 4) as u32 }, 10),
        0x22 => (Pwre(payload(2) as u16), 4),
        0xa2 => (Pwrx(payload(5)), 7),
        0x63 => (Bbp { kind: bytes[2] & 0x1f, item_len: 8 >> (bytes[2] >> 7) }, 3),
        0x33 | 0xb3 => (Bep { has_fup }, 2),
        0x13 => (Cfe { kind: bytes[2] & 0x1f, vector: bytes[3], has_fup: bytes[2] >> 7 != 0 }, 4),
        0x53 => (Evd { kind: bytes[2] & 0x3f, payload: field(bytes, 3, 8) }, 11),
        _ => return None,
    })
}
