//! Looks for the file that a recording names.

mod debug_file;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fmt, io};

use crate::binary::Binary;
use crate::build_id::{cache_entries, hex};
use crate::error::Error;
use crate::file::map_file;
use crate::mapping::Mapping;

/// Fetches debug files from elsewhere.
pub trait Downloader: fmt::Debug + Send + Sync {
    /// Where it has put the debug file of a build, whose id is in hexadecimal.
    fn debug_file(&self, build_id: &str) -> Option<PathBuf>;
}

#[derive(Clone, Debug)]
pub struct Finder {
    symfs: Option<PathBuf>,
    /// perf's build-id caches.
    pub(crate) caches: Vec<PathBuf>,
    downloader: Option<Arc<dyn Downloader>>,
}

impl Finder {
    /// `symfs` stands for the root folder of the machine that was recorded.
    pub fn new(symfs: Option<&Path>) -> Self {
        let own = env::var_os("PERF_BUILDID_DIR").map(PathBuf::from);
        let own = own.or_else(|| Some(env::home_dir()?.join(".debug")));
        let caches = symfs.map(|symfs| symfs.join(".debug")).into_iter().chain(own).collect();
        Self { symfs: symfs.map(Path::to_owned), caches, downloader: None }
    }

    /// It is asked for the debug files that are not found here.
    pub fn with_downloader(self, downloader: Arc<dyn Downloader>) -> Self {
        Self { downloader: Some(downloader), ..self }
    }

    pub(crate) fn download(&self, build_id: &[u8]) -> Option<PathBuf> {
        self.downloader.as_ref()?.debug_file(&hex(build_id))
    }

    pub(crate) fn symfs(&self) -> Option<&Path> {
        self.symfs.as_deref()
    }

    /// A finder that looks nowhere but in `root`.
    pub fn confined(root: &Path) -> Self {
        Self { symfs: Some(root.to_owned()), caches: Vec::new(), downloader: None }
    }

    /// `path` as it is here.
    pub(crate) fn rooted(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.symfs.as_deref().unwrap_or("/".as_ref()).join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The places in the caches for the file `name` of a build.
    pub(crate) fn cached(&self, build_id: Option<&[u8]>, name: &str) -> Vec<PathBuf> {
        let folders = build_id.into_iter().flat_map(cache_entries);
        let folders = folders.flat_map(|id| self.caches.iter().map(move |cache| cache.join(&id)));
        // Before Linux 4.8 the entry was the file itself.
        folders.map(|entry| if entry.is_dir() { entry.join(name) } else { entry }).collect()
    }

    /// The file `path`, or `[vdso]`. With a build id, only that build will do.
    pub fn open(&self, path: &[u8], build_id: Option<&[u8]>) -> Result<Binary, Error> {
        let path = Path::new(OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)));
        let is_vdso = path.as_os_str().as_bytes().starts_with(b"[vdso");
        let mut places = vec![self.rooted(path)];
        places.extend(self.cached(build_id, if is_vdso { "vdso" } else { "elf" }));
        if let Some(symfs) = &self.symfs {
            if let Some(name) = path.file_name() {
                places.push(symfs.join(name));
            }
            let is_confined = self.caches.is_empty();
            if build_id.is_some() && !is_confined {
                places.push(path.to_owned());
            }
        } else if !path.is_absolute() {
            places.remove(0);
        }
        let mut binary = match first_of(&places, build_id) {
            Err(_) if is_vdso && build_id.is_some() => {
                Self::own_vdso()?.check(build_id, "this kernel's vDSO".as_ref())?
            }
            found => found?,
        };
        let (finder, path) = (self.clone(), path.as_os_str().as_bytes().to_vec());
        binary.debug_file = Box::new(move |id| map_file(&finder.debug_file(id, &path, None)?).ok());
        Ok(binary)
    }

    /// The vDSO that the running kernel gives this process.
    pub fn own_vdso() -> Result<Binary, Error> {
        let read = || {
            let maps = fs::read("/proc/self/maps")?;
            let vdso = Mapping::of_code(&maps).find(|mapping| mapping.path == b"[vdso]");
            let Range { start, end } = vdso.ok_or(io::ErrorKind::NotFound)?.span;
            let mut bytes = vec![0; (end - start) as usize];
            File::open("/proc/self/mem")?.read_exact_at(&mut bytes, start).map(|()| bytes)
        };
        read().map(Binary::from_bytes).map_err(|error| Error::Unreadable("the vDSO".into(), error))
    }
}

/// The first of `places` that has the right build, or else the most telling failure.
pub(crate) fn first_of(places: &[PathBuf], build_id: Option<&[u8]>) -> Result<Binary, Error> {
    let mut failure = Error::NoFile;
    for place in places {
        match (Binary::open(place).and_then(|binary| binary.check(build_id, place)), &failure) {
            (Ok(binary), _) => return Ok(binary),
            (Err(error), Error::NoFile) => failure = error,
            (Err(Error::NotFound(_)), _) => {}
            (Err(error), Error::NotFound(_)) => failure = error,
            _ => {}
        }
    }
    Err(failure)
}
