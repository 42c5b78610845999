//! What the kernel has reported of processes' code: each fork, exec and executable mapping.

use rustc_hash::FxHashMap;

use crate::mapping::Mapping;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Mapped(Mapping),
    Forked { parent: u32 },
    Exec,
}

/// By pid, and then in order of time.
#[derive(Default)]
pub struct MappingHistory {
    by_pid: FxHashMap<u32, Vec<(u64, Change)>>,
    bytes: usize,
}

impl Change {
    fn bytes(&self) -> usize {
        let path = if let Self::Mapped(mapping) = self { mapping.path.len() } else { 0 };
        2 * size_of::<(u64, Self)>() + path
    }
}

impl MappingHistory {
    pub fn add(&mut self, pid: u32, time: u64, change: Change) {
        self.bytes += change.bytes();
        let history = self.by_pid.entry(pid).or_default();
        history.insert(history.partition_point(|(known, _)| *known <= time), (time, change));
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A process's changes up to `time`.
    pub fn until(&self, pid: u32, time: u64) -> &[(u64, Change)] {
        let history = self.by_pid.get(&pid).map_or(&[][..], Vec::as_slice);
        &history[..history.partition_point(|(at, _)| *at <= time)]
    }

    /// What a process had mapped by `time`, newest first, with what it inherited.
    pub fn mappings(&self, pid: u32, time: u64) -> impl Iterator<Item = &Mapping> {
        let mut past = self.until(pid, time);
        std::iter::from_fn(move || {
            loop {
                match past.split_off_last()? {
                    (_, Change::Mapped(mapping)) => return Some(mapping),
                    (_, Change::Exec) => past = &[],
                    (0, Change::Forked { .. }) => past = &[],
                    (forked, Change::Forked { parent }) => past = self.until(*parent, forked - 1),
                }
            }
        })
    }

    pub fn forget_before(&mut self, time: u64) {
        self.by_pid.retain(|_, history| {
            let old = history.partition_point(|(at, _)| *at < time);
            self.bytes -= history.drain(..old).map(|(_, change)| change.bytes()).sum::<usize>();
            if old > 0 {
                history.shrink_to_fit();
            }
            !history.is_empty()
        });
    }
}
