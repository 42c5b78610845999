//! The kernel's records of each fork, exec and executable mapping on one CPU.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE};
use runlag_perfdata::constants::PERF_RECORD_MISC_COMM_EXEC;
use runlag_perfdata::{Attr, AttrFlags, Cursor, Endianness, SampleFormat, kind};
use runlag_symbols::{Change, Inode, Mapping};
use runlag_text::until_nul;

use crate::event::{Event, Target};
use crate::ring::Ring;

/// It can be polled, and is ready when its ring is half full.
pub struct MappingRecords {
    ring: Ring,
    event: Event,
}

pub enum MappingRecord {
    /// The time is on `CLOCK_MONOTONIC`, and the pid is of our own namespace.
    Change { pid: u32, time: u64, change: Change },
    /// Some were dropped before this time.
    Lost { time: u64 },
}

impl MappingRecords {
    /// `bytes` is a power of two.
    pub fn open(cpu: u32, bytes: usize) -> io::Result<Self> {
        let mut attr = Attr::new("", PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY.into(), Vec::new());
        // Not build ids: the kernel would read each file for them, within the task that maps it.
        attr.flags |= AttrFlags::MMAP | AttrFlags::MMAP2 | AttrFlags::COMM | AttrFlags::TASK;
        attr.flags |= AttrFlags::USE_CLOCKID;
        (attr.sample_format, attr.clockid) = (SampleFormat::TIME, libc::CLOCK_MONOTONIC);
        let event = Event::open(&attr, 0, Target::Everything, Some(cpu))?;
        Ok(Self { ring: Ring::map(&event, bytes)?, event })
    }

    /// Those since the last call.
    pub fn take(&self, mut each: impl FnMut(MappingRecord)) {
        let mut bytes = Vec::new();
        let may_have_lost = self.ring.is_nearly_full();
        self.ring.take_records(&mut bytes);
        let mut records = Cursor::new(&bytes, Endianness::NATIVE);
        let mut next = || {
            let (kind, misc, size) = (records.u32()?, records.u16()?, records.u16()?);
            let body = records.take(size.checked_sub(16)?.into())?;
            Some((kind, misc, body, records.u64()?))
        };
        let mut last_time = 0;
        while let Some((kind, misc, body, time)) = next() {
            if let Some(record) = parse(kind, misc, body, time) {
                each(record);
            }
            last_time = time;
        }
        // The kernel says so only with the next record that fits.
        if may_have_lost {
            each(MappingRecord::Lost { time: last_time });
        }
    }
}

impl AsFd for MappingRecords {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.0.as_fd()
    }
}

fn parse(kind: u32, misc: u16, body: &[u8], time: u64) -> Option<MappingRecord> {
    let mut body = Cursor::new(body, Endianness::NATIVE);
    let (pid, second) = (body.u32()?, body.u32()?);
    let change = match kind {
        kind::LOST => return Some(MappingRecord::Lost { time }),
        kind::FORK if second != pid => Change::Forked { parent: second },
        kind::COMM if misc & PERF_RECORD_MISC_COMM_EXEC != 0 => Change::Exec,
        kind::MMAP2 => {
            let (start, length, offset) = (body.u64()?, body.u64()?, body.u64()?);
            let (device, number) = (libc::makedev(body.u32()?, body.u32()?), body.u64()?);
            // The inode's generation, the protection and the flags.
            body.take(16)?;
            let path = until_nul(body.rest());
            Change::Mapped(Mapping {
                span: start..start.saturating_add(length),
                offset: if number == 0 { 0 } else { offset },
                path: if path == b"//anon" { Vec::new() } else { path.into() },
                inode: (number != 0).then_some(Inode { device, number }),
                ..Mapping::default()
            })
        }
        _ => return None,
    };
    Some(MappingRecord::Change { pid, time, change })
}
