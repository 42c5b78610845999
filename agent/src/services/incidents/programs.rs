//! The mappings of sampled processes, kept for a while in case those exit.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use lru::LruCache;
use runlag_capture::{ProgramId, host};
use runlag_symbols::{AddressSpace, CodeFile, Finder, Inode, Jit, Mapping, Process};
use runlag_sync::lock;
use rustc_hash::FxHashMap;

use super::open_files::{FileId, OpenFile, OpenFiles};
use super::recent_changes::{Origin, RecentChanges, Start};

const MAX_PROGRAMS: NonZeroUsize = NonZeroUsize::new(2048).unwrap();
const MAX_MAPPING_BYTES: usize = 8 << 20;
const MAX_UNLOADS: usize = 64;
/// Of the mappings that are added to those known. Past it, the process is read again.
const MAX_MAPPINGS: usize = 1024;
/// An open program keeps its file system busy, so it is not held for long.
const LIFE: Duration = Duration::from_secs(20);
/// A process is read again after this long, or after the shorter time if it may have new code.
const REREAD_NS: u64 = 15_000_000_000;
const EARLY_REREAD_NS: u64 = 200_000_000;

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
    /// The time that the mappings are from, and when they were last checked. On the events' clock.
    mapped_at: u64,
    read_at: AtomicU64,
    used_at: AtomicU64,
    /// `None` for a file that could not be opened.
    files: Mutex<FxHashMap<Inode, Option<FileId>>>,
    jit: OnceLock<Option<Jit>>,
    has_sample: AtomicBool,
}

impl Program {
    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.process.mappings().iter().map(Mapping::heap_bytes).sum::<usize>()
    }

    /// True at the first call.
    pub fn is_first_sample(&self) -> bool {
        !self.has_sample.swap(true, Relaxed)
    }

    /// What was mapped at `address` at `time`, as far as that is known.
    pub fn mapping_at(&self, address: u64, time: u64) -> Option<&Mapping> {
        self.process.mapping_at(address).filter(|_| !self.unloads.may_have_changed(address, time))
    }

    fn has(&self, mapping: &Mapping) -> bool {
        self.process.mapping_at(mapping.span.start).is_some_and(|known| {
            known.span.end >= mapping.span.end
                && known.inode == mapping.inode
                && (known.inode.is_none() || known.offset_of(0) == mapping.offset_of(0))
        })
    }
}

/// Clones share the same programs. No lock is held while a process or a file is read.
#[derive(Clone, Default)]
pub struct Programs(Arc<Shared>);

#[derive(Default)]
struct Shared {
    known: Mutex<Known>,
    files: OpenFiles,
    history: Mutex<RecentChanges>,
}

struct Known {
    programs: LruCache<ProgramKey, Arc<Program>>,
    bytes: usize,
}

impl Default for Known {
    fn default() -> Self {
        Self { programs: LruCache::new(MAX_PROGRAMS), bytes: 0 }
    }
}

impl Programs {
    pub fn history(&self) -> MutexGuard<'_, RecentChanges> {
        lock(&self.0.history)
    }

    /// The program of a sample that was taken at `time` and at the address `pc`. The kernel's records
    /// serve where they can: they cost less than /proc, and outlast the process.
    pub fn at(
        &self,
        key: ProgramKey,
        time: u64,
        pc: u64,
        local_pid: impl FnOnce() -> Option<u32>,
    ) -> Option<Arc<Program>> {
        // In the middle of an exec.
        if key.id == ProgramId::default() {
            return None;
        }
        let program = self.replay(key, time, 0);
        if let Some(program) = &program {
            let read_at = program.read_at.load(Relaxed);
            let is_sure = program.process.mapping_at(pc).is_some()
                && self
                    .history()
                    .is_complete_since(read_at.max(time.saturating_sub(REREAD_NS / 2)));
            if time < read_at + if is_sure { REREAD_NS } else { EARLY_REREAD_NS } {
                return Some(program.clone());
            }
            program.read_at.store(time, Relaxed);
        }
        let read = local_pid().and_then(|local_pid| self.read(key.pid, local_pid));
        read.filter(|read| read.key == key).or(program)
    }

    /// What is known of a program, brought up to `time` from the kernel's records.
    fn replay(&self, key: ProgramKey, time: u64, forks: usize) -> Option<Arc<Program>> {
        const MAX_FORKS: usize = 4;
        let known = self.get(key);
        let since = known.as_ref().map_or(0, |known| known.mapped_at);
        let Origin { mapped, start } = self.history().origin(key.pid, since, time);
        let mut mappings = match (start, &known) {
            (Start::Exec, _) => Vec::new(),
            (Start::Fork { parent, time }, _) if forks < MAX_FORKS => {
                let key = ProgramKey { pid: parent, ..key };
                let parent =
                    self.replay(key, time, forks + 1).or_else(|| self.read(parent, parent));
                parent.filter(|parent| parent.key == key)?.process.mappings().to_vec()
            }
            (Start::Earlier, Some(known)) if mapped.iter().all(|(_, it)| known.has(it)) => {
                return Some(known.clone());
            }
            (Start::Earlier, Some(known)) => known.process.mappings().to_vec(),
            _ => return None,
        };
        if mappings.len() + mapped.len() > MAX_MAPPINGS {
            return None;
        }
        let last_change = mapped.last().map_or(time, |&(at, _)| at);
        for (_, mapping) in mapped {
            mapping.add_to(&mut mappings);
        }
        let age = Duration::from_nanos(host::now().saturating_sub(last_change));
        let ancestry = self.history().ancestry(key.pid, time);
        let process = Process::from_records(key.pid, &ancestry, mappings, age);
        let read_at = known.filter(|_| start == Start::Earlier).map(|it| it.read_at.load(Relaxed));
        Some(self.put(key, process, time, read_at.unwrap_or(time)))
    }

    /// Reads what `pid` runs now. What it ran before an exec, or before it exited, remains.
    pub fn read(&self, pid: u32, local_pid: u32) -> Option<Arc<Program>> {
        let now = host::now();
        let process = Process::read(local_pid).ok().filter(|it| !it.mappings().is_empty())?;
        let runlag_symbols::Program { stack_start, code_end, inode } = process.program();
        let key = ProgramKey { pid, id: ProgramId::new(stack_start, code_end, inode) };
        Some(self.put(key, process, now, now))
    }

    fn put(&self, key: ProgramKey, process: Process, mapped_at: u64, read_at: u64) -> Arc<Program> {
        let (mut unloads, mut files, mut jit) = (Unloads::default(), FxHashMap::default(), None);
        if let Some(earlier) = self.get(key) {
            unloads.clone_from(&earlier.unloads);
            unloads.compare(earlier.process.mappings(), process.mappings(), mapped_at - 1);
            files.clone_from(&lock(&earlier.files));
            jit = earlier.jit.get().copied().flatten();
        }
        files.retain(|&inode, id: &mut Option<FileId>| {
            let mut own = process.mappings().iter().filter(|it| it.inode == Some(inode));
            if id.is_some_and(|id| self.0.files.is_overwritten(id)) {
                own.for_each(|mapping| unloads.add(mapping.span.clone(), mapped_at - 1));
                return false;
            }
            id.is_some() && own.next().is_some()
        });
        let program = Arc::new(Program {
            key,
            process,
            unloads,
            mapped_at,
            read_at: read_at.into(),
            used_at: host::now().into(),
            files: files.into(),
            jit: jit.map_or_else(OnceLock::new, |jit| Some(jit).into()),
            has_sample: false.into(),
        });
        let Known { programs, bytes } = &mut *lock(&self.0.known);
        *bytes += program.bytes();
        *bytes -= programs.push(key, program.clone()).map_or(0, |(_, old)| old.bytes());
        while *bytes > MAX_MAPPING_BYTES
            && let Some((_, old)) = programs.pop_lru()
        {
            *bytes -= old.bytes();
        }
        program
    }

    pub fn get(&self, key: ProgramKey) -> Option<Arc<Program>> {
        let program = lock(&self.0.known).programs.get(&key)?.clone();
        program.used_at.store(host::now(), Relaxed);
        Some(program)
    }

    /// The file of one of a program's mappings.
    pub fn open(&self, program: &Program, mapping: &Mapping) -> Option<Arc<OpenFile>> {
        let inode = mapping.inode?;
        let known = lock(&program.files).get(&inode).copied();
        if let Some(id) = known
            && let Some(file) = self.0.files.get(id?)
        {
            return Some(file);
        }
        let file = self.0.files.open(&program.process, mapping);
        lock(&program.files).insert(inode, file.as_ref().map(|file| file.id));
        file
    }

    /// Opens a program's executable and the files at `addresses`.
    pub fn keep_open(&self, program: &Program, addresses: &[u64]) {
        let sampled = addresses.iter().filter_map(|&address| program.process.mapping_at(address));
        for mapping in program.process.files().take(1).chain(sampled) {
            self.open(program, mapping);
        }
    }

    pub fn space<'a>(&'a self, program: Option<&'a Program>, time: u64) -> impl AddressSpace {
        Space { programs: self, program, time }
    }

    pub fn expire(&self) {
        let oldest = host::now().saturating_sub(LIFE.as_nanos() as u64);
        self.0.files.close_unused(LIFE);
        let Known { programs, bytes } = &mut *lock(&self.0.known);
        programs.retain(|_, program| program.used_at.load(Relaxed) > oldest);
        *bytes = programs.iter().map(|(_, program)| program.bytes()).sum();
    }
}

/// A program's code at one time.
struct Space<'a> {
    programs: &'a Programs,
    program: Option<&'a Program>,
    time: u64,
}

impl AddressSpace for Space<'_> {
    fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        self.program?.mapping_at(address, self.time)
    }

    fn file(&self, mapping: &Mapping) -> Option<Arc<CodeFile>> {
        static VDSO: LazyLock<Option<Arc<CodeFile>>> =
            LazyLock::new(|| Some(CodeFile::of_binary(&Finder::own_vdso().ok()?).into()));
        // A 32-bit process has another vDSO than ours.
        if mapping.path == b"[vdso]" && mapping.span.start > u32::MAX.into() {
            return VDSO.clone();
        }
        Some(self.programs.open(self.program?, mapping)?.code())
    }

    fn jit(&self) -> Option<Jit> {
        let Program { process, jit, .. } = self.program?;
        *jit.get_or_init(|| Jit::of(process.mappings(), || process.options()))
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
