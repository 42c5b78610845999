//! The mappings and open files of sampled processes, kept for a while in case those exit.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use lru::LruCache;
use runlag_capture::{ProgramId, host};
use runlag_symbols::{Inode, Mapping, Process, VersionedFile};
use runlag_sync::lock;

const MAX_PROGRAMS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const MAX_FILES: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const MAX_MAPPING_BYTES: usize = 4 << 20;
const MAX_UNLOADS: usize = 64;
/// An open program keeps its file system busy, so it is not held for long.
const LIFE: Duration = Duration::from_secs(20);

/// A process between two execs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProgramKey {
    pub pid: u32,
    pub id: ProgramId,
}

/// Where code has gone from, and when that was noticed. Other code may have come there since, so what
/// is there now says nothing about an earlier sample.
#[derive(Clone, Default)]
pub struct Unloads(Vec<(Range<u64>, u64)>);

impl Unloads {
    pub fn compare(&mut self, before: &[Mapping], after: &[Mapping], now: u64) {
        for old in before.iter().filter(|old| old.inode.is_some()) {
            // `mprotect` splits and joins mappings, but moves no code.
            let is_same =
                |new: &Mapping| (new.inode, new.offset_of(0)) == (old.inode, old.offset_of(0));
            if !after.iter().any(is_same) {
                self.add(old.span.clone(), now);
            }
        }
    }

    fn add(&mut self, span: Range<u64>, now: u64) {
        self.0.retain(|(known, _)| *known != span);
        if self.0.len() == MAX_UNLOADS {
            self.0.remove(0);
        }
        self.0.push((span, now));
    }

    pub fn may_have_changed(&self, address: u64, since: u64) -> bool {
        self.0.iter().any(|(span, noticed)| span.contains(&address) && *noticed >= since)
    }
}

pub struct Program {
    pub key: ProgramKey,
    pub process: Process,
    pub unloads: Unloads,
    read_at: Instant,
    bytes: usize,
}

/// Clones share the same programs. No lock is held while a process or a file is read.
#[derive(Clone)]
pub struct Programs(Arc<Mutex<Caches>>);

struct Caches {
    programs: LruCache<ProgramKey, Arc<Program>>,
    /// By program too, as another may have another file with the same inode.
    files: LruCache<(ProgramKey, Inode), Arc<VersionedFile>>,
}

impl Programs {
    pub fn new() -> Self {
        let (programs, files) = (LruCache::new(MAX_PROGRAMS), LruCache::new(MAX_FILES));
        Self(Arc::new(Mutex::new(Caches { programs, files })))
    }

    /// Reads what `pid` runs now. What it ran before an exec, or before it exited, remains.
    pub fn read(&self, pid: u32, local_pid: u32) -> Option<Arc<Program>> {
        let process = Process::read(local_pid).ok().filter(|it| !it.mappings().is_empty())?;
        let runlag_symbols::Program { stack_start, code_end, inode } = process.program();
        let key = ProgramKey { pid, id: ProgramId::new(stack_start, code_end, inode) };
        let mut unloads = Unloads::default();
        if let Some(earlier) = self.get(key) {
            unloads.clone_from(&earlier.unloads);
            unloads.compare(earlier.process.mappings(), process.mappings(), host::now());
        }
        for mapping in process.mappings() {
            let Some(inode) = mapping.inode else { continue };
            let file = lock(&self.0).files.peek(&(key, inode)).cloned();
            if file.is_some_and(|file| !file.is_intact()) {
                lock(&self.0).files.pop(&(key, inode));
                unloads.add(mapping.span.clone(), host::now());
            }
        }
        let bytes = process.mappings().iter().map(Mapping::heap_bytes).sum();
        let program = Arc::new(Program { key, process, unloads, read_at: Instant::now(), bytes });
        let programs = &mut lock(&self.0).programs;
        programs.put(key, program.clone());
        while programs.iter().map(|(_, program)| program.bytes).sum::<usize>() > MAX_MAPPING_BYTES {
            programs.pop_lru();
        }
        Some(program)
    }

    pub fn get(&self, key: ProgramKey) -> Option<Arc<Program>> {
        lock(&self.0).programs.get(&key).cloned()
    }

    /// The file of one of a program's mappings. It stays open, and so outlasts its container.
    pub fn open(&self, program: &Program, mapping: &Mapping) -> Option<Arc<VersionedFile>> {
        let key = (program.key, mapping.inode?);
        if let Some(file) = lock(&self.0).files.get(&key) {
            return Some(file.clone());
        }
        let file = Arc::new(program.process.open_versioned(mapping)?);
        lock(&self.0).files.put(key, file.clone());
        Some(file)
    }

    /// Opens a program's executable and the files at `addresses`.
    pub fn keep_open(&self, program: &Program, addresses: &[u64]) {
        let sampled = addresses.iter().filter_map(|&address| program.process.mapping_at(address));
        for mapping in program.process.files().take(1).chain(sampled) {
            self.open(program, mapping);
        }
    }

    pub fn expire(&self) {
        let Caches { programs, files } = &mut *lock(&self.0);
        programs.retain(|_, program| program.read_at.elapsed() < LIFE);
        files.retain(|(key, _), _| programs.contains(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_in_another_s_place_does_not_stand_for_it() {
        let file = |span, offset, number| Mapping {
            span,
            offset,
            inode: Some(Inode { device: 1, number }),
            ..Mapping::default()
        };
        let before = [file(0x1000..0x3000, 0, 1), file(0x8000..0x9000, 0, 2)];
        let after = [file(0x2000..0x3000, 0x1000, 1), file(0x8000..0x9000, 0, 3)];
        let mut unloads = Unloads::default();
        unloads.compare(&before, &after, 100);
        let changed = [(0x8010, 99), (0x8010, 101), (0x2010, 99)]
            .map(|(address, time)| unloads.may_have_changed(address, time));
        assert_eq!(changed, [true, false, false]);
    }
}
