//! An event's two rings: one of records, and the AUX ring of trace.

#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::perf_event_mmap_page as Page;
use runlag_perfdata::TimeConv;
use rustix::param::page_size;

use crate::event::Event;

pub(crate) struct Ring {
    /// Declared first, because the kernel wants it unmapped first.
    aux: Option<MmapRaw>,
    /// The control page, and the records.
    map: MmapRaw,
}

/// Appends the part `range` of the stream that goes round in `map` from the offset `first` on.
fn copy(map: &MmapRaw, first: usize, range: Range<u64>, out: &mut Vec<u8>) {
    let size = map.len() - first;
    let start = (range.start % size as u64) as usize;
    let len = range.end.saturating_sub(range.start).min(size as u64) as usize;
    let before_wrap = len.min(size - start);
    out.reserve(len);
    for (at, len) in [(start, before_wrap), (0, len - before_wrap)] {
        // SAFETY: `at + len` is at most `size`, so the bytes are in the mapping. Callers ask only
        // for what the kernel is not writing: data before the head, or that of a stopped event.
        out.extend_from_slice(unsafe {
            std::slice::from_raw_parts(map.as_ptr().add(first + at), len)
        });
    }
}

impl Ring {
    /// `bytes` is a power of two.
    pub fn map(event: &Event, bytes: usize) -> io::Result<Self> {
        let len = page_size() + bytes.max(page_size());
        Ok(Self { aux: None, map: MmapOptions::new().len(len).map_raw(&event.0)? })
    }

    /// The kernel overwrites a ring whose mapping is read-only, and stops at the tail otherwise.
    pub fn map_aux(&mut self, event: &Event, bytes: usize, overwrites: bool) -> io::Result<()> {
        let offset = self.map.len() as u64;
        self.word(offset_of!(Page, aux_offset)).store(offset, Ordering::Relaxed);
        self.word(offset_of!(Page, aux_size)).store(bytes as u64, Ordering::Relaxed);
        let mut options = MmapOptions::new();
        options.offset(offset).len(bytes);
        let map = if overwrites { MmapOptions::map_raw_read_only } else { MmapOptions::map_raw };
        self.aux = Some(map(&options, &event.0)?);
        Ok(())
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers give the offset of an aligned word of the control page, which is mapped
        // for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    /// Moves the new records to `out`.
    pub fn take_records(&self, out: &mut Vec<u8>) {
        let head = self.word(offset_of!(Page, data_head)).load(Ordering::Acquire);
        let tail = self.word(offset_of!(Page, data_tail));
        copy(&self.map, page_size(), tail.load(Ordering::Relaxed)..head, out);
        tail.store(head, Ordering::Release);
    }

    /// Whether a record with a long path might not fit.
    pub fn is_nearly_full(&self) -> bool {
        let [head, tail] = [offset_of!(Page, data_head), offset_of!(Page, data_tail)]
            .map(|offset| self.word(offset).load(Ordering::Relaxed));
        head - tail + 512 > (self.map.len() - page_size()) as u64
    }

    pub fn aux_head(&self) -> u64 {
        self.word(offset_of!(Page, aux_head)).load(Ordering::Acquire)
    }

    pub fn copy_aux(&self, range: Range<u64>) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Some(aux) = &self.aux {
            copy(aux, 0, range, &mut bytes);
        }
        bytes
    }

    pub fn free_aux(&self, up_to: u64) {
        self.word(offset_of!(Page, aux_tail)).store(up_to, Ordering::Release);
    }

    /// `None` if the kernel's clock is not made from the counter that dates the trace.
    pub fn time_conversion(&self) -> Option<TimeConv> {
        const HAS_ZERO: u64 = 1 << 4;
        const IS_SHORT: u64 = 1 << 5;
        let read = |offset| self.word(offset).load(Ordering::Acquire);
        loop {
            let version = read(offset_of!(Page, lock)) as u32;
            let (capabilities, scale) =
                (read(offset_of!(Page, __bindgen_anon_1)), read(offset_of!(Page, pmc_width)));
            let conversion = TimeConv {
                shift: scale >> 16 & 0xffff,
                mult: scale >> 32,
                zero: read(offset_of!(Page, time_zero)),
                cycles: read(offset_of!(Page, time_cycles)),
                mask: read(offset_of!(Page, time_mask)),
                has_zero: capabilities & HAS_ZERO != 0,
                is_short: capabilities & IS_SHORT != 0,
            };
            fence(Ordering::Acquire);
            if version.is_multiple_of(2) && read(offset_of!(Page, lock)) as u32 == version {
                return (conversion.has_zero && conversion.mult != 0).then_some(conversion);
            }
        }
    }
}
