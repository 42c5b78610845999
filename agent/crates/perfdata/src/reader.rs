//! Splits a recording into records.

use std::fs::File;
use std::mem;
use std::ops::Range;
use std::path::PathBuf;

use crate::header::Cut;
use crate::inflate::Inflater;
use crate::window::{Input, Source};
use crate::{Cursor, Endianness, Error, Feature, Header, Record, Result, kind};

/// Gives a recording's records in file order. See [`Reader::open`].
pub struct Reader<'a> {
    header: Header,
    input: Input<'a>,
    inflater: Option<Inflater>,
    /// The unread bytes of an AUXTRACE payload.
    payload: u64,
    /// Where the file ends, if that is too early.
    cut: Option<(Cut, u64)>,
    /// The further files of the directory format, last first.
    parts: Vec<PathBuf>,
    finished_bytes: u64,
    total_bytes: Option<u64>,
}

/// The header of a record.
#[derive(Clone, Copy)]
struct RecordHeader {
    kind: u32,
    misc: u16,
    size: usize,
}

impl RecordHeader {
    /// `None` unless `bytes` holds the whole record.
    #[inline]
    fn parse(bytes: &[u8], endian: Endianness) -> Option<Self> {
        let mut cursor = Cursor::new(bytes, endian);
        let head = Self { kind: cursor.u32()?, misc: cursor.u16()?, size: cursor.u16()?.into() };
        (head.size <= bytes.len()).then_some(head)
    }

    fn checked(self, offset: u64) -> Result<Self> {
        if self.size < 8 { Err(Error::Damaged { offset, what: "record size" }) } else { Ok(self) }
    }
}

impl<'a> Reader<'a> {
    pub(crate) fn for_file(
        input: Input<'a>,
        header: Header,
        length: u64,
        cut: Option<Cut>,
    ) -> Self {
        Self {
            header,
            input,
            inflater: None,
            payload: 0,
            cut: cut.map(|cut| (cut, length)),
            parts: Vec::new(),
            finished_bytes: 0,
            total_bytes: Some(length),
        }
    }

    pub(crate) fn for_pipe(
        input: Input<'a>,
        endian: Endianness,
        size: Option<u64>,
    ) -> Result<Self> {
        let reader = Self::for_file(input, Header::new(endian), 0, None);
        let mut reader = Self { total_bytes: size, ..reader };
        while let Some(head) = reader.peek()?
            && reader.read_header_record(head)?
        {}
        Ok(reader)
    }

    /// simpleperf keeps the tracepoints' formats in a file's first record, not in a feature.
    pub(crate) fn read_leading_formats(&mut self) -> Result<()> {
        // A fault in any other record is reported when that record is read.
        if let Ok(Some(head)) = self.peek()
            && head.kind == kind::HEADER_TRACING_DATA
        {
            self.read_header_record(head)?;
        }
        Ok(())
    }

    pub(crate) fn add_parts(&mut self, parts: Vec<PathBuf>) -> Result<()> {
        for part in parts.into_iter().rev() {
            *self.total_bytes.get_or_insert(0) += part.metadata()?.len();
            self.parts.push(part);
        }
        Ok(())
    }

    /// In the pipe format this can grow as records are read: build ids come late.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Whether the records come from several files, which `FINISHED_ROUND` does not order.
    pub fn has_parts(&self) -> bool {
        self.header.feature(Feature::DIR_FORMAT).is_some()
    }

    /// The bytes read so far, and the recording's size if that is known.
    pub fn progress(&self) -> (u64, Option<u64>) {
        (self.finished_bytes + self.input.offset(), self.total_bytes)
    }

    /// The next record. A recording that was cut short ends with [`Error::Truncated`], not `None`.
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>> {
        let Some((head, is_inflated)) = self.find_record()? else { return Ok(None) };
        let (offset, window) = match &mut self.inflater {
            Some(inflater) if is_inflated => (inflater.offset, &mut inflater.window),
            _ => (self.input.offset(), &mut self.input.window),
        };
        let Range { start, end } = window.consume(head.size);
        let body = &window.buffer[start + 8..end];
        Ok(Some(Record { kind: head.kind, misc: head.misc, offset, body, header: &self.header }))
    }

    /// Visits the kernel's records that are next and already in memory, which may be none. Between
    /// calls of [`next_record`](Self::next_record), this takes most records at a fraction of the cost.
    #[inline]
    pub fn visit_buffered(&mut self, mut visit: impl FnMut(&Record) -> Result<()>) -> Result<()> {
        let header = &self.header;
        let (mut offset, is_inflated, window) = match &mut self.inflater {
            _ if self.payload > 0 => return Ok(()),
            Some(inflater) => (inflater.offset, true, &mut inflater.window),
            None => (self.input.offset(), false, &mut self.input.window),
        };
        let mut rest = window.bytes();
        let mut outcome = Ok(());
        while let Some(RecordHeader { kind: kind @ ..kind::HEADER_ATTR, misc, size: size @ 8.. }) =
            RecordHeader::parse(rest, header.endian)
        {
            let record = Record { kind, misc, offset, body: &rest[8..size], header };
            rest = &rest[size..];
            offset += if is_inflated { 0 } else { size as u64 };
            if let Err(error) = visit(&record) {
                outcome = Err(error);
                break;
            }
        }
        window.unread.start = window.unread.end - rest.len();
        outcome
    }

    /// Appends the trace that follows the AUXTRACE record just read; unread, it is skipped.
    /// What there is of a cut payload is appended before the error.
    pub fn read_payload(&mut self, trace: &mut Vec<u8>) -> Result<()> {
        let size = mem::take(&mut self.payload);
        self.pass(size, Some(trace))
    }

    /// Whether the file is cut after its last record, so that [`Error::Truncated`] costs none.
    pub fn lacks_only_features(&self) -> bool {
        matches!(self.cut, Some((Cut::Features, _)))
    }

    /// Whether bytes have arrived that no record has covered yet.
    pub fn has_buffered(&self) -> bool {
        !self.input.window.unread.is_empty()
    }

    pub fn can_rewind(&self) -> bool {
        self.total_bytes.is_some() && !self.has_parts()
    }

    /// Goes back to the first record, if it [can](Self::can_rewind).
    pub fn rewind(&mut self) -> Result<()> {
        (self.inflater, self.payload) = (None, 0);
        Ok(self.input.rewind()?)
    }

    /// Brings the next record to the front of a window, and says whether that is the inflater's.
    fn find_record(&mut self) -> Result<Option<(RecordHeader, bool)>> {
        let skipped = mem::take(&mut self.payload);
        self.pass(skipped, None)?;
        loop {
            if let Some(head) = self.peek_inflated()? {
                return Ok(Some((head, true)));
            }
            let Some(head) = self.peek()? else {
                if self.open_next_part()? {
                    continue;
                }
                return Ok(None);
            };
            if self.read_header_record(head)? {
                continue;
            }
            if head.kind == kind::AUXTRACE {
                let body = &self.input.window.bytes()[8..head.size];
                let size = self.header.cursor(body).u64();
                let offset = self.input.offset();
                self.payload = size.ok_or(Error::Damaged { offset, what: "AUXTRACE record" })?;
            }
            return Ok(Some((head, false)));
        }
    }

    fn peek(&mut self) -> Result<Option<RecordHeader>> {
        loop {
            let offset = self.input.offset();
            if let Some(head) = RecordHeader::parse(self.input.window.bytes(), self.header.endian) {
                return head.checked(offset).map(Some);
            }
            if !self.input.refill()? {
                let is_whole = self.input.window.unread.is_empty();
                return if is_whole { Ok(None) } else { Err(Error::Truncated { offset }) };
            }
        }
    }

    fn peek_inflated(&mut self) -> Result<Option<RecordHeader>> {
        let Some(inflater) = &mut self.inflater else { return Ok(None) };
        let offset = inflater.offset;
        loop {
            if let Some(head) = RecordHeader::parse(inflater.window.bytes(), self.header.endian) {
                return head.checked(offset).map(Some);
            }
            if !inflater.refill().map_err(|_| Error::Damaged { offset, what: "zstd data" })? {
                return Ok(None);
            }
        }
    }

    /// Consumes a record that only describes or wraps the others. False for any other.
    fn read_header_record(&mut self, head: RecordHeader) -> Result<bool> {
        let offset = self.input.offset();
        let damaged = |what| Error::Damaged { offset, what };
        let record = &self.input.window.bytes()[..head.size];
        let mut body = self.header.cursor(&record[8..]);
        match head.kind {
            kind::HEADER_ATTR
            | kind::HEADER_FEATURE
            | kind::HEADER_BUILD_ID
            | kind::EVENT_UPDATE => {
                self.header
                    .read_header_record(head.kind, record)
                    .ok_or(damaged("header record"))?;
            }
            kind::HEADER_TRACING_DATA => {
                let size = body.u32().ok_or(damaged("tracing data"))?;
                // perf puts the data after the record, and simpleperf inside it.
                let mut section = body.take(size.into()).unwrap_or_default().to_vec();
                self.input.window.consume(head.size);
                if section.is_empty() {
                    self.pass(size.into(), Some(&mut section))?;
                }
                self.header.set_feature(Feature::TRACING_DATA, section);
                return Ok(true);
            }
            kind::COMPRESSED | kind::COMPRESSED2 => {
                let compressed = match head.kind {
                    kind::COMPRESSED => Some(body.rest()),
                    _ => body.u64().and_then(|size| body.take(size)),
                };
                let inflater = match &mut self.inflater {
                    Some(inflater) => inflater,
                    none => none.insert(Inflater::new()?),
                };
                inflater.feed(compressed.ok_or(damaged("compressed record"))?, offset);
            }
            _ => return Ok(false),
        }
        self.input.window.consume(head.size);
        Ok(true)
    }

    fn pass(&mut self, count: u64, keep: Option<&mut Vec<u8>>) -> Result<()> {
        let is_whole = self.input.pass(count, keep)?;
        if is_whole { Ok(()) } else { Err(Error::Truncated { offset: self.input.offset() }) }
    }

    /// At the end of one file: fails if something is missing, else goes on to the next if any.
    fn open_next_part(&mut self) -> Result<bool> {
        let half_inflated = self.inflater.take().filter(|left| !left.window.unread.is_empty());
        let cut = self.cut.map(|(_, offset)| offset);
        if let Some(offset) = cut.or(half_inflated.map(|_| self.input.offset())) {
            return Err(Error::Truncated { offset });
        }
        let Some(part) = self.parts.pop() else { return Ok(false) };
        let file = File::open(part)?;
        let length = file.metadata()?.len();
        self.finished_bytes += self.input.offset();
        self.input = Input::new(Source::Seekable(Box::new(file)), 0..length)?;
        Ok(true)
    }
}
