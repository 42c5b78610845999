//! One address space through time.

use std::collections::BTreeMap;

use crate::ImageId;

/// `len` bytes of `image`, from `offset`, at the address `start`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageSpan {
    pub start: u64,
    pub len: u64,
    pub offset: u64,
    pub image: ImageId,
}

impl ImageSpan {
    fn parts(&self) -> (u64, u64, Placement) {
        (
            self.start,
            self.start.saturating_add(self.len),
            (self.image, self.start.wrapping_sub(self.offset)),
        )
    }
}

/// An image, and what to subtract from an address to get an offset in it.
pub(crate) type Placement = (ImageId, u64);

/// Addresses that every mapping has covered either wholly or not at all.
#[derive(Clone)]
struct Segment {
    end: u64,
    /// What was here, and from which version on.
    history: Vec<(u32, Placement)>,
}

/// A new version starts only when a mapping replaces a different one. A mapping of fresh addresses
/// counts as always having been there, which spares caches and forgives a lagging trace clock.
#[derive(Clone, Default)]
pub(crate) struct Layout {
    segments: BTreeMap<u64, Segment>,
    /// When each version after the first began.
    changes: Vec<u64>,
}

impl Layout {
    pub fn map(&mut self, time: u64, mapping: ImageSpan) {
        let (start, end, placement) = mapping.parts();
        if self.last_holds(start, end, placement) {
            return;
        }
        self.fill(mapping);
        let version = self.changes.len() as u32 + 1;
        let mut replaces = false;
        for (_, segment) in self.segments.range_mut(start..end) {
            if segment.history.last().is_some_and(|(_, last)| *last != placement) {
                segment.history.push((version, placement));
                replaces = true;
            }
        }
        if replaces {
            self.changes.push(time.max(self.changes.last().copied().unwrap_or(0)));
        }
    }

    /// Maps only the addresses that have never been mapped.
    pub fn fill(&mut self, mapping: ImageSpan) {
        let (start, end, placement) = mapping.parts();
        self.split(start);
        self.split(end);
        let (mut holes, mut covered) = (Vec::new(), start);
        for (&from, segment) in self.segments.range(start..end) {
            holes.push(covered..from);
            covered = segment.end;
        }
        holes.push(covered..end);
        for hole in holes.into_iter().filter(|hole| !hole.is_empty()) {
            self.segments
                .insert(hole.start, Segment { end: hole.end, history: vec![(0, placement)] });
        }
    }

    /// Whether one segment already says all that this mapping would.
    fn last_holds(&self, start: u64, end: u64, placement: Placement) -> bool {
        self.find(u32::MAX, start).is_some_and(|(range, old)| end <= range.end && old == placement)
    }

    fn split(&mut self, at: u64) {
        if let Some((_, before)) = self.segments.range_mut(..at).next_back()
            && before.end > at
        {
            let after = before.clone();
            before.end = at;
            self.segments.insert(at, after);
        }
    }

    /// The version in force at `time`, and when the next begins.
    pub fn version(&self, time: u64) -> (u32, u64) {
        let version = self.changes.partition_point(|&change| change <= time);
        (version as u32, self.changes.get(version).copied().unwrap_or(u64::MAX))
    }

    pub fn find(&self, version: u32, address: u64) -> Option<(std::ops::Range<u64>, Placement)> {
        let (&start, segment) = self.segments.range(..=address).next_back()?;
        let known = segment.history.partition_point(|(since, _)| *since <= version);
        let (_, placement) = segment.history.get(known.checked_sub(1)?)?;
        (address < segment.end).then_some((start..segment.end, *placement))
    }
}
