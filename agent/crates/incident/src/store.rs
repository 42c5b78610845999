//! Incidents on disk: `incidents/ID/summary.json` and `incidents/ID/perf.data`.
//!
//! The empty file `last-incident-ID` names the highest id that was ever given, so that none is
//! given twice. It is moved on by renaming, which works on a full disk too.

use std::fs::{self, File, FileType};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::disk::{At, BLOCK, Backoff, Error, Result, if_present};
use crate::eviction::{Capacity, Entry};
use crate::header::text;
use crate::{Incident, IncidentHeader, IncidentKind, disk, eviction};

const RECORDING: &str = "perf.data";
const SUMMARY: &str = "summary.json";
const DRAFT: &str = ".draft";
const LAST_ID: &str = "last-incident-";
/// Listing them reads every summary.
const MAX_INCIDENTS: usize = 1000;

/// The writing side, of which a state directory has one at a time.
pub struct Store {
    state_dir: PathBuf,
    entries: Vec<Entry>,
    last_id: u64,
    capacity: Capacity,
    max_age: Duration,
    backoff: Backoff,
}

pub fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join("incidents")
}

fn folder_of(state_dir: &Path, id: u64) -> PathBuf {
    folder(state_dir).join(id.to_string())
}

/// Oldest first.
pub fn ids(state_dir: &Path) -> Result<Vec<u64>> {
    disk::numbered(&folder(state_dir), ["", ""], FileType::is_dir)
}

/// The highest id that was ever given, or 0 if the directory does not say.
pub fn last_id(state_dir: &Path) -> Result<u64> {
    Ok(disk::numbered(state_dir, [LAST_ID, ""], FileType::is_file)?.pop().unwrap_or(0))
}

/// An incident's summary, still to be parsed.
pub struct Summary {
    path: PathBuf,
    bytes: Vec<u8>,
}

impl Summary {
    /// `None` if there is no such incident, or it has just been removed.
    pub fn read(state_dir: &Path, id: u64) -> Result<Option<Self>> {
        let path = folder_of(state_dir, id).join(SUMMARY);
        Ok(if_present(fs::read(&path).at(&path))?.map(|bytes| Self { path, bytes }))
    }

    pub fn header(&self) -> Result<IncidentHeader<'_>> {
        disk::decode(&self.path, &self.bytes)
    }

    pub fn incident(&self) -> Result<Incident> {
        disk::decode(&self.path, &self.bytes)
    }
}

pub fn read(state_dir: &Path, id: u64) -> Result<Option<Incident>> {
    Summary::read(state_dir, id)?.map(|summary| summary.incident()).transpose()
}

pub fn open_recording(state_dir: &Path, id: u64) -> Result<File> {
    let path = folder_of(state_dir, id).join(RECORDING);
    if_present(File::open(&path).at(&path))?.ok_or(Error::NoRecording(id))
}

fn entry_of(id: u64, header: &IncidentHeader, time: SystemTime, bytes: u64) -> Entry {
    Entry {
        id,
        time: header.time.unwrap_or(time),
        group: text(&header.group).map(String::from),
        comm: text(&header.comm).map(String::from),
        tid: header.tid,
        delay_ns: header.delay_ns,
        is_slow_call: header.call.is_some(),
        is_background: header.is_background,
        bytes,
    }
}

/// One that cannot be read may be a newer version's, and ages like any other.
fn stored_entry(state_dir: &Path, id: u64) -> Entry {
    let path = folder_of(state_dir, id);
    let files = fs::read_dir(&path).into_iter().flatten().flatten();
    let sizes = files.flat_map(|file| file.metadata()).map(|it| it.len().next_multiple_of(BLOCK));
    let written = path.metadata().and_then(|it| it.modified()).unwrap_or(SystemTime::now());
    let summary = Summary::read(state_dir, id).ok().flatten();
    let header = summary.as_ref().and_then(|it| it.header().ok()).unwrap_or_default();
    entry_of(id, &header, written, BLOCK + sizes.sum::<u64>())
}

impl Store {
    pub fn open(state_dir: &Path, max_bytes: u64, max_age: Duration) -> Result<Self> {
        let mut store = Self {
            state_dir: state_dir.into(),
            entries: Vec::new(),
            last_id: 0,
            capacity: Capacity { incidents: MAX_INCIDENTS, bytes: max_bytes },
            max_age,
            backoff: Backoff::default(),
        };
        store.reload()?;
        Ok(store)
    }

    /// Reads the directory afresh, and makes it if it is missing. Ids go on from where they were.
    pub fn reload(&mut self) -> Result<()> {
        disk::create_folder(&folder(&self.state_dir))?;
        disk::discard(&self.draft());
        let ids = ids(&self.state_dir)?;
        self.entries = ids.iter().map(|&id| stored_entry(&self.state_dir, id)).collect();
        self.last_id = ids.into_iter().fold(self.last_id.max(last_id(&self.state_dir)?), u64::max);
        // A full disk must not keep the store shut, because the store can make room.
        match self.save_last_id() {
            Err(error) if error.is_disk_full() => Ok(()),
            outcome => outcome,
        }
    }

    /// Saves an incident under its id, replacing an earlier version, or under a new id.
    /// It is in the store when this returns.
    pub fn save(&mut self, incident: &mut Incident, recording: &[u8]) -> Result<()> {
        let now = SystemTime::now();
        let id = incident.id.as_deref().and_then(|id| id.parse().ok()).unwrap_or(self.next_id());
        let numbered = Incident { id: Some(id.to_string()), ..incident.clone() };
        let summary = disk::encode(&numbered).at(&self.draft())?;
        let mut files = vec![(SUMMARY, &summary[..])];
        if recording.len() as u64 <= self.capacity.bytes / 2 {
            files.push((RECORDING, recording));
        }
        let sizes = files.iter().map(|(_, bytes)| (bytes.len() as u64).next_multiple_of(BLOCK));
        let entry = entry_of(id, &IncidentHeader::from(&numbered), now, BLOCK + sizes.sum::<u64>());

        let evicted = eviction::plan(&self.entries, Some(&entry), self.capacity, now);
        let evicted = evicted.ok_or(Error::NoRoom)?;
        match self.write(id, &files) {
            Err(error) if error.is_disk_full() && self.free_disk_for(&entry, now)? => {
                let outcome = self.write(id, &files);
                self.backoff.note(&outcome);
                outcome?;
            }
            outcome => outcome?,
        }
        self.entries.retain(|entry| entry.id != id);
        self.entries.push(entry);
        self.last_id = self.last_id.max(id);
        *incident = numbered;
        self.remove(&evicted)?;
        self.save_last_id()
    }

    /// Makes an incident that says "still waiting" say "waited at least", and gives it if it did.
    pub fn close(&mut self, id: u64) -> Result<Option<Incident>> {
        let Some(mut incident) = read(&self.state_dir, id)? else { return Ok(None) };
        match &mut incident.kind {
            IncidentKind::Delay(delay) if delay.is_ongoing => {
                (delay.is_ongoing, delay.is_end_unknown) = (false, true)
            }
            _ => return Ok(None),
        }
        let mut recording = Vec::new();
        open_recording(&self.state_dir, id)?
            .read_to_end(&mut recording)
            .at(&folder_of(&self.state_dir, id))?;
        self.save(&mut incident, &recording)?;
        Ok(Some(incident))
    }

    /// The same for all that an earlier agent left.
    pub fn close_all(&mut self) {
        for id in ids(&self.state_dir).unwrap_or_default() {
            // One that cannot be read is reported to whoever asks for it.
            if let Err(error) = self.close(id) {
                log::debug!("incident {id}: {error}");
            }
        }
    }

    /// Removes what is too old, and what the limits have no room for.
    pub fn prune(&mut self, now: SystemTime) -> Result<()> {
        let is_expired =
            |entry: &&Entry| now.duration_since(entry.time).is_ok_and(|age| age > self.max_age);
        let expired: Vec<_> = self.entries.iter().filter(is_expired).map(|it| it.id).collect();
        self.remove(&expired)?;
        self.remove(&eviction::plan(&self.entries, None, self.capacity, now).unwrap_or_default())
    }

    /// Passes over an id whose name a stray file has taken.
    fn next_id(&self) -> u64 {
        let mut id = self.last_id + 1;
        while folder_of(&self.state_dir, id).symlink_metadata().is_ok() {
            id += 1;
        }
        id
    }

    fn save_last_id(&self) -> Result<()> {
        let saved = last_id(&self.state_dir)?;
        if saved >= self.last_id {
            return Ok(());
        }
        let [old, new] =
            [saved, self.last_id].map(|id| self.state_dir.join(format!("{LAST_ID}{id}")));
        if saved == 0 {
            disk::write_file(&new, &[])?;
        } else {
            fs::rename(old, &new).at(&new)?;
        }
        disk::sync_folder(&self.state_dir)
    }

    /// Evicts twice as much as `new` takes, because file systems count differently, or failing that
    /// as much. Says whether it did.
    fn free_disk_for(&mut self, new: &Entry, now: SystemTime) -> Result<bool> {
        let used: u64 = self.entries.iter().filter(|it| it.id != new.id).map(|it| it.bytes).sum();
        let plan = |bytes| {
            eviction::plan(&self.entries, Some(new), Capacity { bytes, ..self.capacity }, now)
        };
        match plan(used.saturating_sub(new.bytes)).or_else(|| plan(used)) {
            Some(evicted) if self.backoff.may_delete() => self.remove(&evicted).map(|()| true),
            _ => Ok(false),
        }
    }

    fn write(&self, id: u64, files: &[(&str, &[u8])]) -> Result<()> {
        let (draft, path) = (self.draft(), folder_of(&self.state_dir, id));
        let write = || {
            disk::create_folder(&draft)?;
            for (name, bytes) in files {
                disk::write_file(&draft.join(name), bytes)?;
            }
            disk::sync_folder(&draft)?;
            let how = if path.exists() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
            renameat_with(CWD, &draft, CWD, &path, how).at(&path)?;
            disk::sync_folder(&folder(&self.state_dir))
        };
        let outcome = write();
        disk::discard(&draft);
        outcome
    }

    fn remove(&mut self, ids: &[u64]) -> Result<()> {
        for &id in ids {
            self.entries.retain(|entry| entry.id != id);
            let path = folder_of(&self.state_dir, id);
            // Renamed first, so that no reader meets half of an incident.
            match fs::rename(&path, self.draft()).at(&path) {
                Err(error) if error.is_disk_full() => disk::discard(&path),
                outcome => drop(if_present(outcome)?),
            }
            disk::discard(&self.draft());
        }
        Ok(())
    }

    fn draft(&self) -> PathBuf {
        folder(&self.state_dir).join(DRAFT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    fn open(state_dir: &Path) -> Store {
        Store::open(state_dir, u64::MAX, DAY).unwrap()
    }

    fn save(store: &mut Store, group: &str, delay_ns: u64) -> Incident {
        let time = Some(SystemTime::now());
        let mut incident = Incident {
            group: Some(group.into()),
            duration_ns: delay_ns,
            time,
            ..Incident::default()
        };
        store.save(&mut incident, b"recording").unwrap();
        incident
    }

    fn delays(state_dir: &Path) -> Vec<u64> {
        let ids = ids(state_dir).unwrap().into_iter();
        ids.map(|id| read(state_dir, id).unwrap().unwrap().duration_ns).collect()
    }

    #[test]
    fn a_full_store_thins_the_storm_but_not_its_worst_or_another_victim() {
        let state = tempfile::tempdir().unwrap();
        let mut store = Store::open(state.path(), 4 * 3 * BLOCK, DAY).unwrap();
        save(&mut store, "/quiet", 1);
        for delay in [900, 10, 11, 12, 13] {
            save(&mut store, "/storm", delay);
        }
        assert_eq!(delays(state.path()), [1, 900, 12, 13]);
    }

    #[test]
    fn an_id_is_not_given_again_after_its_incident_has_gone() {
        let state = tempfile::tempdir().unwrap();
        let mut store = open(state.path());
        save(&mut store, "/", 5);
        store.prune(SystemTime::now() + 2 * DAY).unwrap();
        assert!(delays(state.path()).is_empty());
        assert_eq!(save(&mut open(state.path()), "/", 6).id.unwrap(), "2");
        fs::remove_dir_all(folder(state.path())).unwrap();
        assert_eq!(save(&mut open(state.path()), "/", 7).id.unwrap(), "3");
    }

    #[test]
    fn a_restart_clears_a_half_written_incident_and_an_incident_can_be_replaced() {
        let state = tempfile::tempdir().unwrap();
        let mut first = save(&mut open(state.path()), "/", 5);
        fs::create_dir(folder(state.path()).join(DRAFT)).unwrap();
        let mut store = open(state.path());
        assert!(!store.draft().exists());
        save(&mut store, "/", 6);
        first.duration_ns = 7;
        store.save(&mut first, b"again").unwrap();
        assert_eq!(delays(state.path()), [7, 6]);
    }

    #[test]
    fn stray_files_are_left_alone() {
        let state = tempfile::tempdir().unwrap();
        let folder = folder(state.path());
        fs::create_dir_all(folder.join("007")).unwrap();
        fs::create_dir_all(folder.join(u64::MAX.to_string())).unwrap();
        for stray in ["1", "notes.txt", DRAFT] {
            fs::write(folder.join(stray), "stray").unwrap();
        }
        std::os::unix::fs::symlink("nowhere", folder.join("2")).unwrap();
        assert_eq!(save(&mut open(state.path()), "/", 5).id.unwrap(), "3");
        assert_eq!(delays(state.path()), [5]);
        assert!(read(state.path(), 1).unwrap().is_none() && folder.join("1").is_file());
    }

    #[test]
    fn a_recording_larger_than_the_store_costs_no_incident() {
        let state = tempfile::tempdir().unwrap();
        let mut store = Store::open(state.path(), 1 << 20, DAY).unwrap();
        save(&mut store, "/", 5);
        store
            .save(&mut Incident { duration_ns: 6, ..Incident::default() }, &vec![0; 2 << 20])
            .unwrap();
        assert_eq!(delays(state.path()), [5, 6]);
        assert!(matches!(open_recording(state.path(), 2), Err(Error::NoRecording(2))));
    }

    #[test]
    fn the_first_format_opens_and_a_later_one_is_refused_by_name() {
        let (path, summary) = (Path::new(SUMMARY), include_str!("summary-v1.json"));
        let incident: Incident = disk::decode(path, summary.as_bytes()).unwrap();
        assert_eq!(incident.blockers[0].functions[0], "compress_block");
        assert_eq!((incident.task.tid, incident.task.cgroup.as_deref()), (4242, Some("/shop/api")));
        let later = summary.replace(r#""version": 1"#, r#""version": 2"#);
        let refusal = disk::decode::<Incident>(path, later.as_bytes());
        assert!(matches!(refusal, Err(Error::NewerFormat(_, 2))));
    }
}
