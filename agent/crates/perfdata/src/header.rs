//! What a recording says about itself: its events and its feature sections.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use linux_perf_data::FeatureSet;
use runlag_text::{escape, until_nul};
use rustc_hash::FxHashMap;

use crate::{Attr, Cursor, Endianness, Error, Feature, Result, kind};

pub(crate) const FILE_HEADER_SIZE: u64 = 104;
pub(crate) const PIPE_HEADER_SIZE: u64 = 16;
const QUICK_IDS: usize = 4096;

#[derive(Clone, Debug)]
pub struct Header {
    pub endian: Endianness,
    attrs: Vec<Attr>,
    attr_of_id: FxHashMap<u64, usize>,
    /// The same by the id's low bits. The kernel counts ids up, so that few collide.
    attr_by_low_bits: Box<[(u64, Option<u32>); QUICK_IDS]>,
    id_offsets: Option<(usize, usize)>,
    pub(crate) features: BTreeMap<Feature, Vec<u8>>,
}

/// Where a file's records are.
pub(crate) struct Layout {
    pub data: Range<u64>,
    pub cut: Option<Cut>,
}

/// The part in which a file ends too early.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cut {
    Records,
    Features,
}

impl Default for Header {
    fn default() -> Self {
        Self::new(Endianness::LittleEndian)
    }
}

impl Header {
    pub(crate) fn new(endian: Endianness) -> Self {
        let (attrs, attr_of_id, features) = Default::default();
        let attr_by_low_bits = Box::new([(0, None); QUICK_IDS]);
        Self { endian, attrs, attr_of_id, attr_by_low_bits, id_offsets: None, features }
    }

    pub fn attrs(&self) -> &[Attr] {
        &self.attrs
    }

    pub fn add_attr(&mut self, attr: Attr) {
        // perf requires all events of a recording to keep their id in one place.
        self.id_offsets = self.id_offsets.or(attr.id_offsets());
        for &id in &attr.ids {
            self.attr_of_id.insert(id, self.attrs.len());
            self.attr_by_low_bits[id as usize % QUICK_IDS] = (id, Some(self.attrs.len() as u32));
        }
        self.attrs.push(attr);
    }

    /// The index in [`attrs`](Self::attrs) of the event with this id.
    #[inline]
    pub fn attr_of_id(&self, id: u64) -> Option<usize> {
        match self.attr_by_low_bits[id as usize % QUICK_IDS] {
            (known, Some(index)) if known == id => Some(index as usize),
            _ => self.attr_of_id.get(&id).copied(),
        }
    }

    #[inline(always)]
    pub(crate) fn attr_of_record(&self, kind: u32, body: &[u8]) -> Option<usize> {
        if kind >= kind::HEADER_ATTR || self.attrs.is_empty() {
            return None;
        }
        let (Some((from_start, from_end)), 2..) = (self.id_offsets, self.attrs.len()) else {
            return Some(0);
        };
        let id_at = |at: usize| self.attr_of_id(self.cursor(body.get(at..)?).u64()?);
        if kind == kind::SAMPLE {
            return id_at(from_start);
        }
        // The records that perf makes up for tasks older than the recording have id 0.
        body.len().checked_sub(from_end).and_then(id_at).or(Some(0))
    }

    #[inline]
    pub fn cursor<'a>(&self, bytes: &'a [u8]) -> Cursor<'a> {
        Cursor::new(bytes, self.endian)
    }

    pub(crate) fn read_file(
        file: &mut (impl Read + Seek),
        endian: Endianness,
    ) -> Result<(Self, Layout)> {
        let length = file.seek(SeekFrom::End(0))?;
        // Sections do not overlap, so together they are no larger than the file.
        let mut sections = Sections { file, length, budget: length };
        let mut header = Self::new(endian);
        let fixed = sections.read(0, FILE_HEADER_SIZE)?;
        let words: Vec<u64> = header.cursor(&fixed).words().collect();
        let (entry_size, data_start, data_size) = (words[2], words[5], words[6]);
        if entry_size < 64 + 16 {
            return Err(Error::Damaged { offset: 16, what: "attribute size" });
        }
        for entry in sections.read(words[3], words[4])?.chunks_exact(entry_size as usize) {
            let (attr, ids) = entry.split_at(entry.len() - 16);
            let ids: Vec<u64> = header.cursor(ids).words().collect();
            let ids = header.cursor(&sections.read(ids[0], ids[1])?).words().collect();
            let attr = Attr::parse(attr, endian)
                .ok_or(Error::Damaged { offset: words[3], what: "attribute" })?;
            header.add_attr(Attr { ids, ..attr });
        }

        // perf fills in the size, and appends the features, only when it ends well.
        let data_end = data_start.saturating_add(data_size);
        if data_size == 0 || data_end > length {
            return Ok((
                header,
                Layout { data: data_start.min(length)..length, cut: Some(Cut::Records) },
            ));
        }
        let mut cut = None;
        let features = FeatureSet([words[9], words[10], words[11], words[12]]);
        for (feature, entry) in features.iter().zip((data_end..).step_by(16)) {
            let section = sections.read(entry, 16).and_then(|entry| {
                let place: Vec<u64> = header.cursor(&entry).words().collect();
                sections.read(place[0], place[1])
            });
            match section {
                Ok(section) => header.set_feature(feature, section),
                Err(Error::Truncated { .. }) => cut = Some(Cut::Features),
                Err(error) => return Err(error),
            }
        }
        header.name_attrs();
        header.name_simpleperf_attrs();
        Ok((header, Layout { data: data_start..data_end, cut }))
    }

    /// Takes in one of the records that stand for a header in the pipe format.
    pub(crate) fn read_header_record(&mut self, kind: u32, record: &[u8]) -> Option<()> {
        let mut body = self.cursor(record.get(8..)?);
        match kind {
            kind::HEADER_ATTR => {
                let size = self.cursor(body.rest().get(4..)?).u32()?;
                let attr = Attr::parse(body.take(size.into())?, self.endian)?;
                self.add_attr(Attr { ids: body.words().collect(), ..attr });
            }
            kind::HEADER_FEATURE => {
                let feature = Feature(body.u64()?.try_into().ok()?);
                self.set_feature(feature, body.rest().to_vec());
                if feature == Feature::EVENT_DESC {
                    self.name_attrs();
                }
            }
            kind::HEADER_BUILD_ID => {
                self.features.entry(Feature::BUILD_ID).or_default().extend(record);
            }
            _ => {
                const UPDATE_NAME: u64 = 2;
                if let (UPDATE_NAME, Some(index)) = (body.u64()?, self.attr_of_id(body.u64()?)) {
                    self.attrs[index].name = escape(until_nul(body.rest())).into_owned();
                }
            }
        }
        Some(())
    }

    /// One of the settings that Android's simpleperf stores, as pairs of C strings.
    pub fn simpleperf_setting(&self, key: &str) -> Option<&[u8]> {
        let mut section = self.cursor(self.features.get(&Feature::SIMPLEPERF_META_INFO)?);
        let mut pairs = std::iter::from_fn(|| Some((section.c_string()?, section.c_string()?)));
        pairs.find(|(known, _)| *known == key.as_bytes()).map(|(_, value)| value)
    }

    /// simpleperf has a line `NAME,TYPE,CONFIG` for each event.
    fn name_simpleperf_attrs(&mut self) {
        let lines = self.simpleperf_setting("event_type_info").unwrap_or_default().to_vec();
        for (attr, line) in self.attrs.iter_mut().zip(lines.split(|&byte| byte == b'\n')) {
            let numbers = format!(",{},{}", attr.pmu, attr.config);
            if let Some(name) = line.strip_suffix(numbers.as_bytes()) {
                attr.name = escape(name).into_owned();
            }
        }
    }

    /// Names are optional: those after a fault in their section stay empty.
    fn name_attrs(&mut self) -> Option<()> {
        let mut section = Cursor::new(self.features.get(&Feature::EVENT_DESC)?, self.endian);
        let (count, attr_size) = (section.u32()?, section.u32()?);
        for attr in self.attrs.iter_mut().take(count as usize) {
            section.take(attr_size.into())?;
            let ids = section.u32()?;
            attr.name = escape(section.sized_string()?).into_owned();
            section.take(u64::from(ids) * 8)?;
        }
        Some(())
    }
}

struct Sections<'a, F> {
    file: &'a mut F,
    length: u64,
    budget: u64,
}

impl<F: Read + Seek> Sections<'_, F> {
    fn read(&mut self, offset: u64, size: u64) -> Result<Vec<u8>> {
        if size == 0 {
            return Ok(Vec::new());
        }
        if offset.saturating_add(size) > self.length {
            return Err(Error::Truncated { offset: self.length });
        }
        let overlap = Error::Damaged { offset, what: "section size" };
        self.budget = self.budget.checked_sub(size).ok_or(overlap)?;
        let mut bytes = vec![0; size as usize];
        self.file.seek(SeekFrom::Start(offset))?;
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
