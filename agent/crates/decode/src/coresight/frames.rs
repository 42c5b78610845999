//! Takes apart the 16-byte frames in which a sink stores the trace of several units.
//!
//! Byte 15 holds one bit for each even byte. An even byte is either a new trace id (low bit set;
//! its extra bit says that the next byte is still the old id's) or data (its extra bit is the low
//! bit). Odd bytes are data. No frame holds the id 0x7f, so the words 0x7fffffff and 0x7fff can
//! stand outside of frames.

const FRAME: usize = 16;
const FULL_SYNC: &[u8] = b"\xff\xff\xff\x7f";
const BARRIER: [u8; FRAME] = 0x7fffffff_7fffffff_7fffffff_7fffffff_u128.to_le_bytes();
const HALF_SYNC: &[u8] = b"\xff\x7f";
/// The low bit of each even byte.
const ID_BITS: u128 = 0x0001_0001_0001_0001_0001_0001_0001_0001;

/// The low bits that a frame's last byte supplies to its even bytes.
static LOW_BITS: [u128; 256] = {
    let mut table = [0; 256];
    let mut extra = 1;
    while extra < table.len() {
        table[extra] = table[extra >> 1] << 16 | (extra & 1) as u128;
        extra += 1;
    }
    table
};

/// Where frames were captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// A sink's memory: aligned frames. A frame of full syncs is the kernel's barrier, after which
    /// the trace does not continue what came before.
    Memory,
    /// A trace port: frames begin after the first full sync, and syncs are padding.
    Port,
    /// A port, as a DSTREAM probe stores it: the last 8 of each 512 bytes are the probe's own.
    Dstream,
}

impl Framing {
    /// Tells a port from memory by the `start` of a capture, as only a port has syncs that make no
    /// barrier.
    pub fn of(start: &[u8]) -> Self {
        let has_sync = |frame: &[u8]| frame.windows(4).any(|word| word == FULL_SYNC);
        let is_port = start.chunks_exact(FRAME).any(|frame| frame != BARRIER && has_sync(frame));
        if is_port { Self::Port } else { Self::Memory }
    }
}

/// Takes what frames hold.
pub trait Receiver {
    /// The low `count` bytes of `data`, which may be none.
    fn bytes(&mut self, id: u8, data: u128, count: usize);
    fn barrier(&mut self);
}

/// What is in some frames, without the bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameSummary {
    /// One bit for each id that has bytes.
    pub ids: u128,
    pub has_barrier: bool,
}

impl Receiver for FrameSummary {
    #[inline(always)]
    fn bytes(&mut self, id: u8, _: u128, count: usize) {
        self.ids |= u128::from(count > 0) << (id & 0x7f);
    }

    fn barrier(&mut self) {
        self.has_barrier = true;
    }
}

/// What some frames held for one trace id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IdBytes {
    pub bytes: Vec<u8>,
    /// The offsets in `bytes` at which barriers stood, each once.
    pub barriers: Vec<usize>,
}

/// By trace id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BytesById(pub Box<[IdBytes; 128]>);

impl Default for BytesById {
    fn default() -> Self {
        Self(Box::new(std::array::from_fn(|_| IdBytes::default())))
    }
}

impl Receiver for BytesById {
    #[inline(always)]
    fn bytes(&mut self, id: u8, data: u128, count: usize) {
        // One copy of constant size is much cheaper than one of each run's own size.
        let bytes = &mut self.0[usize::from(id & 0x7f)].bytes;
        bytes.extend_from_slice(&data.to_le_bytes());
        bytes.truncate(bytes.len() - FRAME + count);
    }

    #[cold]
    fn barrier(&mut self) {
        for IdBytes { bytes, barriers } in self.0.iter_mut() {
            if barriers.last() != Some(&bytes.len()) {
                barriers.push(bytes.len());
            }
        }
    }
}

/// Takes frames in pieces of any size.
#[derive(Clone, Debug)]
pub struct Deformatter {
    framing: Framing,
    /// 0, the id of padding, until the first is known.
    id: u8,
    is_aligned: bool,
    offset: u64,
    /// The start of a frame or sync that the last piece ended in.
    partial: Vec<u8>,
}

impl Deformatter {
    pub fn new(framing: Framing) -> Self {
        let is_aligned = framing == Framing::Memory;
        Self { framing, id: 0, is_aligned, offset: 0, partial: Vec::new() }
    }

    pub fn push(&mut self, input: &[u8], out: &mut impl Receiver) {
        if self.framing == Framing::Memory {
            return self.push_aligned(input, out);
        }
        for &byte in input {
            if self.framing == Framing::Port || self.offset % 512 < 504 {
                self.push_port_byte(byte, out);
            }
            self.offset += 1;
        }
    }

    fn push_aligned(&mut self, input: &[u8], out: &mut impl Receiver) {
        let missing = (FRAME - self.partial.len()) % FRAME;
        let (head, input) = input.split_at(missing.min(input.len()));
        self.partial.extend(head);
        self.flush(out);
        let (frames, rest) = input.as_chunks();
        for frame in frames {
            self.frame(frame, out);
        }
        self.partial.extend(rest);
    }

    fn flush(&mut self, out: &mut impl Receiver) {
        if let Some(&frame) = self.partial.first_chunk() {
            self.partial.clear();
            self.frame(&frame, out);
        }
    }

    fn push_port_byte(&mut self, byte: u8, out: &mut impl Receiver) {
        self.partial.push(byte);
        let length = self.partial.len();
        if self.partial.ends_with(FULL_SYNC) {
            self.partial.clear();
            self.is_aligned = true;
        } else if !self.is_aligned {
            self.partial.drain(..length.saturating_sub(FULL_SYNC.len()));
        } else if length.is_multiple_of(2) && self.partial.ends_with(HALF_SYNC) {
            self.partial.truncate(length - 2);
        } else {
            self.flush(out);
        }
    }

    #[inline(always)]
    fn frame(&mut self, frame: &[u8; FRAME], out: &mut impl Receiver) {
        if *frame == BARRIER {
            self.id = 0;
            return out.barrier();
        }
        let word = u128::from_le_bytes(*frame);
        let data = word | LOW_BITS[usize::from(frame[15])];
        let (mut ids, mut from) = (word & ID_BITS, 0);
        while ids != 0 {
            let at = ids.trailing_zeros() as usize / 8;
            ids &= ids - 1;
            out.bytes(self.id, data >> (8 * from), at - from);
            from = at + 1;
            if frame[15] >> (at / 2) & 1 == 1 && from < 15 {
                out.bytes(self.id, data >> (8 * from), 1);
                from += 1;
            }
            self.id = frame[at] >> 1;
        }
        out.bytes(self.id, data >> (8 * from), 15 - from);
    }
}
