//! One record, and the fields whose presence its event decides.

use crate::Endianness::{self, LittleEndian};
use crate::{Attr, AttrFlags, Cursor, Error, Header, ReadFormat, Result, SampleFormat as F, kind};

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// One of [`kind`].
    pub kind: u32,
    pub misc: u16,
    /// Where the record is in its file, or the compressed record that holds it.
    pub offset: u64,
    /// What follows the 8-byte header, sample id included.
    pub body: &'a [u8],
    pub header: &'a Header,
}

/// Who caused a record, when and where.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SampleId {
    pub pid: Option<i32>,
    pub tid: Option<i32>,
    pub time: Option<u64>,
    pub id: Option<u64>,
    pub cpu: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample<'a> {
    pub id: SampleId,
    pub ip: Option<u64>,
    pub period: Option<u64>,
    /// Addresses and `PERF_CONTEXT_*` markers: read them with [`Cursor::words`].
    pub callchain: &'a [u8],
    /// A tracepoint's fields: find them with [`tracing`](crate::tracing).
    pub raw: &'a [u8],
    /// The fields after those.
    pub rest: &'a [u8],
}

impl<'a> Sample<'a> {
    /// The user registers, and the top of the user stack, of a 64-bit task.
    pub fn user_state(&self, attr: &Attr, endian: Endianness) -> Option<(Cursor<'a>, &'a [u8])> {
        const ABI_64: u64 = 2;
        let wanted = F::REGS_USER | F::STACK_USER;
        let mut rest = Cursor::new(self.rest, endian);
        if attr.sample_format & (wanted | F::BRANCH_STACK) != wanted || rest.u64()? != ABI_64 {
            return None;
        }
        let registers =
            Cursor::new(rest.take(8 * u64::from(attr.user_registers.count_ones()))?, endian);
        let room = rest.u64()?;
        let stack = rest.take(room)?;
        Some((registers, stack.get(..usize::try_from(rest.u64()?).ok()?)?))
    }
}

impl<'a> Record<'a> {
    /// The record's event, as an index in [`Header::attrs`]. `None` for perf's own records and
    /// for samples of an event that the file does not list.
    #[inline]
    pub fn attr_index(&self) -> Option<usize> {
        self.header.attr_of_record(self.kind, self.body)
    }

    pub fn attr(&self) -> Option<&'a Attr> {
        self.header.attrs().get(self.attr_index()?)
    }

    /// All `None` for a record that has none.
    pub fn sample_id(&self) -> Result<SampleId> {
        match self.attr() {
            Some(attr) if self.kind == kind::SAMPLE => Ok(self.sample(attr)?.id),
            Some(attr) if attr.flags.contains(AttrFlags::SAMPLE_ID_ALL) => {
                self.trailing_id(attr).ok_or(self.damaged("sample id"))
            }
            _ => Ok(SampleId::default()),
        }
    }

    /// Reads a `SAMPLE` record of the event `attr`.
    #[inline(always)]
    pub fn sample(&self, attr: &Attr) -> Result<Sample<'a>> {
        const USUAL: F = F::IDENTIFIER
            .union(F::IP)
            .union(F::TID)
            .union(F::TIME)
            .union(F::CPU)
            .union(F::PERIOD)
            .union(F::RAW);
        let sample = match (self.header.endian, attr.sample_format) {
            // With these as constants, most of the parser falls away.
            (LittleEndian, USUAL) => read_sample(Cursor::new(self.body, LittleEndian), USUAL, attr),
            (_, format) => read_sample(self.header.cursor(self.body), format, attr),
        };
        sample.ok_or_else(|| self.damaged("sample"))
    }

    pub fn damaged(&self, what: &'static str) -> Error {
        Error::Damaged { offset: self.offset, what }
    }

    fn trailing_id(&self, attr: &Attr) -> Option<SampleId> {
        let size = attr.size_of(F::TID | F::TIME | F::ID | F::STREAM_ID | F::CPU | F::IDENTIFIER);
        let mut cursor = self.header.cursor(&self.body[self.body.len().checked_sub(size)?..]);
        let mut id = SampleId::default();
        read_id(&mut cursor, attr.sample_format - F::ADDR, &mut id)?;
        if attr.sample_format.contains(F::IDENTIFIER) {
            id.id = Some(cursor.u64()?);
        }
        Some(id)
    }
}

/// The fields that samples and other records have in the same order.
#[inline(always)]
fn read_id(cursor: &mut Cursor, format: F, id: &mut SampleId) -> Option<()> {
    if format.contains(F::TID) {
        (id.pid, id.tid) = (Some(cursor.i32()?), Some(cursor.i32()?));
    }
    if format.contains(F::TIME) {
        id.time = Some(cursor.u64()?);
    }
    if format.contains(F::ADDR) {
        cursor.u64()?;
    }
    if format.contains(F::ID) {
        id.id = Some(cursor.u64()?);
    }
    if format.contains(F::STREAM_ID) {
        cursor.u64()?;
    }
    if format.contains(F::CPU) {
        id.cpu = Some(cursor.u32()?);
        cursor.u32()?;
    }
    Some(())
}

#[inline(always)]
fn read_sample<'a>(mut cursor: Cursor<'a>, format: F, attr: &Attr) -> Option<Sample<'a>> {
    let mut sample = Sample::default();
    if format.contains(F::IDENTIFIER) {
        sample.id.id = Some(cursor.u64()?);
    }
    if format.contains(F::IP) {
        sample.ip = Some(cursor.u64()?);
    }
    read_id(&mut cursor, format, &mut sample.id)?;
    if format.contains(F::PERIOD) {
        sample.period = Some(cursor.u64()?);
    }
    if format.contains(F::READ) {
        skip_counters(&mut cursor, attr.read_format)?;
    }
    if format.contains(F::CALLCHAIN) {
        let depth = cursor.u64()?;
        sample.callchain = cursor.take(depth.checked_mul(8)?)?;
    }
    if format.contains(F::RAW) {
        let size = cursor.u32()?;
        sample.raw = cursor.take(size.into())?;
    }
    sample.rest = cursor.rest();
    Some(sample)
}

fn skip_counters(cursor: &mut Cursor, format: ReadFormat) -> Option<()> {
    const LOST: ReadFormat = ReadFormat::from_bits_retain(1 << 4);
    let words = |fields: ReadFormat| u64::from((format & fields).bits().count_ones());
    let counters = if format.contains(ReadFormat::GROUP) { cursor.u64()? } else { 1 };
    cursor.take(8 * words(ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING))?;
    cursor.take(counters.checked_mul(8 + 8 * words(ReadFormat::ID | LOST))?).map(drop)
}
