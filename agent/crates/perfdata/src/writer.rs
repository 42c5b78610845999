//! Writes the little-endian file format, which `perf` opens.
//!
//! Until [`Writer::finish`] the file is what a killed `perf record` leaves, and reads as cut short.

use std::io::{self, Seek, Write};
use std::mem;

use crate::bytes::Put;
use crate::header::FILE_HEADER_SIZE;
use crate::{Attr, AttrFlags, Auxtrace, Body, Feature, Header, Sample, SampleId};
use crate::{attr, constants, encode, kind};

pub struct Writer<W> {
    out: W,
    header: Header,
    /// The offset and size of the attribute section. The records follow it.
    attrs: [u64; 2],
    offset: u64,
    /// The offset and size of each AUXTRACE record, which perf needs to decode a file.
    auxtrace_index: Vec<u64>,
    scratch: Vec<u8>,
}

impl<W: Write + Seek> Writer<W> {
    /// Starts a recording of the header's events. Give it a buffered, empty `out`.
    pub fn new(out: W, header: Header) -> io::Result<Self> {
        let (mut ids, mut attrs) = (Vec::new(), Vec::new());
        for attr in header.attrs() {
            attr.encode(attr_size(&header), &mut attrs);
            attrs.u64(FILE_HEADER_SIZE + ids.len() as u64).u64(attr.ids.len() as u64 * 8);
            ids.words(&attr.ids);
        }
        let place = [FILE_HEADER_SIZE + ids.len() as u64, attrs.len() as u64];
        let (auxtrace_index, scratch) = Default::default();
        let mut writer = Self { out, header, attrs: place, offset: 0, auxtrace_index, scratch };
        writer.put(&[writer.file_header(0), ids, attrs].concat())?;
        Ok(writer)
    }

    /// For features that are known only at the end. The events are fixed.
    pub fn header_mut(&mut self) -> &mut Header {
        &mut self.header
    }

    /// Writes any record but a sample or an AUXTRACE. The event that `id.id` names, or else the
    /// first, decides which parts of `id` go with it; perf's own records take none.
    pub fn record(&mut self, body: &Body, id: &SampleId) -> io::Result<()> {
        let mut bytes = mem::take(&mut self.scratch);
        bytes.clear();
        let (kind, misc) = encode::body(body, &mut bytes).ok_or(invalid("an unparsed record"))?;
        let attr = self.attr(id)?;
        if kind < kind::HEADER_ATTR && attr.flags.contains(AttrFlags::SAMPLE_ID_ALL) {
            encode::trailing_id(id, attr.sample_format, &mut bytes);
        }
        self.raw_record(kind, misc, &bytes)?;
        self.scratch = bytes;
        Ok(())
    }

    /// Writes a sample taken in the kernel, of the event that `sample.id.id` names.
    pub fn sample(&mut self, sample: &Sample) -> io::Result<()> {
        let format = self.attr(&sample.id)?.sample_format;
        if !encode::sample_fields().contains(format) {
            return Err(invalid("a sample with counters, branches or registers"));
        }
        let mut bytes = mem::take(&mut self.scratch);
        bytes.clear();
        encode::sample(sample, format, &mut bytes);
        self.raw_record(kind::SAMPLE, constants::PERF_RECORD_MISC_KERNEL, &bytes)?;
        self.scratch = bytes;
        Ok(())
    }

    /// Writes an AUXTRACE record and its trace, padded with zeros to 8 bytes as perf does.
    /// The record's `size` and `file_offset` are ignored.
    pub fn auxtrace(&mut self, record: Auxtrace, trace: &[u8]) -> io::Result<()> {
        let size = trace.len().next_multiple_of(8);
        let start = self.offset;
        let body = Body::Auxtrace(Auxtrace { size: size as u64, ..record });
        self.record(&body, &SampleId::default())?;
        self.auxtrace_index.extend([start, self.offset - start]);
        self.put(trace)?;
        self.put(&[0; 8][..size - trace.len()])
    }

    /// Writes a record as the kernel gave it.
    pub fn raw_record(&mut self, kind: u32, misc: u16, body: &[u8]) -> io::Result<()> {
        let size = u16::try_from(body.len() + 8).map_err(|_| invalid("a record of 64 KiB"))?;
        self.put(&(u64::from(kind) | u64::from(misc) << 32 | u64::from(size) << 48).to_le_bytes())?;
        self.put(body)
    }

    /// Appends the features, completes the header, flushes, and gives `out` back.
    pub fn finish(mut self) -> io::Result<W> {
        // Also keeps the data from being empty, which would mean unfinished.
        self.raw_record(kind::FINISHED_ROUND, 0, &[])?;
        let data_size = self.offset - self.attrs[0] - self.attrs[1];
        self.header.set_feature(Feature::EVENT_DESC, event_descriptions(&self.header));
        if !self.auxtrace_index.is_empty() {
            let mut section = Vec::new();
            section.u64(self.auxtrace_index.len() as u64 / 2).words(&self.auxtrace_index);
            self.header.set_feature(Feature::AUXTRACE, section);
        }
        let (mut table, mut sections) = (Vec::new(), Vec::new());
        let start = self.offset + self.header.features.len() as u64 * 16;
        for section in self.header.features.values() {
            table.u64(start + sections.len() as u64).u64(section.len() as u64);
            sections.bytes(section);
        }
        self.put(&[table, sections].concat())?;
        self.out.rewind()?;
        self.put(&self.file_header(data_size))?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn attr(&self, id: &SampleId) -> io::Result<&Attr> {
        let index = id.id.and_then(|id| self.header.attr_of_id(id)).unwrap_or(0);
        self.header.attrs().get(index).ok_or_else(|| invalid("a recording without events"))
    }

    fn file_header(&self, data_size: u64) -> Vec<u8> {
        let mut features = [0; 4];
        for Feature(bit) in self.header.features.keys().filter(|_| data_size > 0) {
            features[*bit as usize / 64 % 4] |= 1 << (bit % 64);
        }
        let mut bytes = b"PERFILE2".to_vec();
        bytes.words(&[FILE_HEADER_SIZE, attr_size(&self.header) as u64 + 16]).words(&self.attrs);
        bytes.words(&[self.attrs[0] + self.attrs[1], data_size, 0, 0]).words(&features);
        bytes
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.offset += bytes.len() as u64;
        self.out.write_all(bytes)
    }
}

/// perf before 6.3 refuses attributes that are large enough for `config3`.
fn attr_size(header: &Header) -> usize {
    attr::SIZE + if header.attrs().iter().any(|attr| attr.config3 != 0) { 8 } else { 0 }
}

fn event_descriptions(header: &Header) -> Vec<u8> {
    let mut section = Vec::new();
    section.u32(header.attrs().len() as u32).u32(attr_size(header) as u32);
    for attr in header.attrs() {
        attr.encode(attr_size(header), &mut section);
        section.u32(attr.ids.len() as u32).sized_string(attr.name.as_bytes()).words(&attr.ids);
    }
    section
}

fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("cannot write {what}"))
}
