//! One AUX ring's bytes, which a recording stores in pieces: its `AUXTRACE` records.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::Storage;

/// Some of a ring's stream, and where the file has it.
#[derive(Clone, Debug)]
pub struct Extent {
    pub in_ring: Range<u64>,
    pub in_file: u64,
}

/// Storage that is addressed by position in the ring's stream.
pub struct Ring {
    file: Arc<dyn Storage>,
    /// In order, and without overlap.
    extents: Vec<Extent>,
}

impl Ring {
    pub fn new(file: Arc<dyn Storage>, mut all: Vec<Extent>) -> Self {
        all.sort_by_key(|extent| extent.in_ring.start);
        // Snapshots overlap, and padding overlaps what follows it. The later extent is right.
        let mut extents: Vec<Extent> = Vec::new();
        for extent in all.into_iter().filter(|extent| !extent.in_ring.is_empty()) {
            match extents.last_mut() {
                Some(last) if last.in_ring.end > extent.in_ring.end => continue,
                Some(last) => last.in_ring.end = last.in_ring.end.min(extent.in_ring.start),
                None => {}
            }
            extents.push(extent);
        }
        Self { file, extents }
    }

    pub fn extents(&self) -> impl Iterator<Item = Range<u64>> {
        self.extents.iter().map(|extent| extent.in_ring.clone())
    }

    /// The unbroken parts of `range` that the file has.
    pub fn present(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let mut parts: Vec<Range<u64>> = Vec::new();
        for (part, _) in self.parts(range) {
            match parts.last_mut() {
                Some(last) if last.end == part.start => last.end = part.end,
                _ => parts.push(part),
            }
        }
        parts
    }

    /// How many bytes of `range` the file has.
    pub fn size(&self, range: Range<u64>) -> u64 {
        self.parts(range).map(|(part, _)| part.end - part.start).sum()
    }

    /// With their offsets in the file.
    fn parts(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, u64)> {
        let first = self.extents.partition_point(|extent| extent.in_ring.end <= range.start);
        let touched = self.extents[first..]
            .iter()
            .take_while(move |at| at.in_ring.start.max(range.start) < range.end);
        touched.map(move |Extent { in_ring, in_file }| {
            let part = in_ring.start.max(range.start)..in_ring.end.min(range.end);
            let offset = in_file.saturating_add(part.start - in_ring.start);
            (part, offset)
        })
    }
}

impl Storage for Ring {
    fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.parts(offset..offset + into.len() as u64).try_for_each(|(part, in_file)| {
            let part = (part.start - offset) as usize..(part.end - offset) as usize;
            self.file.read_at(in_file, &mut into[part])
        })
    }
}
