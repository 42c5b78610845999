//! The files that running processes have mapped.
//!
//! Each is opened as soon as a record names it, while its process is still there to be asked, and
//! read only when the trace reaches it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use runlag_decode::{Contents, Extent, Image};
use runlag_symbols::{FileVersion, Finder, Mapping, VersionedFile, open_mapped, open_regular};
use runlag_text::escape;
use runlag_tracefile::FileImage;
use rustc_hash::FxHashMap;

use crate::memory;

const MAX_FILES: usize = 8192;
const MAX_BYTES: u64 = 1 << 30;

/// What makes two files the same.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    /// With the name, as a stripped copy has the same build id.
    Build(Vec<u8>, Vec<u8>),
    Version(FileVersion),
    Missing(Vec<u8>),
}

struct OpenFile {
    file: VersionedFile,
    path: Vec<u8>,
    image: OnceLock<Result<FileImage, String>>,
}

impl OpenFile {
    fn is_usable(&self) -> bool {
        self.image.get().is_some() || self.file.is_intact()
    }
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
    pub(crate) fn find(&mut self, map: &Mapping, pid: u32, parent: Option<u32>) -> Key {
        let name = map.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        let build = map.build_id.clone().map(|id| Key::Build(id, name.to_vec()));
        if let Some(key) = &build
            && self.open.get(key).is_some_and(|open| open.is_usable())
        {
            return key.clone();
        }
        let right = |file| {
            let file = VersionedFile::new(file?)?;
            (build.is_none() || file.version().build_id() == map.build_id.as_deref())
                .then_some(file)
        };
        let mut file = right(open_mapped(pid, map));
        // Only a build id shows that a file from elsewhere is the one that ran.
        if file.is_none() && build.is_some() {
            file = parent
                .and_then(|parent| right(open_mapped(parent, map)))
                .or_else(|| right(open_regular(OsStr::from_bytes(&map.path).as_ref())));
        }
        let Some(file) = file else { return Key::Missing(map.path.clone()) };
        let key = build.unwrap_or_else(|| Key::Version(file.version().clone()));
        if !self.open.get(&key).is_some_and(|open| open.is_usable()) {
            let open = OpenFile { file, path: map.path.clone(), image: OnceLock::new() };
            self.open.insert(key.clone(), Arc::new(open));
        }
        key
    }

    pub(crate) fn image(&self, key: &Key, path: &[u8]) -> Image {
        let (open, bytes) = (self.open.get(key).cloned(), self.bytes.clone());
        Image::new(escape(path), move || {
            let open = open.clone().ok_or(
                "it is not a regular file, or its process has exited or is not visible to runlag",
            )?;
            let image = open.image.get_or_init(|| {
                // Half, so that whatever comes next has room too.
                let room = memory::headroom().map_or(MAX_BYTES, |free| MAX_BYTES.min(free / 2));
                let copied = Finder::new(None).copy(&open.file, &open.path, room);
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
