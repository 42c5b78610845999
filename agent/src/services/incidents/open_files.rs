//! The files of sampled programs. They stay open for a while, and so outlast their containers.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use lru::LruCache;
use runlag_symbols::{CodeFile, Inode, Mapping, Process, VersionedFile};
use runlag_sync::lock;

const MAX_FILES: NonZeroUsize = NonZeroUsize::new(384).unwrap();

pub struct OpenFile {
    pub file: Arc<VersionedFile>,
    pub id: FileId,
    code: OnceLock<Arc<CodeFile>>,
}

/// An inode as mappings show it, which on btrfs several files can share, and a serial number.
pub type FileId = (Inode, u64);

/// Programs that map the same file share it. No lock is held while a file is read.
pub struct OpenFiles(Mutex<Cache>);

struct Cache {
    /// With the last use of each.
    files: LruCache<FileId, (Arc<OpenFile>, Instant)>,
    opened: u64,
}

impl OpenFile {
    pub fn code(&self) -> Arc<CodeFile> {
        self.code.get_or_init(|| CodeFile::open(self.file.clone()).into()).clone()
    }
}

impl Default for OpenFiles {
    fn default() -> Self {
        Self(Mutex::new(Cache { files: LruCache::new(MAX_FILES), opened: 0 }))
    }
}

impl OpenFiles {
    pub fn get(&self, id: FileId) -> Option<Arc<OpenFile>> {
        let mut cache = lock(&self.0);
        let (file, used) = cache.files.get_mut(&id)?;
        *used = Instant::now();
        Some(file.clone())
    }

    pub fn open(&self, process: &Process, mapping: &Mapping) -> Option<Arc<OpenFile>> {
        let inode = mapping.inode?;
        let known: Vec<_> = {
            let cache = lock(&self.0);
            cache.files.iter().filter(|(id, _)| id.0 == inode).map(|(_, it)| it.0.clone()).collect()
        };
        if let Some(same) = known.iter().find(|it| process.has_mapped(mapping, &it.file)) {
            return self.get(same.id);
        }
        let file = process.open_versioned(mapping)?;
        if let Some(same) = known.iter().find(|it| it.file.version() == file.version()) {
            return self.get(same.id);
        }
        let mut cache = lock(&self.0);
        cache.opened += 1;
        let id = (inode, cache.opened);
        let file = Arc::new(OpenFile { file: file.into(), id, code: OnceLock::new() });
        cache.files.put(id, (file.clone(), Instant::now()));
        Some(file)
    }

    /// Whether the file is open, and has been overwritten since.
    pub fn is_overwritten(&self, id: FileId) -> bool {
        let file = lock(&self.0).files.peek(&id).map(|(file, _)| file.clone());
        file.is_some_and(|file| !file.file.is_intact())
    }

    pub fn close_unused(&self, life: Duration) {
        lock(&self.0).files.retain(|_, (_, used)| used.elapsed() < life);
    }
}
