//! Names the addresses in stack samples, while the processes are still there to ask.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use runlag_symbols::{Binary, Finder, Symbols};
use runlag_text::escape;
use rustc_hash::FxHashMap;

const MAX_PROCESSES: usize = 64;
const MAX_BINARIES: usize = 32;
/// A process's root folder keeps its container's mounts alive, so it is not held for long.
const PROCESS_LIFE: Duration = Duration::from_secs(20);
const SYMBOLS_LIFE: Duration = Duration::from_secs(600);

struct Mapping {
    start: u64,
    end: u64,
    offset: u64,
    path: Vec<u8>,
}

struct Process {
    /// As our /proc numbers it.
    local_pid: u32,
    root: Option<File>,
    mappings: Vec<Mapping>,
}

/// Forgets what has not been used for a while, and the least recently used past a limit.
struct Cache<K, V>(FxHashMap<K, (V, Instant)>);

impl<K: std::hash::Hash + Eq + Copy, V> Cache<K, V> {
    fn get_or_insert(&mut self, key: K, limit: usize, make: impl FnOnce() -> V) -> &mut V {
        if self.0.len() >= limit && !self.0.contains_key(&key) {
            let oldest = self.0.iter().min_by_key(|(_, (_, used))| *used).map(|(key, _)| *key);
            self.0.retain(|key, _| Some(*key) != oldest);
        }
        let (value, used) = self.0.entry(key).or_insert_with(|| (make(), Instant::now()));
        *used = Instant::now();
        value
    }

    fn expire(&mut self, life: Duration) {
        self.0.retain(|_, (_, used)| used.elapsed() < life);
    }
}

pub struct Processes {
    by_pid: Cache<u32, Process>,
    /// By device, inode and time of change.
    binaries: Cache<(u64, u64, i64), Option<Binary>>,
    kernel: Cache<(), Symbols>,
}

impl Processes {
    pub fn new() -> Self {
        let (by_pid, binaries, kernel) = Default::default();
        Self { by_pid: Cache(by_pid), binaries: Cache(binaries), kernel: Cache(kernel) }
    }

    pub fn expire(&mut self) {
        self.by_pid.expire(PROCESS_LIFE);
        self.binaries.expire(SYMBOLS_LIFE);
        self.kernel.expire(SYMBOLS_LIFE);
    }

    /// Reads a process's mappings. If it has exited, those read before remain.
    pub fn look_at(&mut self, pid: u32, local_pid: u32) {
        let maps = fs::read(format!("/proc/{local_pid}/maps")).unwrap_or_default();
        let mappings: Vec<_> =
            maps.split(|&byte| byte == b'\n').filter_map(executable_mapping).collect();
        if !mappings.is_empty() {
            let root = File::open(format!("/proc/{local_pid}/root")).ok();
            self.by_pid.0.remove(&pid);
            self.by_pid.get_or_insert(pid, MAX_PROCESSES, || Process { local_pid, root, mappings });
        }
    }

    pub fn kernel_function(&mut self, address: u64) -> String {
        let read = || Symbols::from_kallsyms(fs::read("/proc/kallsyms").unwrap_or_default());
        let symbol = self.kernel.get_or_insert((), 1, read).at(address);
        symbol.and_then(|symbol| symbol.name()).unwrap_or_else(|| "[kernel]".into())
    }

    /// The function, or else its file in brackets. `None` if no code is mapped there.
    pub fn user_function(&mut self, pid: u32, address: u64) -> Option<String> {
        let (process, _) = self.by_pid.0.get(&pid)?;
        let mapping = process.mappings.iter().find(|it| (it.start..it.end).contains(&address))?;
        let binary = if mapping.path == b"[vdso]" {
            self.binaries
                .get_or_insert((0, 0, 0), MAX_BINARIES, || Finder::own_vdso().ok())
                .as_ref()
        } else {
            process.file_of(mapping).and_then(|(path, file)| {
                let key = (file.dev(), file.ino(), file.ctime());
                self.binaries.get_or_insert(key, MAX_BINARIES, || Binary::open(&path).ok()).as_ref()
            })
        };
        let name = binary.and_then(|binary| {
            let address = binary.address_of(address - mapping.start + mapping.offset)?;
            binary.symbols().at(address)?.name()
        });
        let file = mapping.path.rsplit(|&byte| byte == b'/').next().filter(|name| !name.is_empty());
        let file = escape(file.unwrap_or(b"anonymous"));
        Some(name.unwrap_or_else(|| format!("[{}]", file.trim_matches(['[', ']']))))
    }
}

impl Process {
    /// Through `map_files`, which reaches deleted files too, or else below the process's root.
    fn file_of(&self, mapping: &Mapping) -> Option<(PathBuf, fs::Metadata)> {
        let mapped =
            format!("/proc/{}/map_files/{:x}-{:x}", self.local_pid, mapping.start, mapping.end);
        let relative = mapping.path.strip_prefix(b"/").map(std::ffi::OsStr::from_bytes);
        let named = self.root.as_ref().zip(relative).map(|(root, relative)| {
            Path::new(&format!("/proc/self/fd/{}", root.as_raw_fd())).join(relative)
        });
        let mut paths = std::iter::once(PathBuf::from(mapped)).chain(named);
        paths.find_map(|path| fs::metadata(&path).ok().map(|file| (path, file)))
    }
}

/// Reads a line of /proc/PID/maps.
fn executable_mapping(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let ((start, end), access, offset) = (text()?.split_once('-')?, text()?, text()?);
    let hex = |number| u64::from_str_radix(number, 16).ok();
    let path = fields.nth(2).unwrap_or_default().trim_ascii_start();
    access.contains('x').then(|| {
        Some(Mapping {
            start: hex(start)?,
            end: hex(end)?,
            offset: hex(offset)?,
            path: path.into(),
        })
    })?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(never)]
    fn landmark() -> u64 {
        std::hint::black_box(landmark as fn() -> u64 as usize as u64)
    }

    #[test]
    fn a_function_of_this_process_is_named_and_a_wild_address_is_not() {
        let mut processes = Processes::new();
        processes.look_at(7, std::process::id());
        assert!(processes.user_function(7, landmark()).unwrap().ends_with("tests::landmark"));
        assert_eq!(processes.user_function(7, 8), None);
    }
}
