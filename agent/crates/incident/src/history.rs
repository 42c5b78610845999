//! The worst delays of each minute: `history/MINUTE.json.zst`, counted from 1970.
//!
//! Each minute in which an agent ran has a file, so the files also say what the history covers.

use std::collections::BTreeMap;
use std::fs::{self, FileType};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::disk::{At, BLOCK, Backoff, Result, if_present};
use crate::header::Text;
use crate::minute::{Delay, Minute};
use crate::{Incident, IncidentHeader, disk};

const KEPT: Duration = Duration::from_secs(24 * 3600);
const MAX_FILE_BYTES: u64 = 64 << 20;
const SUFFIX: &str = ".json.zst";

/// The content of a file.
#[derive(Serialize, Deserialize)]
struct Stored<Group: Ord, Entry> {
    /// Each group's main entry.
    worst: BTreeMap<Group, Entry>,
    #[serde(default = "Vec::new", skip_serializing_if = "Vec::is_empty")]
    others: Vec<Entry>,
}

impl<Group: Ord, Entry> Stored<Group, Entry> {
    fn into_entries(self) -> impl Iterator<Item = Entry> {
        self.worst.into_values().chain(self.others)
    }
}

pub struct History {
    state_dir: PathBuf,
    number: u64,
    minute: Minute,
    is_saved: bool,
    max_bytes: u64,
    max_age: Duration,
    backoff: Backoff,
}

pub fn minute_of(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs() / 60)
}

fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join("history")
}

fn path_of(state_dir: &Path, minute: u64) -> PathBuf {
    folder(state_dir).join(format!("{minute}{SUFFIX}"))
}

/// The minutes that have a file, oldest first.
pub fn minutes(state_dir: &Path) -> Result<Vec<u64>> {
    disk::numbered(&folder(state_dir), ["", SUFFIX], FileType::is_file)
}

/// One minute's file, still to be parsed.
pub struct MinuteFile {
    path: PathBuf,
    bytes: Vec<u8>,
}

impl MinuteFile {
    pub fn read(state_dir: &Path, minute: u64) -> Result<Option<Self>> {
        let (path, mut bytes) = (path_of(state_dir, minute), Vec::new());
        let Some(file) = if_present(fs::File::open(&path).at(&path))? else { return Ok(None) };
        let decoder = zstd::Decoder::new(file).at(&path)?;
        decoder.take(MAX_FILE_BYTES).read_to_end(&mut bytes).at(&path)?;
        Ok(Some(Self { path, bytes }))
    }

    pub fn headers(&self) -> Result<impl Iterator<Item = IncidentHeader<'_>>> {
        Ok(disk::decode::<Stored<Text, IncidentHeader>>(&self.path, &self.bytes)?.into_entries())
    }

    /// In the order of [`headers`](Self::headers).
    pub fn incidents(&self) -> Result<impl Iterator<Item = Incident> + use<>> {
        Ok(disk::decode::<Stored<String, Incident>>(&self.path, &self.bytes)?.into_entries())
    }
}

impl History {
    pub fn open(state_dir: &Path, max_bytes: u64, max_age: Duration) -> Result<Self> {
        disk::create_folder(&folder(state_dir))?;
        disk::discard(&folder(state_dir).join(".draft"));
        Ok(Self {
            state_dir: state_dir.into(),
            number: 0,
            minute: Minute::default(),
            is_saved: true,
            max_bytes,
            max_age: max_age.min(KEPT),
            backoff: Backoff::default(),
        })
    }

    /// Moves on to the minute of `now`, which an agent before this one may have begun.
    pub fn advance(&mut self, now: SystemTime) -> Result<()> {
        if minute_of(now) == self.number {
            return Ok(());
        }
        let flushed = self.flush();
        (self.number, self.minute, self.is_saved) = (minute_of(now), Minute::default(), false);
        if let Ok(Some(file)) = MinuteFile::read(&self.state_dir, self.number) {
            for incident in file.incidents().into_iter().flatten() {
                self.minute.keep(&incident.group.clone().unwrap_or_default(), incident);
            }
        }
        self.prune().and(flushed)
    }

    pub fn wants(&self, group: &str, delay: Delay) -> bool {
        self.minute.wants(group, delay)
    }

    pub fn keep(&mut self, group: &str, incident: Incident) {
        self.minute.keep(group, incident.shortened());
        self.mark_unsaved();
    }

    pub fn mark_unsaved(&mut self) {
        self.is_saved = false;
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.is_saved {
            return Ok(());
        }
        let mut stored = Stored { worst: BTreeMap::new(), others: Vec::new() };
        for (group, slot, incident) in self.minute.entries() {
            match slot {
                0 => drop(stored.worst.insert(group, incident)),
                _ => stored.others.push(incident),
            }
        }
        let bytes = disk::encode(&stored).and_then(|json| zstd::bulk::compress(&json, 1));
        let bytes = bytes.at(&self.state_dir)?;
        match self.write(&bytes) {
            Err(error) if error.is_disk_full() && self.free_disk(bytes.len() as u64)? => {
                let outcome = self.write(&bytes);
                self.backoff.note(&outcome);
                outcome?;
            }
            outcome => outcome?,
        }
        self.is_saved = true;
        Ok(())
    }

    fn write(&self, bytes: &[u8]) -> Result<()> {
        let folder = folder(&self.state_dir);
        let (draft, path) = (folder.join(".draft"), path_of(&self.state_dir, self.number));
        disk::create_folder(&folder)?;
        let outcome =
            disk::write_file(&draft, bytes).and_then(|()| fs::rename(&draft, &path).at(&path));
        outcome.inspect_err(|_| disk::discard(&draft))
    }

    /// Removes the oldest minutes, `bytes` of them if there are so many. Says whether any went.
    fn free_disk(&self, bytes: u64) -> Result<bool> {
        let mut freed = 0;
        for (minute, size) in self.sizes()? {
            if freed < bytes && minute != self.number && self.backoff.may_delete() {
                self.remove(minute)?;
                freed += size;
            }
        }
        Ok(freed > 0)
    }

    fn prune(&self) -> Result<()> {
        let mut bytes = 0;
        for (minute, size) in self.sizes()?.into_iter().rev() {
            bytes += size;
            let is_expired = self.number.saturating_sub(minute) > self.max_age.as_secs() / 60;
            if is_expired || bytes > self.max_bytes {
                self.remove(minute)?;
            }
        }
        Ok(())
    }

    /// Oldest first.
    fn sizes(&self) -> Result<Vec<(u64, u64)>> {
        let size = |minute| path_of(&self.state_dir, minute).metadata().map_or(0, |it| it.len());
        let minutes = minutes(&self.state_dir)?.into_iter();
        Ok(minutes.map(|minute| (minute, size(minute).next_multiple_of(BLOCK))).collect())
    }

    fn remove(&self, minute: u64) -> Result<()> {
        let path = path_of(&self.state_dir, minute);
        if_present(fs::remove_file(&path).at(&path)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::header::text;

    fn run_agent(state_dir: &Path, minute: u64, tid: u32, ms: u64) {
        let mut history = History::open(state_dir, u64::MAX, Duration::MAX).unwrap();
        history.advance(SystemTime::UNIX_EPOCH + Duration::from_secs(60 * minute)).unwrap();
        let mut incident =
            Incident { duration_ns: ms << 20, group: Some("/\"".into()), ..Incident::default() };
        (incident.task.tid, incident.task.comm) = (tid, Some(r#"a"\x09"#.into()));
        history.keep("/\"", incident);
        history.flush().unwrap();
    }

    fn delays(state_dir: &Path, minute: u64) -> Vec<u64> {
        let file = MinuteFile::read(state_dir, minute).unwrap().unwrap();
        assert!(file.headers().unwrap().all(|it| text(&it.comm) == Some(r#"a"\x09"#)));
        file.incidents().unwrap().map(|incident| incident.duration_ns >> 20).collect()
    }

    #[test]
    fn each_tasks_worst_survives_a_restart_and_lasts_a_day() {
        let state = tempfile::tempdir().unwrap();
        fs::create_dir_all(path_of(state.path(), 0)).unwrap();
        for (minute, tid, ms) in [(1, 1, 10), (1, 1, 30), (1, 2, 15), (1, 1, 20), (2, 1, 5)] {
            run_agent(state.path(), minute, tid, ms);
        }
        assert_eq!([delays(state.path(), 1), delays(state.path(), 2)], [vec![30, 15], vec![5]]);
        run_agent(state.path(), 24 * 60 + 2, 1, 7);
        assert_eq!(minutes(state.path()).unwrap(), [2, 24 * 60 + 2]);
    }

    #[test]
    fn a_newer_minute_is_refused_by_name() {
        for newer in [r#"{"version":2,"worst":{}}"#, r#"{"version":10,"worst":[]}"#] {
            let file = MinuteFile { path: "1.json.zst".into(), bytes: newer.into() };
            assert!(matches!(file.headers(), Err(disk::Error::NewerFormat(..))));
        }
    }
}
