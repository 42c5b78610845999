//! Names the addresses in stack samples, while the processes are still there to ask.

use std::ffi::OsStr;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use runlag_symbols::{Binary, Finder, Mapping, Symbols, open_regular};
use runlag_text::escape;
use rustc_hash::FxHashMap;

const MAX_PROCESSES: usize = 64;
const MAX_BINARIES: usize = 32;
/// Of symbols, while one process's stacks are named. Code in a file past that goes by the file's name.
const MAX_BYTES: u64 = 256 << 20;
/// Between processes. The file that was used last stays, whatever its size.
const KEPT_BYTES: u64 = 32 << 20;
/// An open program keeps its file system busy, so it is not held for long.
const LIFE: Duration = Duration::from_secs(20);
const KERNEL_SYMBOLS_LIFE: Duration = Duration::from_secs(600);

struct Process {
    /// As our /proc numbers it.
    local_pid: u32,
    mappings: Vec<Mapping>,
}

/// Forgets what has not been used for a while, and the least recently used past a limit.
struct Cache<K, V>(FxHashMap<K, (V, Instant)>);

impl<K: std::hash::Hash + Eq + Copy, V> Cache<K, V> {
    fn get_or_insert(&mut self, key: K, limit: usize, make: impl FnOnce() -> V) -> &mut V {
        if !self.0.contains_key(&key) {
            self.keep_latest(limit - 1);
        }
        let (value, used) = self.0.entry(key).or_insert_with(|| (make(), Instant::now()));
        *used = Instant::now();
        value
    }

    fn keep_latest(&mut self, count: usize) {
        while self.0.len() > count {
            let oldest = self.0.iter().min_by_key(|(_, (_, used))| *used).map(|(key, _)| *key);
            self.0.retain(|key, _| Some(*key) != oldest);
        }
    }

    fn expire(&mut self, life: Duration) {
        self.0.retain(|_, (_, used)| used.elapsed() < life);
    }
}

/// A file is read only once a name is needed, and is copied: if it were mapped, whoever truncated it
/// would crash the agent.
enum Held {
    Open(fs::File),
    /// With the bytes that it takes.
    Read(Box<Binary>, u64),
    Unreadable,
}

type Binaries = Cache<(u64, u64), Option<Held>>;

impl Binaries {
    /// The bytes of each file that has been read, and when it was last used.
    fn sizes(&self) -> impl Iterator<Item = (u64, Instant)> {
        self.0.values().filter_map(|(held, used)| match held {
            Some(Held::Read(_, bytes)) => Some((*bytes, *used)),
            _ => None,
        })
    }

    fn bytes(&self) -> u64 {
        self.sizes().map(|(bytes, _)| bytes).sum()
    }

    fn shrink_to(&mut self, bytes: u64) {
        while self.bytes() > bytes && self.sizes().count() > 1 {
            let oldest = self.sizes().map(|(_, used)| used).min();
            self.0.retain(|_, (_, used)| Some(*used) != oldest);
        }
    }
}

pub struct Processes {
    by_pid: Cache<u32, Process>,
    binaries: Binaries,
    kernel: Cache<(), Symbols>,
}

impl Processes {
    pub fn new() -> Self {
        let (by_pid, binaries, kernel) = Default::default();
        Self { by_pid: Cache(by_pid), binaries: Cache(binaries), kernel: Cache(kernel) }
    }

    pub fn expire(&mut self) {
        self.by_pid.expire(LIFE);
        self.binaries.expire(LIFE);
        self.binaries.shrink_to(KEPT_BYTES);
        self.kernel.expire(KERNEL_SYMBOLS_LIFE);
    }

    /// Takes the mappings and files of `other`, but keeps the symbols that have already been read.
    pub fn take_over(&mut self, other: &mut Self) {
        self.by_pid.0.extend(other.by_pid.0.drain());
        self.by_pid.keep_latest(MAX_PROCESSES);
        for (file, (held, used)) in other.binaries.0.drain() {
            let ours = self.binaries.0.remove(&file).and_then(|(ours, _)| ours);
            self.binaries.0.insert(file, (ours.or(held), used));
        }
        self.binaries.keep_latest(MAX_BINARIES);
    }

    /// Reads a process's mappings. If it has exited, those read before remain.
    pub fn look_at(&mut self, pid: u32, local_pid: u32) {
        self.binaries.shrink_to(KEPT_BYTES);
        let process = Process::read(local_pid);
        if !process.mappings.is_empty() {
            self.by_pid.0.remove(&pid);
            self.by_pid.get_or_insert(pid, MAX_PROCESSES, || process);
        }
    }

    /// Opens a process's program and the file at `address`, so that they outlast its container.
    pub fn hold(&mut self, pid: u32, address: u64) {
        let Some((process, _)) = self.by_pid.0.get(&pid) else { return };
        for mapping in process.mappings.first().into_iter().chain(process.mapping_at(address)) {
            process.held(mapping, &mut self.binaries);
        }
    }

    /// The same for as many of its files as there is room for.
    pub fn hold_all(&mut self, pid: u32) {
        let Some((process, _)) = self.by_pid.0.get(&pid) else { return };
        for mapping in process.mappings.iter().take(MAX_BINARIES) {
            process.held(mapping, &mut self.binaries);
        }
    }

    /// The name of each file that a process has code from, and the paths at which it may be opened.
    pub fn files_of(local_pid: u32) -> Vec<(Vec<u8>, Vec<PathBuf>)> {
        let mut process = Process::read(local_pid);
        let mut seen = rustc_hash::FxHashSet::default();
        process.mappings.retain(|mapping| mapping.file.1 != 0 && seen.insert(mapping.file));
        process
            .mappings
            .iter()
            .map(|mapping| (mapping.path.clone(), process.paths(mapping)))
            .collect()
    }

    /// Names a stack, innermost frame first.
    pub fn frames(&mut self, pid: u32, kernel: &[u64], user: &[u64]) -> Vec<String> {
        // A return address lies just past its call, which may be a function's last instruction.
        let inside = |(depth, address): (usize, &u64)| address - u64::from(depth > 0);
        let kernel = kernel.iter().enumerate().map(inside);
        let mut frames: Vec<_> = kernel.map(|address| self.kernel_function(address)).collect();
        // Without frame pointers the walk soon leaves the code.
        let user = user.iter().enumerate().map(inside);
        frames.extend(user.map_while(|address| self.user_function(pid, address)));
        frames.dedup();
        frames
    }

    pub fn kernel_function(&mut self, address: u64) -> String {
        let read = || Symbols::from_kallsyms(fs::read("/proc/kallsyms").unwrap_or_default());
        let symbol = self.kernel.get_or_insert((), 1, read).at(address);
        symbol.and_then(|symbol| symbol.name()).unwrap_or_else(|| "[kernel]".into())
    }

    /// The function, or else its file in brackets. `None` if no code is mapped there.
    pub fn user_function(&mut self, pid: u32, address: u64) -> Option<String> {
        let (process, _) = self.by_pid.0.get(&pid)?;
        let mapping = process.mapping_at(address)?;
        let binary = process.binary(mapping, &mut self.binaries);
        let name = binary.and_then(|binary| {
            let address = binary.address_of(address - mapping.span.start + mapping.offset)?;
            binary.symbols().at(address)?.name()
        });
        let file = mapping.path.rsplit(|&byte| byte == b'/').next().filter(|name| !name.is_empty());
        let file = escape(file.unwrap_or(b"anonymous"));
        Some(name.unwrap_or_else(|| format!("[{}]", file.trim_matches(['[', ']']))))
    }
}

impl Process {
    fn read(local_pid: u32) -> Self {
        let maps = fs::read(format!("/proc/{local_pid}/maps")).unwrap_or_default();
        let mappings = Mapping::of_code(&maps).collect();
        Self { local_pid, mappings }
    }

    fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        self.mappings.iter().find(|mapping| mapping.span.contains(&address))
    }

    fn held<'a>(&self, mapping: &Mapping, binaries: &'a mut Binaries) -> Option<&'a mut Held> {
        if mapping.file.1 == 0 && mapping.path != b"[vdso]" {
            return None;
        }
        let held = binaries.get_or_insert(mapping.file, MAX_BINARIES, || None);
        if held.is_none() {
            *held = match mapping.file.1 {
                0 => {
                    Some(Finder::own_vdso().map_or(Held::Unreadable, |it| Held::Read(it.into(), 0)))
                }
                _ => self.paths(mapping).iter().find_map(|path| open_regular(path)).map(Held::Open),
            };
        }
        held.as_mut()
    }

    fn binary<'a>(&self, mapping: &Mapping, binaries: &'a mut Binaries) -> Option<&'a Binary> {
        let room = MAX_BYTES.saturating_sub(binaries.bytes());
        let held = self.held(mapping, binaries)?;
        if let Held::Open(file) = held {
            *held = match Finder::new(None).copy_symbols(file, &mapping.path, room) {
                Ok((binary, bytes)) => Held::Read(binary.into(), bytes),
                Err(error) if error.kind() == ErrorKind::FileTooLarge => return None,
                Err(_) => Held::Unreadable,
            };
        }
        if let Held::Read(binary, _) = held { Some(binary) } else { None }
    }

    /// Through `map_files`, which reaches deleted files too; or else by name, below the process's
    /// root or, once it has exited, below ours.
    fn paths(&self, mapping: &Mapping) -> Vec<PathBuf> {
        let name = OsStr::from_bytes(mapping.path.strip_prefix(b"/").unwrap_or(&mapping.path));
        let folder = PathBuf::from(format!("/proc/{}", self.local_pid));
        let mapped =
            folder.join(format!("map_files/{:x}-{:x}", mapping.span.start, mapping.span.end));
        let is_same =
            |path: &PathBuf| path.metadata().is_ok_and(|file| file.ino() == mapping.file.1);
        let ours = Some(Path::new("/").join(name)).filter(is_same);
        [mapped, folder.join("root").join(name)].into_iter().chain(ours).collect()
    }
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

    #[test]
    fn symbols_past_the_limit_are_not_read_until_others_have_made_room() {
        let mut processes = Processes::new();
        processes.look_at(7, std::process::id());
        for inode in 1..=2 {
            let large = Held::Read(Binary::from_bytes(Vec::new()).into(), MAX_BYTES / 2);
            processes.binaries.get_or_insert((0, inode), MAX_BINARIES, || Some(large));
        }
        assert!(processes.user_function(7, landmark()).unwrap().starts_with("[runlag"));
        processes.look_at(7, std::process::id());
        assert!(processes.user_function(7, landmark()).unwrap().ends_with("tests::landmark"));
        processes.expire();
        assert!(processes.binaries.bytes() < MAX_BYTES / 2);
    }
}
