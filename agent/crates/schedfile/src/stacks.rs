//! The call chains of switches, each kept once, and the mappings that place their addresses.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use runlag_perfdata::constants::{PERF_CONTEXT_KERNEL, PERF_CONTEXT_MAX, PERF_CONTEXT_USER};
use runlag_perfdata::{Attr, Body, Cursor, Endianness, Header, Sample};
use runlag_symbols::{Address, Change, Mapping, MappingHistory};
use rustc_hash::FxHashMap;

use crate::copied_stacks::CopiedStacks;

/// perf's pid for the kernel's mappings.
const KERNEL: u32 = u32::MAX;

/// Filled by the thread that reads the file.
#[derive(Clone)]
pub struct SharedStacks(Arc<Mutex<Stacks>>);

impl SharedStacks {
    /// For the samples of the event `attr`, to `depth` frames.
    pub fn new(header: &Header, attr: &Attr, depth: usize, symfs: Option<&Path>) -> Self {
        let copied = CopiedStacks::new(header, attr, symfs);
        Self(Arc::new(Mutex::new(Stacks { depth, copied, ..Stacks::default() })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Stacks> {
        runlag_sync::lock(&self.0)
    }
}

#[derive(Default)]
pub struct Stacks {
    depth: usize,
    /// Each key is a pid and how often its mappings had changed, in one word, then addresses and context markers.
    numbers: FxHashMap<Arc<[u64]>, u32>,
    /// Each chain, and when it was first seen.
    chains: Vec<(Arc<[u64]>, u64)>,
    key: Vec<u64>,
    history: MappingHistory,
    copied: Option<CopiedStacks>,
}

impl Stacks {
    /// The addresses of a [`Switch::stack`](runlag_sched::Switch::stack), innermost first, and whether
    /// they end because unwinding failed.
    pub fn frames(&mut self, number: u32) -> (Vec<Address<'_>>, bool) {
        let Some((chain, time)) = self.chains.get((number as usize).wrapping_sub(1)) else {
            return (Vec::new(), false);
        };
        let copied = self.copied.as_mut().and_then(|it| it.get(number, &self.history));
        let copied = copied.unwrap_or_default();
        let mut context = PERF_CONTEXT_KERNEL;
        let words = chain[1..].iter().chain(&[PERF_CONTEXT_USER]).chain(&copied.addresses);
        let frames = words.filter_map(|&address| {
            if address >= PERF_CONTEXT_MAX {
                context = address;
                return None;
            }
            let mut mappings = self.history.mappings(chain[0] as u32, *time);
            let mapping = match context {
                PERF_CONTEXT_KERNEL => return Some(Address::Kernel(address)),
                PERF_CONTEXT_USER => mappings.find(|mapping| mapping.span.contains(&address)),
                _ => None,
            };
            Some(match mapping {
                Some(mapping) => Address::Mapped { address, mapping, file: None },
                None => Address::Unmapped(address),
            })
        });
        let frames = Vec::from_iter(frames.take(self.depth));
        let is_cut = copied.is_cut && frames.len() < self.depth;
        (frames, is_cut)
    }

    /// The mapping of the kernel's own code.
    pub fn kernel(&self) -> Option<&Mapping> {
        self.history.mappings(KERNEL, u64::MAX).filter(|it| it.path.starts_with(b"[kernel.")).last()
    }

    pub fn number(&mut self, sample: &Sample, endian: Endianness) -> u32 {
        let (pid, time) = (sample.id.pid.unwrap_or(0) as u32, sample.id.time.unwrap_or(0));
        self.key.clear();
        self.key.push(0);
        let mut room = self.depth;
        for word in Cursor::new(sample.callchain, endian).words() {
            if room == 0 {
                break;
            }
            room -= usize::from(word < PERF_CONTEXT_MAX);
            if word == PERF_CONTEXT_USER {
                // After an exec, the same addresses are other functions.
                let changes = self.history.until(pid, time).len() as u64;
                self.key[0] = changes << 32 | u64::from(pid);
            }
            self.key.push(word);
        }
        let next = self.chains.len() as u32 + 1;
        let wants_copy = room > 0 && self.key[0] == 0;
        if wants_copy && self.copied.as_mut().is_some_and(|it| it.add(next, sample, &self.history))
        {
            self.key[0] = pid.into();
            self.chains.push((self.key[..].into(), time));
            return next;
        }
        if let Some(&number) = self.numbers.get(&self.key[..]) {
            return number;
        }
        let chain: Arc<[u64]> = self.key[..].into();
        self.chains.push((chain.clone(), time));
        self.numbers.insert(chain, next);
        next
    }

    pub fn observe(&mut self, time: u64, body: &Body) {
        let (pid, change) = match body {
            Body::Mmap(mmap) if mmap.is_executable => {
                let mut mapping = Mapping {
                    span: mmap.address..mmap.address.saturating_add(mmap.length),
                    offset: mmap.file_offset,
                    inode: None,
                    path: mmap.path.to_vec(),
                    build_id: mmap.build_id.clone(),
                };
                if mapping.is_generated() {
                    mapping.path = runlag_symbols::perf_map_path(mmap.pid as u32).into();
                    mapping.offset = mmap.address;
                }
                (mmap.pid, Change::Mapped(mapping))
            }
            Body::Comm(comm) if comm.is_exec => (comm.pid, Change::Exec),
            // perf lists the mappings of a process that was there from the start.
            Body::Fork(fork) if fork.pid != fork.ppid && time > 0 => {
                (fork.pid, Change::Forked { parent: fork.ppid as u32 })
            }
            _ => return,
        };
        self.history.add(pid as u32, time, change);
    }
}

#[cfg(test)]
mod tests {
    use runlag_perfdata::{Mmap, SampleId};

    use super::*;

    #[test]
    fn the_same_chain_in_the_next_program_has_that_program_s_mapping() {
        let mut stacks = Stacks { depth: 4, ..Stacks::default() };
        let chain = [PERF_CONTEXT_USER, 0x1010].map(u64::to_le_bytes);
        for (time, path) in [(10, b"/a"), (20, b"/b")] {
            let (address, length) = (0x1000, 0x1000);
            let mmap =
                Mmap { pid: 7, address, length, is_executable: true, path, ..Mmap::default() };
            stacks.observe(time, &Body::Mmap(mmap));
            let id = SampleId { pid: Some(7), time: Some(time + 1), ..SampleId::default() };
            let sample = Sample { id, callchain: chain.as_flattened(), ..Sample::default() };
            let number = stacks.number(&sample, Endianness::LittleEndian);
            let (frames, _) = stacks.frames(number);
            assert!(
                matches!(frames[..], [Address::Mapped { mapping, .. }] if mapping.path == path)
            );
        }
    }
}
