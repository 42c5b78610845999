//! The mappings of a running process, and the files behind them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;

use crate::live::open_regular;
use crate::maps::Mapping;

/// The executable mappings of a process at one moment.
pub struct Process {
    /// A thread that was alive then. Once the main thread has exited, /proc/PID has no mappings, no
    /// `map_files` and no root, but /proc/TID of any other thread has all three.
    tid: u32,
    mappings: Vec<Mapping>,
}

impl Process {
    /// `pid` is as our /proc numbers it. A kernel thread and a zombie have no mappings.
    pub fn read(pid: u32) -> io::Result<Self> {
        let through = |tid| -> io::Result<Self> {
            let maps = fs::read(format!("/proc/{tid}/maps"))?;
            Ok(Self { tid, mappings: Mapping::of_code(&maps).collect() })
        };
        let main = through(pid)?;
        if !main.mappings.is_empty() {
            return Ok(main);
        }
        let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
        let tids = threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok());
        let mut others = tids.filter_map(|tid| through(tid).ok());
        Ok(others.find(|other| !other.mappings.is_empty()).unwrap_or(main))
    }

    /// In order of address.
    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    /// The first mapping of each file.
    pub fn files(&self) -> impl Iterator<Item = &Mapping> {
        let mut seen = FxHashSet::default();
        self.mappings.iter().filter(move |mapping| mapping.file.1 != 0 && seen.insert(mapping.file))
    }

    /// The process's root folder.
    pub fn root(&self) -> PathBuf {
        format!("/proc/{}/root", self.tid).into()
    }

    /// Opens the inode that is mapped, and never another file that has taken its name.
    ///
    /// `map_files` reaches deleted files too, but takes more privilege than the name does. Our own
    /// root serves once the process has exited.
    pub fn open(&self, mapping: &Mapping) -> Option<File> {
        let name = Path::new(OsStr::from_bytes(mapping.path.strip_prefix(b"/")?));
        let (tid, span) = (self.tid, &mapping.span);
        let mapped = format!("/proc/{tid}/map_files/{:x}-{:x}", span.start, span.end);
        let places = [mapped.into(), self.root().join(name), Path::new("/").join(name)];
        places.iter().filter_map(|place| open_regular(place)).find(|file| is_mapped(file, mapping))
    }
}

fn is_mapped(file: &File, mapping: &Mapping) -> bool {
    let Ok(found) = file.metadata() else { return false };
    let device = u64::from(libc::major(found.dev())) << 32 | u64::from(libc::minor(found.dev()));
    (device, found.ino()) == mapping.file || as_mapped(file) == Some(mapping.file)
}

/// The device and inode that a mapping of `file` shows. On btrfs and overlayfs, `stat` gives others.
fn as_mapped(file: &File) -> Option<(u64, u64)> {
    let page = memmap2::MmapOptions::new().len(1).map_raw_read_only(file).ok()?;
    let maps = fs::read("/proc/thread-self/maps").ok()?;
    let ours = Mapping::all(&maps).find(|ours| ours.span.contains(&(page.as_ptr() as u64)))?;
    Some(ours.file)
}
