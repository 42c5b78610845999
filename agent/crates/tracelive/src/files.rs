//! The files that running processes have mapped.
//!
//! Each is opened as soon as a record names it, while its process is still there to be asked, and
//! read only when the trace reaches it.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use runlag_decode::{Contents, Extent, Image};
use runlag_symbols::{Finder, build_id_of, open_mapped, open_regular};
use runlag_text::escape;
use runlag_tracefile::{FileImage, Map};
use rustc_hash::FxHashMap;

const MAX_FILES: usize = 8192;
const MAX_BYTES: u64 = 1 << 30;

/// What makes two files the same.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    /// With the name, as a stripped copy has the same build id.
    Build(Vec<u8>, Vec<u8>),
    /// Device, inode, and the time of the last change.
    Inode(u64, u64, (i64, i64)),
    Missing(Vec<u8>),
}

struct OpenFile {
    file: File,
    path: Vec<u8>,
    image: OnceLock<Result<FileImage, String>>,
}

/// Clones share what has been read so far.
#[derive(Clone, Default)]
pub struct Files {
    open: FxHashMap<Key, Arc<OpenFile>>,
    bytes: Arc<AtomicU64>,
}

impl Files {
    /// Whether it is time to start afresh, to bound memory and descriptors.
    pub fn is_full(&self) -> bool {
        self.open.len() > MAX_FILES || self.bytes.load(Ordering::Relaxed) > MAX_BYTES
    }

    /// If the process `pid` has gone, its `parent` probably sees the same files.
    pub(crate) fn find(&mut self, map: &Map, pid: u32, parent: Option<u32>) -> Key {
        let name = map.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        let build = map.build_id.clone().map(|id| Key::Build(id, name.to_vec()));
        if let Some(key) = build.clone().filter(|key| self.open.contains_key(key)) {
            return key;
        }
        let is_right = |file: &File| build.is_none() || build_id_of(file) == map.build_id;
        let of = |pid, span| open_mapped(pid, span, &map.path).filter(is_right);
        let here = || open_regular(OsStr::from_bytes(&map.path).as_ref()).filter(is_right);
        let file = of(pid, map.start..map.start.saturating_add(map.len))
            .or_else(|| of(parent?, 0..0))
            .or_else(|| build.as_ref().and_then(|_| here()));
        let Some((found, file)) = file.and_then(|file| Some((file.metadata().ok()?, file))) else {
            return Key::Missing(map.path.clone());
        };
        let key = build.unwrap_or(Key::Inode(
            found.dev(),
            found.ino(),
            (found.mtime(), found.mtime_nsec()),
        ));
        let keep = || Arc::new(OpenFile { file, path: map.path.clone(), image: OnceLock::new() });
        self.open.entry(key.clone()).or_insert_with(keep);
        key
    }

    pub(crate) fn image(&self, key: &Key, path: &[u8]) -> Image {
        let (open, bytes) = (self.open.get(key).cloned(), self.bytes.clone());
        Image::new(escape(path), move || {
            let open = open.clone().ok_or(
                "it is not a regular file, or its process has exited or is not visible to runlag",
            )?;
            let image = open.image.get_or_init(|| {
                let copied = Finder::new(None).copy(&open.file, &open.path);
                let (binary, size) = copied.map_err(|error| error.to_string())?;
                bytes.fetch_add(size, Ordering::Relaxed);
                Ok(FileImage(binary))
            });
            image.as_ref().map_err(String::clone)?;
            Ok(Box::new(Shared(open)))
        })
    }
}

struct Shared(Arc<OpenFile>);

impl Shared {
    fn image(&self) -> Option<&FileImage> {
        self.0.image.get()?.as_ref().ok()
    }
}

impl Contents for Shared {
    fn code(&self, offset: u64) -> &[u8] {
        self.image().map_or(&[], |image| image.code(offset))
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        self.image()?.extent(offset)
    }

    fn name(&self, start: u64) -> Option<String> {
        self.image()?.name(start)
    }
}
