//! The call chains of switches, each kept once, and the mappings that place their addresses.

use std::sync::{Arc, Mutex, MutexGuard};

use runlag_perfdata::constants::{PERF_CONTEXT_KERNEL, PERF_CONTEXT_MAX, PERF_CONTEXT_USER};
use runlag_perfdata::{Body, Cursor, Endianness};
use runlag_symbols::{Address, Mapping};
use rustc_hash::FxHashMap;

/// perf's pid for the kernel's mappings.
const KERNEL: i32 = -1;

/// Filled by the thread that reads the file.
#[derive(Clone)]
pub struct SharedStacks(Arc<Mutex<Stacks>>);

impl SharedStacks {
    pub(crate) fn new(depth: usize) -> Self {
        let (numbers, chains, key, histories) = Default::default();
        Self(Arc::new(Mutex::new(Stacks { depth, numbers, chains, key, histories })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Stacks> {
        runlag_sync::lock(&self.0)
    }
}

pub struct Stacks {
    depth: usize,
    /// Each key is a pid and how often its mappings had changed, in one word, then addresses and context markers.
    numbers: FxHashMap<Arc<[u64]>, u32>,
    /// Each chain, and when it was first seen.
    chains: Vec<(Arc<[u64]>, u64)>,
    key: Vec<u64>,
    histories: FxHashMap<i32, Vec<(u64, Change)>>,
}

enum Change {
    Mapped(Mapping),
    Forked { parent: i32 },
    Exec,
}

impl Stacks {
    /// The addresses of a [`Switch::stack`](runlag_sched::Switch::stack), innermost first.
    pub fn frames(&self, number: u32) -> Vec<Address<'_>> {
        let Some((chain, time)) = self.chains.get((number as usize).wrapping_sub(1)) else {
            return Vec::new();
        };
        let mut context = PERF_CONTEXT_KERNEL;
        let frames = chain[1..].iter().filter_map(|&address| {
            if address >= PERF_CONTEXT_MAX {
                context = address;
                return None;
            }
            let mapping = match context {
                PERF_CONTEXT_KERNEL => return Some(Address::Kernel(address)),
                PERF_CONTEXT_USER => self.mapping(chain[0] as i32, *time, address),
                _ => None,
            };
            Some(match mapping {
                Some(mapping) => Address::Mapped { address, mapping, file: None },
                None => Address::Unmapped(address),
            })
        });
        frames.collect()
    }

    /// The mapping of the kernel's own code.
    pub fn kernel(&self) -> Option<&Mapping> {
        self.histories.get(&KERNEL)?.iter().find_map(|(_, change)| match change {
            Change::Mapped(mapping) if mapping.path.starts_with(b"[kernel.") => Some(mapping),
            _ => None,
        })
    }

    pub(crate) fn number(
        &mut self,
        callchain: &[u8],
        pid: Option<i32>,
        time: u64,
        endian: Endianness,
    ) -> u32 {
        self.key.clear();
        self.key.push(0);
        let mut room = self.depth;
        for word in Cursor::new(callchain, endian).words() {
            if room == 0 {
                break;
            }
            room -= usize::from(word < PERF_CONTEXT_MAX);
            if word == PERF_CONTEXT_USER {
                // After an exec, the same addresses are other functions.
                let pid = pid.unwrap_or(0);
                let history = self.histories.get(&pid).map_or(&[][..], Vec::as_slice);
                let changes = history.partition_point(|(at, _)| *at <= time) as u64;
                self.key[0] = changes << 32 | u64::from(pid as u32);
            }
            self.key.push(word);
        }
        if let Some(&number) = self.numbers.get(&self.key[..]) {
            return number;
        }
        let chain: Arc<[u64]> = self.key[..].into();
        self.chains.push((chain.clone(), time));
        self.numbers.insert(chain, self.chains.len() as u32);
        self.chains.len() as u32
    }

    pub(crate) fn observe(&mut self, time: u64, body: &Body) {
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
                (fork.pid, Change::Forked { parent: fork.ppid })
            }
            _ => return,
        };
        let history = self.histories.entry(pid).or_default();
        history.insert(history.partition_point(|(known, _)| *known <= time), (time, change));
    }

    fn mapping(&self, mut pid: i32, mut time: u64, address: u64) -> Option<&Mapping> {
        loop {
            let mut past = self.histories.get(&pid)?.iter().rev().filter(|(at, _)| *at <= time);
            match past.find(|(_, change)| match change {
                Change::Mapped(mapping) => mapping.span.contains(&address),
                _ => true,
            })? {
                (_, Change::Mapped(mapping)) => return Some(mapping),
                (_, Change::Exec) => return None,
                (forked, Change::Forked { parent }) => (pid, time) = (*parent, forked - 1),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use runlag_perfdata::Mmap;

    use super::*;

    #[test]
    fn the_same_chain_in_the_next_program_has_that_program_s_mapping() {
        let shared = SharedStacks::new(4);
        let mut stacks = shared.lock();
        let chain = [PERF_CONTEXT_USER, 0x1010].map(u64::to_le_bytes);
        for (time, path) in [(10, b"/a"), (20, b"/b")] {
            let (address, length) = (0x1000, 0x1000);
            let mmap =
                Mmap { pid: 7, address, length, is_executable: true, path, ..Mmap::default() };
            stacks.observe(time, &Body::Mmap(mmap));
            let number =
                stacks.number(chain.as_flattened(), Some(7), time + 1, Endianness::LittleEndian);
            let frames = stacks.frames(number);
            assert!(
                matches!(frames[..], [Address::Mapped { mapping, .. }] if mapping.path == path)
            );
        }
    }
}
