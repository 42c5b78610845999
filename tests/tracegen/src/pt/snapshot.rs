//! Snapshot mode: reads of a ring that overwrites itself. Some overlap the last, some leave a gap.

use std::ops::Range;

use crate::recording::{Ring, Seen};

/// Ties offsets in one ring's stream to pieces of the timeline.
#[derive(Default)]
pub struct Landmarks {
    /// The offset of each PSB, and the first piece after it.
    pub syncs: Vec<(usize, usize)>,
    pub pauses: Vec<Pause>,
    /// The pieces that the ring traced.
    pub stretches: Vec<Range<usize>>,
}

/// A moment in the kernel, at which the event can be stopped and the ring read.
pub struct Pause {
    pub offset: usize,
    pub time: u64,
    /// Earlier pieces are in the ring.
    pub piece: usize,
}

impl Landmarks {
    pub fn take_snapshots(&self, ring: &mut Ring, size: usize, seen: &mut [Seen]) {
        // The kernel sends no AUX records for a ring that overwrites.
        ring.spans.clear();
        ring.unbroken.clear();
        let mut visible: Vec<Range<usize>> = vec![];
        let mut waits = [size / 2, size / 3, size * 2].into_iter().cycle().peekable();
        for pause in &self.pauses {
            let read = pause.offset.saturating_sub(size)..pause.offset;
            let last_end = ring.reads.last().map_or(0, |(bytes, _)| bytes.end);
            // A PSB counts only with its timestamp.
            let whole =
                |(offset, _): &&(usize, usize)| (read.start..read.end - 64).contains(offset);
            if read.end < last_end + waits.peek().expect("a cycle has no end") {
                continue;
            }
            let Some(&(sync, piece)) = self.syncs.iter().find(whole) else { continue };
            if sync + 64 < last_end {
                ring.unbroken.last_mut().expect("there was a read").end = read.end;
                visible.last_mut().expect("there was a read").end = pause.piece;
            } else if read.start >= last_end {
                ring.unbroken.push(read.clone());
                visible.push(piece..pause.piece);
            } else {
                // With no PSB in common, decoders differ on whether two reads join.
                continue;
            }
            ring.reads.push((read, pause.time));
            waits.next();
        }
        for index in self.stretches.iter().cloned().flatten() {
            if !visible.iter().any(|pieces| pieces.contains(&index)) {
                seen[index] = Seen::No;
            }
        }
    }
}
