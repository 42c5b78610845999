//! A perf map or a jitdump, followed as it grows. Only where each name is in the file is kept.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::SystemTime;

use runlag_text::escape;

use super::timeline::Timeline;
use super::{jitdump, perf_map};
use crate::pacer::Pacer;
use crate::symbol::shortened;

/// Of a perf map that has grown by more, only the end is read.
const MAX_UNREAD_BYTES: u64 = 32 << 20;
/// A larger jitdump, which holds the code too, is not read.
const MAX_JITDUMP_BYTES: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeMapFormat {
    Jitdump,
    PerfMap,
}

pub struct CodeMap {
    format: CodeMapFormat,
    file: Arc<File>,
    timeline: Timeline,
    read_until: u64,
    /// The last bytes that were read. They are others once the file has been written anew.
    tail: [u8; 64],
    /// The file's size and time of change at the last update.
    version: Option<(u64, SystemTime)>,
    updated_at: u64,
    /// What has not been read may have replaced any function.
    is_behind: bool,
}

impl CodeMap {
    pub fn new(format: CodeMapFormat, file: Arc<File>) -> Self {
        let (timeline, tail) = (Timeline::default(), [0; 64]);
        Self {
            format,
            file,
            timeline,
            read_until: 0,
            tail,
            version: None,
            updated_at: 0,
            is_behind: false,
        }
    }

    /// For a map that is not followed. Ask it for the names at the time `u64::MAX`.
    pub(crate) fn read_whole(format: CodeMapFormat, file: Arc<File>) -> Self {
        let mut map = Self::new(format, file);
        map.update(0);
        map
    }

    pub(super) fn format(&self) -> CodeMapFormat {
        self.format
    }

    pub(super) fn functions(&self) -> usize {
        self.timeline.len()
    }

    /// Takes the file that is now at the map's path.
    pub(super) fn follow(&mut self, file: Arc<File>) {
        let inode = |file: &File| file.metadata().ok().map(|it| (it.dev(), it.ino()));
        if inode(&file) != inode(&self.file) {
            self.file = file;
            self.start_over();
        }
    }

    fn start_over(&mut self) {
        self.timeline.clear();
        (self.read_until, self.tail, self.version) = (0, [0; 64], None);
    }

    fn read_tail(&self) -> [u8; 64] {
        let (mut tail, len) = ([0; 64], self.read_until.min(64));
        // A file that has shrunk leaves zeros.
        let _ = self.file.read_at(&mut tail[..len as usize], self.read_until - len);
        tail
    }

    /// Reads what has been added. `now` is on the monotonic clock, as the samples' times are.
    pub fn update(&mut self, now: u64) {
        let version = |found: Metadata| Some((found.len(), found.modified().ok()?));
        let Some((len, modified)) = self.file.metadata().ok().and_then(version) else { return };
        if self.version != Some((len, modified)) || self.is_behind {
            let has_grown = self.version.is_none_or(|(earlier, _)| len > earlier);
            if !(has_grown || self.is_behind) || self.read_tail() != self.tail {
                self.start_over();
            }
            let age = modified.elapsed().map_or(0, |age| age.as_nanos() as u64);
            self.read(len, now.saturating_sub(age));
            (self.tail, self.version) = (self.read_tail(), Some((len, modified)));
        }
        if !self.is_behind {
            self.updated_at = now;
        }
    }

    fn read(&mut self, len: u64, modified_at: u64) {
        let (timeline, came) = (&mut self.timeline, self.updated_at.min(modified_at)..modified_at);
        match self.format {
            CodeMapFormat::PerfMap => {
                let from = self.read_until.max(len.saturating_sub(MAX_UNREAD_BYTES));
                let has_skipped = from > self.read_until;
                if has_skipped {
                    timeline.clear();
                }
                let add = |addresses, line| timeline.add(addresses, line, came.clone());
                self.read_until = perf_map::read(&self.file, from..len, has_skipped, add);
            }
            CodeMapFormat::Jitdump if len > MAX_JITDUMP_BYTES => self.is_behind = true,
            CodeMapFormat::Jitdump => {
                let add = |record: jitdump::Record| {
                    // Some runtimes use another clock, and say nothing.
                    let time = record.time.filter(|time| *time <= came.end.saturating_add(1 << 30));
                    let place = match record.moved_from {
                        Some(old) => timeline.record_at(old, u64::MAX),
                        None => Some(record.place),
                    };
                    if let Some(place) = place {
                        timeline.add(
                            record.addresses,
                            place,
                            time.map_or(came.clone(), |it| it..it),
                        );
                    }
                };
                let read = jitdump::read(&self.file, self.read_until..len, add);
                let (read_until, is_all) = read.unwrap_or((self.read_until, false));
                (self.read_until, self.is_behind) = (read_until, !is_all);
            }
        }
    }

    /// The function that was at `address` at `time`, if that is certain. The name is escaped.
    pub fn name(&self, address: u64, time: u64) -> Option<Arc<str>> {
        let record = self.timeline.record_at(address, time).filter(|_| !self.is_behind)?;
        self.name_in(record, Some(address))
    }

    fn name_in(&self, record: u64, address: Option<u64>) -> Option<Arc<str>> {
        let name = match self.format {
            CodeMapFormat::PerfMap => perf_map::name(&self.file, record, address)?,
            CodeMapFormat::Jitdump => jitdump::name(&self.file, record)?,
        };
        (!name.is_empty()).then(|| shortened(escape(&name).into_owned()))
    }

    /// The names of all functions that are there now.
    pub fn names(&self) -> impl Iterator<Item = Arc<str>> {
        let mut pacer = Pacer::new();
        self.timeline.records().filter_map(move |record| {
            pacer.pause_if_due();
            self.name_in(record, None)
        })
    }
}
