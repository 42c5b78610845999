//! A snapshot's memory dumps, as address spaces.
//!
//! Cores share memory, so a dump serves wherever no better one has the same addresses. A dump of
//! the core's own is better than another's, and one that names the current exception level and
//! security state is better than one that does not. Mostly no two conflict, and one space is enough.

use std::collections::BTreeMap;

use super::ini::Section;
use super::{Device, Error, Folder, shown};
use crate::coresight::identity::{REGIMES, Regime};
use crate::{ImageSpan, Sideband};

const MAX_DUMPS: usize = 16 << 10;

struct Dump<'a> {
    core: &'a str,
    /// A bit for each [`Regime`].
    regimes: u8,
    mapping: ImageSpan,
}

pub struct Memory<'a> {
    sideband: Sideband,
    /// Empty if they are all in the one space that everything sees.
    conflicting: Vec<Dump<'a>>,
    processes: Vec<Vec<ImageSpan>>,
}

impl<'a> Memory<'a> {
    pub fn new(
        folder: &impl Folder,
        cores: impl Iterator<Item = &'a Device>,
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let (mut sideband, mut files, mut dumps) = (Sideband::default(), BTreeMap::new(), vec![]);
        for core in cores {
            let is_dump =
                |section: &&Section| section.name.to_ascii_lowercase().starts_with("dump");
            for section in core.ini.sections.iter().filter(is_dump) {
                if dumps.len() == MAX_DUMPS {
                    return Err(Error::TooMany("memory dumps", MAX_DUMPS));
                }
                let (file, start) = (section.text("file")?, section.number("address")?);
                let offset = section.optional_number("offset")?.unwrap_or(0);
                let (image, size) = *files.entry(file).or_insert_with(|| {
                    let size = folder.size(file).inspect_err(|error| {
                        notes.push(format!("cannot read the memory dump {}: {error}", shown(file)));
                    });
                    (sideband.add_image(folder.image(file)), size.ok())
                });
                let available = size.map(|size| size.saturating_sub(offset));
                let length = section.optional_number("length")?.filter(|&length| length > 0);
                let len =
                    length.into_iter().chain(available).min().unwrap_or(0).min(u64::MAX - start);
                if len > 0 {
                    let mapping = ImageSpan { start, len, offset, image };
                    dumps.push(Dump { core: &core.name, regimes: regimes(section), mapping });
                }
            }
        }
        let all = choose(dumps.iter());
        let is_chosen = |dump: &Dump| {
            let found = all.binary_search_by_key(&dump.mapping.start, |mapping| mapping.start);
            found.is_ok_and(|index| all[index] == dump.mapping)
        };
        if dumps.iter().all(is_chosen) {
            all.iter().for_each(|&mapping| sideband.map(None, 0, mapping));
            dumps.clear();
        }
        Ok(Self { sideband, conflicting: dumps, processes: Vec::new() })
    }

    /// For each regime, the made-up process that has what `core` sees there.
    pub fn of(&mut self, core: Option<&Device>) -> Option<[u32; REGIMES]> {
        let for_regime = |regime: usize| {
            let mut dumps: Vec<_> = self.conflicting.iter().collect();
            dumps.sort_by_key(|dump| {
                (dump.regimes >> regime & 1 == 0, core.is_none_or(|core| core.name != dump.core))
            });
            let chosen = choose(dumps.into_iter());
            self.processes.iter().position(|known| *known == chosen).unwrap_or_else(|| {
                let pid = self.processes.len();
                chosen.iter().for_each(|&mapping| self.sideband.map(Some(pid as u32), 0, mapping));
                self.processes.push(chosen);
                pid
            }) as u32
        };
        (!self.conflicting.is_empty()).then(|| std::array::from_fn(for_regime))
    }

    pub fn into_sideband(self) -> Sideband {
        self.sideband
    }
}

/// The dumps that overlap none before them, by address.
fn choose<'a>(dumps: impl Iterator<Item = &'a Dump<'a>>) -> Vec<ImageSpan> {
    let mut chosen: BTreeMap<u64, ImageSpan> = BTreeMap::new();
    for &Dump { mapping, .. } in dumps {
        let before_end = chosen.range(..mapping.start + mapping.len).next_back();
        if before_end.is_none_or(|(start, other)| start + other.len <= mapping.start) {
            chosen.insert(mapping.start, mapping);
        }
    }
    chosen.into_values().collect()
}

fn regimes(dump: &Section) -> u8 {
    use Regime::*;
    let regimes: &[Regime] = match dump.get("space").unwrap_or("").to_ascii_uppercase().as_str() {
        "S" | "SP" => &[Secure1, Secure2, Monitor],
        "N" | "NP" => &[NonSecure1, NonSecure2],
        "R" => &[Realm1, Realm2],
        "EL1S" => &[Secure1],
        "EL1N" => &[NonSecure1],
        "EL1R" => &[Realm1],
        "EL2S" => &[Secure2],
        "H" | "EL2" | "EL2N" => &[NonSecure2],
        "EL2R" => &[Realm2],
        "EL3" => &[Monitor, Root],
        "ROOT" => &[Root],
        _ => return u8::MAX,
    };
    regimes.iter().fold(0, |bits, &regime| bits | 1 << regime as u8)
}
