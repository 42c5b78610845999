//! Names the code of running processes and of the running kernel, in a few MiB whatever their size.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;

use crate::binary::Binary;
use crate::debug_id::DebugId;
use crate::finder::Finder;
use crate::frame::Naming;
use crate::mapping::{Inode, Mapping};
use crate::running_kernel::RunningKernel;
use crate::scan::{self, Extras, Found};
use crate::symbol::shortened;
use crate::versioned_file::{FileVersion, VersionedFile};

const MAX_CACHE_BYTES: usize = 2 << 20;
/// Of the indexes of symbol tables, and of unpacked MiniDebugInfo.
const MAX_EXTRA_BYTES: usize = 8 << 20;
/// Roughly what a cached name takes beside its text, and a file beside its names.
const ENTRY_BYTES: usize = 128;
const FILE_BYTES: usize = 1024;
const LIFE: Duration = Duration::from_secs(600);

/// What has been found in one file.
#[derive(Default)]
struct FileNames {
    /// By their first offset, with the one past their last.
    ranges: BTreeMap<u64, (u64, Naming)>,
    bytes: usize,
    extras: Extras,
}

impl FileNames {
    fn get(&self, offset: u64) -> Option<&Naming> {
        let (_, (end, naming)) = self.ranges.range(..=offset).next_back()?;
        (offset < *end).then_some(naming)
    }

    fn add(&mut self, Found { name, function, offsets }: Found) {
        let known = self.ranges.entry(offsets.start).or_insert_with(|| {
            let name = name.map(shortened);
            self.bytes += ENTRY_BYTES + name.as_deref().map_or(0, str::len);
            (0, Naming { name, function })
        });
        known.0 = known.0.max(offsets.end);
    }
}

pub(crate) struct LiveNames {
    finder: Finder,
    /// By root too, so that one container's debug files name nothing in another.
    files: LruCache<(Arc<FileVersion>, Option<Inode>), FileNames>,
    cache_emptied: Instant,
    /// With its last use.
    kernel: Option<(RunningKernel, Instant)>,
    vdso: OnceCell<Option<Binary>>,
}

impl LiveNames {
    pub fn new() -> Self {
        Self {
            finder: Finder::new(None),
            files: LruCache::unbounded(),
            cache_emptied: Instant::now(),
            kernel: None,
            vdso: OnceCell::new(),
        }
    }

    pub fn release_unused(&mut self) {
        self.kernel.take_if(|(_, used)| used.elapsed() > LIFE);
        // Names in use go too, so that a debug file that has been installed is found.
        if self.cache_emptied.elapsed() > LIFE {
            self.files = LruCache::unbounded();
            self.cache_emptied = Instant::now();
        }
    }

    pub fn in_kernel(&mut self, addresses: &[u64]) -> Vec<Naming> {
        self.kernel.take_if(|(kernel, _)| kernel.is_stale_for(addresses));
        let (kernel, used) =
            self.kernel.get_or_insert_with(|| (RunningKernel::read(), Instant::now()));
        *used = Instant::now();
        addresses.iter().map(|&address| kernel.name(address).into()).collect()
    }

    pub fn in_vdso(&self, mapping: &Mapping, offsets: &[u64]) -> Vec<Naming> {
        // A 32-bit process has another vDSO than ours.
        let is_ours = mapping.path == b"[vdso]" && mapping.span.start > u32::MAX.into();
        if is_ours && let Some(vdso) = self.vdso.get_or_init(|| Finder::own_vdso().ok()) {
            offsets.iter().map(|&offset| vdso.naming_at(offset).unwrap_or_default()).collect()
        } else {
            vec![Naming::default(); offsets.len()]
        }
    }

    /// Reads the file once at most. It is known as `path`.
    pub fn in_file(&mut self, file: &VersionedFile, path: &[u8], offsets: &[u64]) -> Vec<Naming> {
        let key = (file.version.clone(), file.root.as_ref().map(|root| root.inode));
        let known = self.files.get_or_insert_mut(key.clone(), FileNames::default);
        let mut missing = offsets.to_vec();
        missing.retain(|&offset| known.get(offset).is_none());
        missing.sort_unstable();
        missing.dedup();
        if !missing.is_empty() {
            let debug_file = |id: &DebugId| self.finder.debug_file(id, path, file.root.as_ref());
            let found = scan::find(&file.file, debug_file, &mut known.extras, &missing);
            if file.is_intact() {
                found.into_iter().for_each(|found| known.add(found));
            } else {
                known.extras = Extras::default();
            }
        }
        let naming = |&offset: &u64| known.get(offset).cloned().unwrap_or_default();
        let namings = offsets.iter().map(naming).collect();
        if !missing.is_empty() {
            self.shrink();
        }
        namings
    }

    /// Keeps as much of the most recently used files as there is room for.
    fn shrink(&mut self) {
        let (mut bytes, mut extra_bytes, mut kept) = (0, 0, 0);
        for (_, file) in &mut self.files {
            bytes += FILE_BYTES + file.bytes;
            kept += usize::from(bytes <= MAX_CACHE_BYTES);
            extra_bytes += file.extras.bytes();
            if extra_bytes > MAX_EXTRA_BYTES {
                extra_bytes -= std::mem::take(&mut file.extras).bytes();
            }
        }
        while self.files.len() > kept {
            self.files.pop_lru();
        }
    }
}
