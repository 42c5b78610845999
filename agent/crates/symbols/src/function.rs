//! A function as profiles and incidents keep it, and the naming of one that had no name then.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use runlag_text::{escape, unescape};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::build_id::{from_hex, hex};
use crate::debug_id::DebugId;
use crate::file::open_regular;
use crate::finder::Finder;
use crate::frame::Frame;
use crate::scan;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Function {
    /// Or what stands for it.
    pub name: Arc<str>,
    /// Only for a function without a name.
    pub location: Option<Arc<Location>>,
}

/// Where a function starts, in terms that hold on any machine. It is part of stored incidents.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Location {
    /// The path as its process knew it, escaped.
    pub file: String,
    /// In hexadecimal.
    pub build_id: Option<String>,
    /// In the file.
    pub offset: u64,
    /// As the file's symbols would have it. A debug file cannot tell it from the offset.
    pub address: u64,
    /// Where its segment starts, in the same terms.
    pub segment_address: u64,
}

impl From<&str> for Function {
    fn from(name: &str) -> Self {
        Self { name: name.into(), location: None }
    }
}

impl Function {
    /// The functions of each stack. Recursion shows as one function.
    pub fn of_stacks<'a>(stacks: impl IntoIterator<Item = &'a [Frame]>) -> Vec<Vec<Self>> {
        let mut unnamed = FxHashMap::default();
        let mut function = |frame: &'a Frame| {
            if let Some(name) = &frame.name {
                return Self { name: name.clone(), location: None };
            }
            let new = || Self {
                name: frame.to_string().into(),
                location: frame.location().map(Arc::new),
            };
            unnamed
                .entry((frame.function, &frame.file, &frame.build_id))
                .or_insert_with(new)
                .clone()
        };
        let stacks = stacks.into_iter().map(|frames| {
            let mut functions = Vec::from_iter(frames.iter().map(&mut function));
            functions.dedup();
            functions
        });
        stacks.collect()
    }

    /// About how much memory it holds.
    pub fn bytes(&self) -> usize {
        48 + self.name.len() + self.location.as_ref().map_or(0, |it| 160 + it.file.len())
    }
}

impl Frame {
    /// `None` if it has a name, or if not even its function's start is known.
    pub fn location(&self) -> Option<Location> {
        let start = self.function.filter(|_| self.name.is_none())?;
        Some(Location {
            file: escape(self.file.as_ref()?).into(),
            build_id: self.build_id.as_deref().map(hex),
            offset: start.offset,
            address: start.address,
            segment_address: start.segment_address,
        })
    }
}

impl Finder {
    /// The names of those functions for whose build there are symbols now.
    pub fn name_locations<'a>(
        &self,
        locations: impl IntoIterator<Item = &'a Location>,
    ) -> BTreeMap<Location, Arc<str>> {
        let mut by_build = BTreeMap::<_, Vec<&Location>>::new();
        for location in locations {
            if let Some(build_id) = location.build_id.as_deref().and_then(from_hex) {
                by_build.entry((build_id, &location.file)).or_default().push(location);
            }
        }
        let mut names = BTreeMap::new();
        for ((build_id, path), locations) in by_build {
            let Some(file) = self.symbols_of_build(build_id, &unescape(path)) else { continue };
            let addresses = Vec::from_iter(locations.iter().map(|location| location.address));
            for (location, name) in locations.into_iter().zip(scan::names_at(&file, &addresses)) {
                if let Some(name) = name {
                    names.insert(location.clone(), name.into());
                }
            }
        }
        names
    }

    fn symbols_of_build(&self, build_id: Vec<u8>, path: &[u8]) -> Option<std::fs::File> {
        // The file itself may be at hand, and know the name of its debug file.
        let own = open_regular(&self.rooted(OsStr::from_bytes(path)));
        let id = own.as_ref().and_then(DebugId::of_file);
        match id.filter(|id| id.build_id.as_ref() == Some(&build_id)) {
            Some(id) if id.has_symbols => own,
            id => self.debug_file(&id.unwrap_or_else(|| DebugId::of_build(build_id)), path, None),
        }
    }
}
