//! The mappings of a running process, and the files behind them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashSet;
use rustix::time::{ClockId, clock_gettime};

use crate::file::open_regular;
use crate::mapping::{Inode, Mapping};
use crate::versioned_file::VersionedFile;

const MAX_OPTION_BYTES: u64 = 256 << 10;

/// The executable mappings of a process at one moment.
pub struct Process {
    pid: u32,
    /// A thread that was alive then. Once the main thread has exited, /proc/PID has no mappings, no
    /// `map_files` and no root, but /proc/TID of any other thread has all three.
    tid: u32,
    program: Program,
    mappings: Vec<Mapping>,
    /// On the clock of files' timestamps.
    read_at: (i64, i64),
}

/// Tells a process from what it was before an exec, and from an earlier one with its pid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Program {
    pub stack_start: u64,
    pub code_end: u64,
    /// The executable's inode if addresses are not randomised, and otherwise 0.
    pub inode: u64,
}

impl Program {
    fn read(tid: u32) -> io::Result<Self> {
        const PF_RANDOMIZE: u64 = 0x40_0000;
        let stat = fs::read(format!("/proc/{tid}/stat"))?;
        let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
        let after_name = String::from_utf8_lossy(after_name);
        // Numbered as in proc(5), where the name is the second.
        let field = |number: usize| {
            after_name.split(' ').nth(number - 2).and_then(|it| it.parse().ok()).unwrap_or(0)
        };
        let inode = if field(9) & PF_RANDOMIZE == 0 {
            fs::metadata(format!("/proc/{tid}/exe")).map_or(0, |file| file.ino())
        } else {
            0
        };
        Ok(Self { stack_start: field(28), code_end: field(27), inode })
    }
}

impl Process {
    /// `pid` is as our /proc numbers it. A kernel thread and a zombie have no mappings.
    pub fn read(pid: u32) -> io::Result<Self> {
        let main = Self::read_through(pid, pid)?;
        if !main.mappings.is_empty() {
            return Ok(main);
        }
        let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
        let tids = threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok());
        let mut others = tids.filter_map(|tid| Self::read_through(pid, tid).ok());
        Ok(others.find(|other| !other.mappings.is_empty()).unwrap_or(main))
    }

    fn read_through(pid: u32, tid: u32) -> io::Result<Self> {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        let program = Program::read(tid)?;
        let maps = File::open(format!("/proc/{tid}/maps"))?;
        let mut mappings = Mapping::read_code(BufReader::new(maps))?;
        // The thread has exited or called exec meanwhile.
        if Program::read(tid)? != program {
            mappings.clear();
        }
        Ok(Self { pid, tid, program, mappings, read_at: (now.tv_sec, now.tv_nsec) })
    }

    /// From the kernel's records, the last of which is `age` old. Its files are sought in the root
    /// folder of the first of `ancestry` that is still alive.
    pub fn from_records(pid: u32, ancestry: &[u32], mappings: Vec<Mapping>, age: Duration) -> Self {
        let is_alive = |pid: &&u32| Path::new(&format!("/proc/{pid}/root")).exists();
        let tid = *ancestry.iter().find(is_alive).unwrap_or(&pid);
        let then = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(age);
        let read_at = (then.as_secs() as i64, then.subsec_nanos().into());
        Self { pid, tid, program: Program::default(), mappings, read_at }
    }

    /// The start of its environment, and then that of its command line.
    pub fn options(&self) -> Vec<u8> {
        let mut options = Vec::new();
        for name in ["environ", "cmdline"] {
            let file = File::open(format!("/proc/{}/{name}", self.pid));
            let _ = file.and_then(|file| file.take(MAX_OPTION_BYTES).read_to_end(&mut options));
        }
        options
    }

    /// Whether a file that was opened for a mapping with the same inode is this one's too. It costs
    /// less than opening it again.
    pub fn has_mapped(&self, mapping: &Mapping, file: &VersionedFile) -> bool {
        let named = places(self.tid, &mapping.span, &mapping.path).map(|[_, named]| named);
        named.and_then(|path| fs::metadata(path).ok()).is_some_and(|found| {
            let (inode, changed) = (file.version.inode(), file.version.changed);
            (found.dev(), found.ino()) == (inode.device, inode.number)
                && (found.ctime(), found.ctime_nsec()) == changed
                && changed < self.read_at
        })
    }

    pub fn program(&self) -> Program {
        self.program
    }

    /// What its pid runs by now.
    pub fn current_program(&self) -> Option<Program> {
        Program::read(self.tid).ok()
    }

    pub(crate) fn pid(&self) -> u32 {
        self.pid
    }

    /// The thread through which it was read.
    pub fn live_thread(&self) -> u32 {
        self.tid
    }

    /// In order of address.
    pub fn mappings(&self) -> &[Mapping] {
        &self.mappings
    }

    pub fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        let next = self.mappings.partition_point(|mapping| mapping.span.end <= address);
        self.mappings.get(next).filter(|mapping| mapping.span.contains(&address))
    }

    /// The first mapping of each file.
    pub fn files(&self) -> impl Iterator<Item = &Mapping> {
        let mut seen = FxHashSet::default();
        self.mappings.iter().filter(move |it| it.inode.is_some_and(|inode| seen.insert(inode)))
    }

    /// The process's root folder.
    pub fn root(&self) -> PathBuf {
        format!("/proc/{}/root", self.tid).into()
    }

    /// Opens the file that is mapped, and never another that has taken its name or its inode.
    pub fn open(&self, mapping: &Mapping) -> Option<File> {
        Some(self.open_versioned(mapping)?.file)
    }

    /// The same, for a file that is read later.
    pub fn open_versioned(&self, mapping: &Mapping) -> Option<VersionedFile> {
        let inode = mapping.inode?;
        // Our own root serves once the process has exited.
        let ours = PathBuf::from(OsStr::from_bytes(&mapping.path));
        let places = places(self.tid, &mapping.span, &mapping.path)?.into_iter().chain([ours]);
        let mut files = places.filter_map(|place| VersionedFile::new(open_regular(&place)?));
        let found = files.find(|it| {
            it.version.inode() == inode
                || as_mapped(&it.file) == Some(inode)
                || it.version.inode().number == inode.number && is_overlaid(&it.file)
        })?;
        let is_older_than_mapping = found.version.changed < self.read_at;
        (is_older_than_mapping || self.still_has(mapping)).then(|| found.in_root_of(self.tid))
    }

    fn still_has(&self, mapping: &Mapping) -> bool {
        Self::read(self.pid).is_ok_and(|now| {
            let inode = now.mapping_at(mapping.span.start).and_then(|now| now.inode);
            now.program == self.program && inode == mapping.inode
        })
    }
}

/// For a mapping from a perf record, which has no inode: the file that `pid` has mapped at its span,
/// or else the one that it now has at its path. The caller compares build ids.
pub fn open_mapped(pid: u32, mapping: &Mapping) -> Option<File> {
    let through =
        |tid| places(tid, &mapping.span, &mapping.path)?.iter().find_map(|it| open_regular(it));
    let has_main_thread = || Path::new(&format!("/proc/{pid}/root")).exists();
    match through(pid) {
        None if !has_main_thread() => through(Process::read(pid).ok()?.tid),
        found => found,
    }
}

/// `map_files` reaches deleted files too, but takes more privilege than the name does.
fn places(tid: u32, span: &Range<u64>, path: &[u8]) -> Option<[PathBuf; 2]> {
    let name = path.strip_prefix(b"/").filter(|name| !name.starts_with(b"/"))?;
    let folder = PathBuf::from(format!("/proc/{tid}"));
    let mapped = folder.join(format!("map_files/{:x}-{:x}", span.start, span.end));
    Some([mapped, folder.join("root").join(OsStr::from_bytes(name))])
}

/// perf's records of such a file have, on some kernels, the device of the layer below.
fn is_overlaid(file: &File) -> bool {
    const OVERLAYFS: u32 = 0x794c_7630;
    rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type as u32 == OVERLAYFS)
}

/// The inode that a mapping of `file` shows. On btrfs and overlayfs, `stat` gives another.
fn as_mapped(file: &File) -> Option<Inode> {
    let page = memmap2::MmapOptions::new().len(1).map_raw_read_only(file).ok()?;
    let maps = fs::read("/proc/thread-self/maps").ok()?;
    Mapping::all(&maps).find(|ours| ours.span.contains(&(page.as_ptr() as u64)))?.inode
}
