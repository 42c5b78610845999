//! Names the code that a runtime generates, from the perf map or jitdump that it writes.

mod code_map;
mod files;
mod jitdump;
mod perf_map;
mod timeline;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;

pub use self::code_map::{CodeMap, CodeMapFormat};
pub use self::files::{CodeMapFiles, perf_map_path};
pub(crate) use self::files::{is_perf_map, open_for_recording};
use crate::pacer::Pacer;
use crate::runtime::Runtime;

const MAX_PROCESSES: NonZeroUsize = NonZeroUsize::new(32).unwrap();
/// An open map keeps its file system busy.
const LIFE: Duration = Duration::from_secs(60);

/// A process that may have generated code.
pub struct JitProcess {
    /// Tells it from every other, and from what it was before an exec.
    pub key: u64,
    pub runtime: Option<Runtime>,
    pub files: CodeMapFiles,
}

pub(crate) struct JitNames {
    /// With their last use.
    maps: LruCache<u64, (Vec<CodeMap>, Instant)>,
}

impl JitNames {
    pub fn new() -> Self {
        Self { maps: LruCache::new(MAX_PROCESSES) }
    }

    pub fn release_unused(&mut self) {
        self.maps.retain(|_, (_, used)| used.elapsed() < LIFE);
    }

    /// `None` if the process has written no map. Each address comes with the time of its sample.
    pub fn names(
        &mut self,
        process: &JitProcess,
        addresses: &[(u64, u64)],
        now: u64,
    ) -> Option<Vec<Option<Arc<str>>>> {
        let key = process.key;
        let mut maps = self.maps.pop(&key).map(|(maps, _)| maps).unwrap_or_default();
        for (format, file) in process.files.0.iter().cloned() {
            match maps.iter_mut().find(|map| map.format() == format) {
                Some(map) => map.follow(file),
                None => maps.push(CodeMap::new(format, file)),
            }
        }
        if maps.is_empty() {
            return None;
        }
        if !addresses.is_empty() {
            maps.iter_mut().for_each(|map| map.update(now));
        }
        let mut pacer = Pacer::new();
        let name = |&(address, time): &(u64, u64)| {
            pacer.pause_if_due();
            maps.iter().find_map(|map| map.name(address, time))
        };
        let names = addresses.iter().map(name).collect();
        self.maps.put(key, (maps, Instant::now()));
        while self.maps.len() > 1
            && self
                .maps
                .iter()
                .flat_map(|(_, (maps, _))| maps)
                .map(CodeMap::functions)
                .sum::<usize>()
                > 2 * timeline::MAX_FUNCTIONS
        {
            self.maps.pop_lru();
        }
        Some(names)
    }
}
