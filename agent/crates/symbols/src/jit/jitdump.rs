//! A jitdump is a header and then records, each with its kind, its size and its time. Those that
//! matter here tell of a function that was loaded, with its name and code, or moved.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::pacer::Pacer;
use crate::read_at::ReadAt;

const MAGIC: u64 = 0x4a69_5444;
const HEADER_BYTES: u64 = 40;
/// The times are the CPU's cycles, and not the monotonic clock's.
const FLAG_CYCLES: u64 = 1;
const RECORD_HEADER_BYTES: u64 = 16;
const LOAD: u64 = 0;
const MOVE: u64 = 1;
/// Where a load's name is. A move is 8 bytes longer than this.
const NAME_AT: u64 = 56;
/// The rest is left for the next call.
const MAX_RECORDS_PER_READ: usize = 128 << 10;
const MAX_NAME_BYTES: usize = 1100;

pub(super) struct Record {
    pub addresses: Range<u64>,
    /// For a function that was moved, where it was.
    pub moved_from: Option<u64>,
    pub place: u64,
    pub time: Option<u64>,
}

/// Visits the records in `part` of the file. Returns how far it has read, and whether that is all
/// that has been written whole.
pub(super) fn read(
    file: &File,
    part: Range<u64>,
    mut visit: impl FnMut(Record),
) -> Option<(u64, bool)> {
    let header: [u8; HEADER_BYTES as usize] = (file as &dyn ReadAt).array(0)?;
    if number::<4>(&header, 0) != MAGIC {
        return None;
    }
    let has_times = number::<8>(&header, 32) & FLAG_CYCLES == 0;
    let (mut place, mut pacer) = (part.start.max(number::<4>(&header, 8)), Pacer::new());
    for _ in 0..MAX_RECORDS_PER_READ {
        pacer.pause_if_due();
        let mut head = [0; NAME_AT as usize];
        file.read_at(&mut head, place).ok()?;
        let (kind, size) = (number::<4>(&head, 0), number::<4>(&head, 4));
        if place + size.max(RECORD_HEADER_BYTES) > part.end {
            return Some((place, true));
        }
        if size < RECORD_HEADER_BYTES {
            return None;
        }
        let [time, first, second, third] = [8, 32, 40, 48].map(|at| number::<8>(&head, at));
        let function = match kind {
            LOAD if size > NAME_AT => Some((first, second, None)),
            MOVE if size > NAME_AT => Some((second, third, Some(first))),
            _ => None,
        };
        if let Some((start, len, moved_from)) = function {
            let addresses = start..start.saturating_add(len);
            visit(Record { addresses, moved_from, place, time: has_times.then_some(time) });
        }
        place += size;
    }
    Some((place, false))
}

/// The file is in the byte order of its process, which is little-endian wherever runlag runs.
fn number<const SIZE: usize>(bytes: &[u8], at: usize) -> u64 {
    let mut word = [0; 8];
    word[..SIZE].copy_from_slice(&bytes[at..at + SIZE]);
    u64::from_le_bytes(word)
}

pub(super) fn name(file: &File, record: u64) -> Option<Vec<u8>> {
    let mut buffer = [0; MAX_NAME_BYTES];
    file.read_at(&mut buffer, record + NAME_AT).ok()?;
    Some(runlag_text::until_nul(&buffer).into())
}
