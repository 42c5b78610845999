//! Names the code of running processes and of the running kernel, in a few MiB whatever their size.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;

use crate::binary::Binary;
use crate::finder::Finder;
use crate::mapping::Mapping;
use crate::running_kernel::RunningKernel;
use crate::scan;
use crate::versioned_file::{FileVersion, VersionedFile};

const MAX_CACHE_BYTES: usize = 1 << 20;
/// Roughly what a cached name takes beside its text.
const ENTRY_BYTES: usize = 128;
/// Longer names are cut, as each is copied into every stack that has it.
const MAX_NAME_BYTES: usize = 1024;
const LIFE: Duration = Duration::from_secs(600);

pub(crate) type Name = Option<Arc<str>>;

pub(crate) struct LiveNames {
    finder: Finder,
    by_offset: LruCache<(Arc<FileVersion>, u64), Name>,
    cache_bytes: usize,
    cache_emptied: Instant,
    /// With its last use.
    kernel: Option<(RunningKernel, Instant)>,
    vdso: OnceCell<Option<Binary>>,
}

impl LiveNames {
    pub fn new() -> Self {
        Self {
            finder: Finder::new(None),
            by_offset: LruCache::unbounded(),
            cache_bytes: 0,
            cache_emptied: Instant::now(),
            kernel: None,
            vdso: OnceCell::new(),
        }
    }

    pub fn release_unused(&mut self) {
        self.kernel.take_if(|(_, used)| used.elapsed() > LIFE);
        // Names in use go too, so that a debug file that has been installed is found.
        if self.cache_emptied.elapsed() > LIFE {
            (self.by_offset, self.cache_bytes) = (LruCache::unbounded(), 0);
            self.cache_emptied = Instant::now();
        }
    }

    pub fn in_kernel(&mut self, addresses: &[u64]) -> Vec<Name> {
        self.kernel.take_if(|(kernel, _)| kernel.is_stale_for(addresses));
        let (kernel, used) =
            self.kernel.get_or_insert_with(|| (RunningKernel::read(), Instant::now()));
        *used = Instant::now();
        addresses.iter().map(|&address| kernel.name(address).map(Arc::from)).collect()
    }

    pub fn in_vdso(&self, mapping: &Mapping, offsets: &[u64]) -> Vec<Name> {
        // A 32-bit process has another vDSO than ours.
        let is_ours = mapping.path == b"[vdso]" && mapping.span.start > u32::MAX.into();
        if is_ours && let Some(vdso) = self.vdso.get_or_init(|| Finder::own_vdso().ok()) {
            offsets.iter().map(|&offset| vdso.name_at_offset(offset).map(Arc::from)).collect()
        } else {
            vec![None; offsets.len()]
        }
    }

    /// Reads the file once at most. It is known as `path`.
    pub fn in_file(&mut self, file: &VersionedFile, path: &[u8], offsets: &[u64]) -> Vec<Name> {
        let key = |offset| (file.version.clone(), offset);
        let mut missing = offsets.to_vec();
        missing.sort_unstable();
        missing.dedup();
        missing.retain(|&offset| !self.by_offset.contains(&key(offset)));
        if !missing.is_empty() {
            let path = OsStr::from_bytes(path).as_ref();
            let debug_files = self.finder.debug_files(path, file.version.build_id());
            let names = scan::names(&file.file, &debug_files, &missing);
            if file.is_intact() {
                for (offset, name) in missing.into_iter().zip(names) {
                    let name = name.map(shortened);
                    self.cache_bytes += bytes_of(&name);
                    self.by_offset.put(key(offset), name);
                }
            }
        }
        let names = offsets.iter().map(|&offset| self.by_offset.get(&key(offset))?.clone());
        let names = names.collect();
        while self.cache_bytes > MAX_CACHE_BYTES
            && let Some((_, name)) = self.by_offset.pop_lru()
        {
            self.cache_bytes -= bytes_of(&name);
        }
        names
    }
}

fn bytes_of(name: &Name) -> usize {
    ENTRY_BYTES + name.as_deref().map_or(0, str::len)
}

fn shortened(mut name: String) -> Arc<str> {
    if name.len() > MAX_NAME_BYTES {
        name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
        name.push_str("...");
    }
    name.into()
}
