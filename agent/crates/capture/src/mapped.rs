//! BPF arrays mapped into this process, and read while the kernel writes them.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use aya::Ebpf;
use aya::maps::Map;
use memmap2::{MmapOptions, MmapRaw};
use runlag_layout::{
    CgroupCounters, CgroupState, DelayNotice, Record, StackSample, TaskSlot, TimeCounter, Totals,
};

use crate::Error;
use crate::error::During;

/// # Safety
/// The type is a whole number of words, and any bits are a valid value of it.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($name:ty),*) => {$(
        // SAFETY: these hold only integers, and are aligned to at least a word.
        unsafe impl Plain for $name {}
    )*};
}
plain!(
    u64,
    runlag_layout::BusyNotice,
    runlag_layout::Interruptions,
    runlag_layout::NamespacedId,
    runlag_layout::TaskReport,
    TimeCounter,
    CgroupCounters,
    CgroupState,
    DelayNotice,
    runlag_layout::PythonFrame,
    runlag_layout::PythonStackHeader,
    Record,
    runlag_layout::Sleep,
    runlag_layout::SlowCall,
    runlag_layout::StackCopy,
    StackSample,
    TaskSlot,
    Totals
);

/// `None` if the length is not that of a `P`.
pub fn from_bytes<P: Plain>(bytes: &[u8]) -> Option<P> {
    // SAFETY: the length is checked, and any bits are a valid `P`.
    (bytes.len() == size_of::<P>()).then(|| unsafe { bytes.as_ptr().cast::<P>().read_unaligned() })
}

pub struct Mapped<T> {
    memory: MmapRaw,
    entry: PhantomData<T>,
}

impl<T> Mapped<T> {
    pub fn new(programs: &Ebpf, name: &str) -> Result<Self, Error> {
        let action = format!("map the array {name}");
        let Some(Map::Array(array)) = programs.map(name) else {
            return Err("the eBPF object has no such array").during(&action);
        };
        let entries = array.info().during(&action)?.max_entries() as usize;
        let descriptor = array.fd().as_fd().as_raw_fd();
        let memory = MmapOptions::new().len(entries * size_of::<T>()).map_raw(descriptor);
        Ok(Self { memory: memory.during(&action)?, entry: PhantomData })
    }

    /// Zeroed memory that no kernel writes.
    #[cfg(test)]
    pub fn anonymous(entries: usize) -> Self {
        let memory = memmap2::MmapMut::map_anon(entries * size_of::<T>()).unwrap();
        Self { memory: memory.into(), entry: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.memory.len() / size_of::<T>()
    }

    pub fn bytes(&self) -> u64 {
        self.memory.len() as u64
    }

    /// The word `offset` bytes into entry `index`.
    pub fn word(&self, index: usize, offset: usize) -> &AtomicU64 {
        &self.words()[(index * size_of::<T>() + offset) / 8]
    }

    /// A copy of the part of entry `index` that starts at `offset`. Each word is read whole, but
    /// the words may come from different moments.
    #[inline]
    pub fn part<P: Plain>(&self, index: usize, offset: usize) -> P {
        let words = &self.words()[(index * size_of::<T>() + offset) / 8..][..size_of::<P>() / 8];
        let mut copy = MaybeUninit::<P>::uninit();
        // SAFETY: every word of the copy is written, and any bits are a valid `P`.
        unsafe {
            for (at, word) in words.iter().enumerate() {
                copy.as_mut_ptr().cast::<u64>().add(at).write(word.load(Ordering::Relaxed));
            }
            copy.assume_init()
        }
    }

    /// Overwrites the part of entry `index` that starts at `offset`.
    pub fn set_part<P: Plain>(&self, index: usize, offset: usize, value: &P) {
        for at in 0..size_of::<P>() / 8 {
            // SAFETY: the word lies inside `value`, which is aligned and has no padding.
            let word = unsafe { std::ptr::from_ref(value).cast::<u64>().add(at).read() };
            self.word(index, offset + 8 * at).store(word, Ordering::Relaxed);
        }
    }

    pub fn get(&self, index: usize) -> T
    where
        T: Plain,
    {
        self.part(index, 0)
    }

    /// The indices of the entries whose first four bytes are not zero.
    pub fn occupied(&self) -> impl Iterator<Item = usize> {
        let firsts = self.words().iter().step_by(size_of::<T>() / 8).enumerate();
        firsts
            .filter(|(_, first)| first.load(Ordering::Relaxed) as u32 != 0)
            .map(|(index, _)| index)
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and is only used atomically.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 8) }
    }
}
