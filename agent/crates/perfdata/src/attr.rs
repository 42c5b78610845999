//! `perf_event_attr`: what an event counts and what its records hold.

use crate::bytes::Put;
use crate::constants::PERF_TYPE_TRACEPOINT;
use crate::{AttrFlags, Cursor, Endianness, ReadFormat, SampleFormat};

/// The size that is written. Any size from the first version's 64 bytes up is read.
pub(crate) const SIZE: usize = 128;

/// One event of a recording.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attr {
    /// `type`: a `PERF_TYPE_*` or a PMU's number.
    pub pmu: u32,
    pub config: u64,
    pub config1: u64,
    pub config2: u64,
    pub config3: u64,
    pub sample_period: u64,
    pub sample_format: SampleFormat,
    pub read_format: ReadFormat,
    pub flags: AttrFlags,
    /// Holds only with [`AttrFlags::USE_CLOCKID`].
    pub clockid: i32,
    /// A bit for each user register that samples have.
    pub user_registers: u64,
    /// The ids by which records refer to this event.
    pub ids: Vec<u64>,
    /// Escaped. Empty if the file has none.
    pub name: String,
}

impl Attr {
    /// An event whose records all carry its id, the task, the time and the CPU.
    pub fn new(name: &str, pmu: u32, config: u64, ids: Vec<u64>) -> Self {
        use SampleFormat as F;
        Self {
            pmu,
            config,
            config1: 0,
            config2: 0,
            config3: 0,
            sample_period: 1,
            sample_format: F::IDENTIFIER | F::IP | F::TID | F::TIME | F::CPU,
            read_format: ReadFormat::ID,
            flags: AttrFlags::SAMPLE_ID_ALL,
            clockid: 0,
            user_registers: 0,
            ids,
            name: name.to_owned(),
        }
    }

    /// The number of the tracepoint that this event records.
    pub fn tracepoint(&self) -> Option<u64> {
        (self.pmu == PERF_TYPE_TRACEPOINT).then_some(self.config)
    }

    /// Whether the kernel recorded only some occurrences of this tracepoint. It ignores a fixed
    /// period if each sample carries its own.
    pub fn is_sampled(&self) -> bool {
        self.flags.contains(AttrFlags::FREQ)
            || self.sample_period > 1 && !self.sample_format.contains(SampleFormat::PERIOD)
    }

    pub(crate) fn parse(bytes: &[u8], endian: Endianness) -> Option<Self> {
        bytes.get(..64)?;
        let word = |at: usize| Cursor::new(bytes.get(at..)?, endian).u64();
        let half = |at: usize| Cursor::new(bytes.get(at..)?, endian).u32();
        let flags = match endian {
            Endianness::LittleEndian => word(40)?,
            // Big-endian compilers fill a bit field from the top.
            Endianness::BigEndian => word(40)?.reverse_bits(),
        };
        Some(Self {
            pmu: half(0)?,
            config: word(8)?,
            config1: word(56)?,
            config2: word(64).unwrap_or(0),
            config3: word(128).unwrap_or(0),
            sample_period: word(16)?,
            sample_format: SampleFormat::from_bits_retain(word(24)?),
            read_format: ReadFormat::from_bits_retain(word(32)?),
            flags: AttrFlags::from_bits_retain(flags),
            clockid: half(92).unwrap_or(0) as i32,
            user_registers: word(80).unwrap_or(0),
            ids: Vec::new(),
            name: String::new(),
        })
    }

    pub(crate) fn encode(&self, size: usize, out: &mut Vec<u8>) {
        let end = out.len() + size;
        out.u32(self.pmu).u32(size as u32).u64(self.config).u64(self.sample_period);
        out.words(&[self.sample_format.bits(), self.read_format.bits(), self.flags.bits()]);
        out.words(&[0, self.config1, self.config2, 0, self.user_registers])
            .u32(0)
            .u32(self.clockid as u32);
        out.words(&[0, 0, 0, 0, self.config3]).resize(end, 0);
    }

    /// The bytes that those of `fields` take which this event's records have.
    #[inline]
    pub(crate) fn size_of(&self, fields: SampleFormat) -> usize {
        (self.sample_format & fields).bits().count_ones() as usize * 8
    }

    /// Where the id is: from the start of a sample, and from the end of any other record.
    pub(crate) fn id_offsets(&self) -> Option<(usize, usize)> {
        use SampleFormat as F;
        if self.sample_format.contains(F::IDENTIFIER) {
            return Some((0, 8));
        }
        self.sample_format.contains(F::ID).then(|| {
            let before = self.size_of(F::IP | F::TID | F::TIME | F::ADDR);
            (before, self.size_of(F::ID | F::STREAM_ID | F::CPU))
        })
    }
}
