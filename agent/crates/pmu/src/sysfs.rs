//! What a PMU says about itself in sysfs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Error;

pub const DEVICES: &str = "/sys/bus/event_source/devices";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    IntelPt,
    CoreSight,
}

impl Kind {
    pub const ALL: [Self; 2] = [Self::IntelPt, Self::CoreSight];

    pub fn name(self) -> &'static str {
        match self {
            Self::IntelPt => "intel_pt",
            Self::CoreSight => "cs_etm",
        }
    }
}

/// `config`, `config1`, `config2` and `config3` of `perf_event_attr`.
pub(crate) type Words = [u64; 4];
pub(crate) const WORD_NAMES: [&str; 4] = ["config", "config1", "config2", "config3"];

/// The bits that hold a term. They need not be neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Field {
    pub word: usize,
    pub mask: u64,
}

impl Field {
    /// Parses `config:0-3,8`.
    fn parse(text: &str) -> Option<Self> {
        let (word, ranges) = text.split_once(':')?;
        let mut mask = 0;
        for range in ranges.split(',') {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let (low, high): (u32, u32) = (low.parse().ok()?, high.parse().ok()?);
            mask |= u64::MAX.checked_shl(low)? & u64::MAX >> 63u32.checked_sub(high)?;
        }
        Some(Self { word: WORD_NAMES.iter().position(|name| *name == word)?, mask })
    }

    pub fn max(self) -> u64 {
        u64::MAX.unbounded_shr(self.mask.count_zeros())
    }

    fn bits(self) -> impl Iterator<Item = (usize, u32)> {
        (0..64).filter(move |bit| self.mask >> bit & 1 == 1).enumerate()
    }

    pub fn get(self, words: &Words) -> u64 {
        self.bits().map(|(place, bit)| (words[self.word] >> bit & 1) << place).sum()
    }

    pub fn set(self, words: &mut Words, value: u64) {
        let spread: u64 = self.bits().map(|(place, bit)| (value >> place & 1) << bit).sum();
        words[self.word] = words[self.word] & !self.mask | spread;
    }
}

#[derive(Clone, Debug)]
pub struct Pmu {
    pub kind: Kind,
    pub number: u32,
    pub(crate) fields: BTreeMap<String, Field>,
    folder: PathBuf,
}

impl Pmu {
    /// The first of `kinds` that the folder `devices` has.
    pub fn find(devices: &Path, kinds: &[Kind]) -> Result<Self, Error> {
        let Some(&kind) = kinds.iter().find(|kind| devices.join(kind.name()).exists()) else {
            let names: Vec<_> = kinds.iter().map(|kind| kind.name()).collect();
            return Err(Error::NoHardware(names.join(" or ")));
        };
        let folder = devices.join(kind.name());
        let mut pmu = Self { kind, number: 0, fields: BTreeMap::new(), folder };
        pmu.number = pmu.decimal("type").ok_or_else(|| pmu.unreadable("type"))?;
        let field = |name: String| {
            Field::parse(&pmu.text(&format!("format/{name}"))?).map(|field| (name, field))
        };
        pmu.fields = pmu.list("format").into_iter().filter_map(field).collect();
        Ok(pmu)
    }

    pub(crate) fn unreadable(&self, file: &str) -> Error {
        Error::Sysfs(self.folder.join(file).display().to_string())
    }

    pub(crate) fn is_offline(&self, cpu: u32) -> bool {
        let Some(sysfs) = self.folder.ancestors().nth(4) else { return false };
        let state = fs::read_to_string(sysfs.join(format!("devices/system/cpu/cpu{cpu}/online")));
        state.is_ok_and(|state| state.trim() == "0")
    }

    pub fn text(&self, file: &str) -> Option<String> {
        Some(fs::read_to_string(self.folder.join(file)).ok()?.trim().to_owned())
    }

    pub(crate) fn decimal(&self, file: &str) -> Option<u32> {
        self.text(file)?.parse().ok()
    }

    pub fn hex(&self, file: &str) -> Option<u64> {
        u64::from_str_radix(self.text(file)?.trim_start_matches("0x"), 16).ok()
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.folder.join(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.filter_map(|it| it.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// A term's value; 0 if the PMU has no such term.
    pub(crate) fn get(&self, words: &Words, term: &str) -> u64 {
        self.fields.get(term).map_or(0, |field| field.get(words))
    }

    pub(crate) fn mask(&self, term: &str) -> u64 {
        self.fields.get(term).map_or(0, |field| field.mask)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_can_be_scattered() {
        let field = Field::parse("config2:1,4-5,63").unwrap();
        let mut words = [0, 0, 0b1_0001, 0];
        field.set(&mut words, 0b1101);
        assert_eq!(words, [0, 0, 1 << 63 | 0b10_0011, 0]);
        assert_eq!((field.get(&words), field.max()), (0b1101, 15));
        assert_eq!(Field::parse("config:64"), None);
    }
}
