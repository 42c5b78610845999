//! Pairs `AUX` records with the bytes that they describe.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::ring::{Extent, Ring};
use super::{Aux, Auxtrace, Owner, Recording};
use crate::Storage;
use crate::coresight::{Buffer, Capture, Framing, ThreadIds, Unit};

const TRUNCATED: u64 = 1;
const OVERWRITE: u64 = 2;
/// TRBE sets this when it has wrapped, and stopped until it could be restarted.
const COLLISION: u64 = 8;
const UNFORMATTED: u64 = 0x100;

/// An `AUX` record and its bytes.
#[derive(Clone)]
pub struct Entry {
    pub owner: Owner,
    pub aux: Aux,
    pub buffer: Arc<Buffer>,
}

impl Entry {
    pub fn cpu(&self) -> Option<u32> {
        if let Owner::Cpu(cpu) = self.owner { Some(cpu) } else { self.aux.cpu }
    }

    pub fn capture(&self, cpu: u32, unit: Unit, ids: ThreadIds) -> Capture {
        let is_own = self.cpu().is_none_or(|own| own == cpu);
        let is_per_thread = matches!(self.owner, Owner::Thread(_));
        Capture {
            buffer: self.buffer.clone(),
            unit,
            thread: self.aux.thread.filter(|_| is_per_thread || (is_own && ids == ThreadIds::None)),
            time: self.aux.time,
            is_truncated: is_own && self.aux.flags & (TRUNCATED | COLLISION) != 0,
        }
    }
}

impl Recording {
    /// Finds the bytes of each `AUX` record. The result is in time order.
    pub(super) fn entries(
        &self,
        file: &Arc<dyn Storage>,
        is_snapshot: bool,
        notes: &mut Vec<String>,
    ) -> Vec<Entry> {
        let mut extents: BTreeMap<Owner, Vec<Extent>> = BTreeMap::new();
        for &Auxtrace { owner, offset, size, file_offset } in &self.auxtrace {
            let in_ring = offset..offset.saturating_add(size);
            extents.entry(owner).or_default().push(Extent { in_ring, in_file: file_offset });
        }
        let mut records: BTreeMap<Owner, Vec<Aux>> = BTreeMap::new();
        let (mut missing, mut unclaimed) = (0u64, 0u64);
        for aux in &self.aux {
            let owners = [aux.cpu.map(Owner::Cpu), aux.thread.map(|it| Owner::Thread(it.tid))];
            match owners.into_iter().flatten().find(|owner| extents.contains_key(owner)) {
                Some(owner) => records.entry(owner).or_default().push(*aux),
                None if aux.cpu.is_some() => missing = missing.saturating_add(aux.size),
                None => {}
            }
        }
        let mut entries = Vec::new();
        for (owner, extents) in extents {
            let ring = Arc::new(Ring::new(file.clone(), extents));
            // Without AUX records, the pieces in which perf read the ring are the best guess.
            let whole = |range: Range<u64>| Aux {
                offset: range.start,
                size: range.end - range.start,
                ..Aux::default()
            };
            let records =
                records.remove(&owner).unwrap_or_else(|| ring.extents().map(whole).collect());
            let mut reached = 0;
            for aux in records {
                let start = if aux.flags & OVERWRITE == 0 {
                    aux.offset
                } else {
                    aux.offset.saturating_sub(aux.size)
                };
                let end = if aux.flags & OVERWRITE == 0 {
                    start.saturating_add(aux.size)
                } else {
                    aux.offset
                };
                unclaimed = unclaimed.saturating_add(unpadded(&ring, reached..start));
                // No byte is decoded twice.
                let parts = ring.present(start.max(reached)..end);
                missing = missing.saturating_add(end - start - ring.size(start..end));
                reached = reached.max(end);
                let framing = (aux.flags & UNFORMATTED == 0).then_some(Framing::Memory);
                let is_loss = parts.is_empty() && aux.size == 0 && aux.flags & TRUNCATED != 0;
                for mut part in parts.into_iter().chain(is_loss.then_some(start..start)) {
                    if framing.is_some() {
                        part.start = part.start.saturating_add(start.wrapping_sub(part.start) % 16);
                    }
                    let buffer = Arc::new(Buffer::new(ring.clone(), part, framing));
                    entries.push(Entry { owner, aux, buffer });
                }
            }
            unclaimed = unclaimed.saturating_add(unpadded(&ring, reached..u64::MAX));
        }
        if !is_snapshot && missing > 0 {
            notes.push(format!(
                "AUX records announce {missing} bytes of trace that the file does not have"
            ));
        }
        if !is_snapshot && unclaimed > 0 {
            notes.push(format!(
                "{unclaimed} bytes of trace belong to no AUX record, and are left out"
            ));
        }
        entries.sort_by_key(|entry| entry.aux.time);
        entries
    }
}

/// The bytes in `range` that are neither perf's padding to a multiple of eight, nor Ignore packets
/// over which the TRBE driver has skipped.
fn unpadded(ring: &Ring, range: Range<u64>) -> u64 {
    let is_trace = |part: &Range<u64>| {
        let mut first = [0];
        part.end - part.start >= 8
            && ring.read_at(part.start, &mut first).is_ok()
            && first != [0x70]
    };
    ring.present(range).into_iter().filter(is_trace).map(|part| part.end - part.start).sum()
}
