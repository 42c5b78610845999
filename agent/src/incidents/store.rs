//! Incidents on disk: `incidents/ID/summary.json` and `incidents/ID/perf.data`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::disk;
use super::story::Story;
use crate::hwtrace::{self, Snapshot};

pub const RECORDING: &str = "perf.data";
const SUMMARY: &str = "summary.json";
const DRAFT: &str = ".draft";
/// Listing them reads every summary.
const MAX_INCIDENTS: usize = 1000;

struct Entry {
    group: Option<String>,
    time: SystemTime,
    delay_ns: u64,
    bytes: u64,
}

/// The writing side, of which a state directory has one at a time.
pub struct Store {
    folder: PathBuf,
    entries: BTreeMap<u64, Entry>,
    last_id: u64,
    max_bytes: u64,
    max_age: Duration,
}

pub fn folder_of(state_dir: &Path, id: &str) -> PathBuf {
    state_dir.join("incidents").join(id)
}

fn ids(state_dir: &Path) -> io::Result<Vec<u64>> {
    let names = disk::finished(&folder_of(state_dir, ""))?;
    let mut ids: Vec<_> = names.iter().filter_map(|name| name.parse().ok()).collect();
    ids.sort_unstable();
    Ok(ids)
}

/// `None` if there is no such incident, or it has just been removed.
pub fn read(state_dir: &Path, id: u64) -> Result<Option<Story>> {
    let path = folder_of(state_dir, &id.to_string()).join(SUMMARY);
    match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => bytes
            .map_err(Into::into)
            .and_then(|bytes| disk::decode(&bytes))
            .with_context(|| path.display().to_string()),
    }
}

/// The perf.data of an incident.
pub fn recording_of(events: &[runlag_sched::Event], trace: Option<&Snapshot>) -> Result<Vec<u8>> {
    let mut writer = hwtrace::begin_file(io::Cursor::new(Vec::new()), trace)?;
    events.iter().try_for_each(|event| writer.write(event))?;
    Ok(writer.finish()?.into_inner())
}

pub fn open_recording(state_dir: &Path, id: u64) -> Result<File> {
    let path = folder_of(state_dir, &id.to_string()).join(RECORDING);
    File::open(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// Every incident, oldest first.
pub fn read_all(state_dir: &Path) -> io::Result<impl Iterator<Item = Result<Story>>> {
    Ok(ids(state_dir)?.into_iter().filter_map(|id| read(state_dir, id).transpose()))
}

impl Store {
    pub fn open(state_dir: &Path, max_bytes: u64, max_age: Duration) -> io::Result<Self> {
        let folder = folder_of(state_dir, "");
        disk::create_folder(&folder)?;
        let mut store = Self { folder, entries: BTreeMap::new(), last_id: 0, max_bytes, max_age };
        store.discard_draft();
        for id in ids(state_dir)? {
            // One that cannot be read may be a newer version's, and stays until it is too old.
            store.index(id, &read(state_dir, id).ok().flatten().unwrap_or_default())?;
            store.last_id = id;
        }
        Ok(store)
    }

    /// Saves a story under its id, replacing an earlier telling, or under a new id.
    pub fn save(&mut self, story: &mut Story, recording: &[u8]) -> io::Result<()> {
        let known = story.id.as_deref().and_then(|id| id.parse().ok());
        let id = known.unwrap_or(self.last_id + 1);
        let numbered = Story { id: Some(id.to_string()), ..story.clone() };
        let outcome = self.write(id, &numbered, recording);
        self.discard_draft();
        outcome?;
        self.last_id = self.last_id.max(id);
        *story = numbered;
        self.index(id, story)?;
        self.prune(SystemTime::now())
    }

    fn write(&self, id: u64, story: &Story, recording: &[u8]) -> io::Result<()> {
        let (draft, place) = (self.folder.join(DRAFT), self.folder.join(id.to_string()));
        disk::create_folder(&draft)?;
        disk::write_file(&draft.join(RECORDING), recording)?;
        disk::write_file(&draft.join(SUMMARY), &disk::encode(story)?)?;
        File::open(&draft)?.sync_all()?;
        let how = if place.exists() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
        renameat_with(CWD, &draft, CWD, &place, how)?;
        File::open(&self.folder)?.sync_all()
    }

    fn index(&mut self, id: u64, story: &Story) -> io::Result<()> {
        let place = self.folder.join(id.to_string());
        let sizes =
            fs::read_dir(&place)?.map(|file| Ok(file?.metadata()?.len().next_multiple_of(4096)));
        let bytes = sizes.sum::<io::Result<u64>>()? + 4096;
        let time = story.time.map_or_else(|| place.metadata()?.modified(), Ok)?;
        self.entries.insert(
            id,
            Entry { group: story.group.clone(), time, delay_ns: story.delay_ns, bytes },
        );
        Ok(())
    }

    pub fn prune(&mut self, now: SystemTime) -> io::Result<()> {
        while let Some(id) = self.expired(now).or_else(|| self.surplus()) {
            self.entries.remove(&id);
            // Renamed first, so that no reader meets half of an incident.
            let outcome = fs::rename(self.folder.join(id.to_string()), self.folder.join(DRAFT));
            self.discard_draft();
            outcome.or_else(|error| {
                if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
            })?;
        }
        Ok(())
    }

    fn expired(&self, now: SystemTime) -> Option<u64> {
        let is_old =
            |entry: &Entry| now.duration_since(entry.time).is_ok_and(|age| age > self.max_age);
        self.entries.iter().find(|(_, entry)| is_old(entry)).map(|(&id, _)| id)
    }

    /// When the store is full: the oldest incident, other than the worst, of the cgroup with most.
    fn surplus(&self) -> Option<u64> {
        let bytes: u64 = self.entries.values().map(|entry| entry.bytes).sum();
        if bytes <= self.max_bytes && self.entries.len() <= MAX_INCIDENTS {
            return None;
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (&id, entry) in &self.entries {
            groups.entry(&entry.group).or_default().push((id, entry.delay_ns));
        }
        let fullest = groups
            .into_values()
            .max_by_key(|group| (group.len(), std::cmp::Reverse(group[0].0)))?;
        let worst = fullest.iter().max_by_key(|&&(_, delay)| delay)?.0;
        Some(fullest.iter().map(|&(id, _)| id).find(|&id| id != worst).unwrap_or(worst))
    }

    fn discard_draft(&self) {
        let _ = fs::remove_dir_all(self.folder.join(DRAFT));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    fn save(store: &mut Store, group: &str, delay_ns: u64) -> Story {
        let time = Some(SystemTime::now());
        let mut story = Story { group: Some(group.into()), delay_ns, time, ..Story::default() };
        store.save(&mut story, b"recording").unwrap();
        story
    }

    fn delays(state_dir: &Path) -> Vec<u64> {
        read_all(state_dir).unwrap().map(|story| story.unwrap().delay_ns).collect()
    }

    #[test]
    fn a_full_store_thins_the_storm_but_not_its_worst_or_another_victim() {
        let state = tempfile::tempdir().unwrap();
        let mut store = Store::open(state.path(), 4 * 3 * 4096, DAY).unwrap();
        save(&mut store, "/quiet", 1);
        for delay in [900, 10, 11, 12, 13] {
            save(&mut store, "/storm", delay);
        }
        assert_eq!(delays(state.path()), [1, 900, 12, 13]);
        store.prune(SystemTime::now() + 2 * DAY).unwrap();
        assert!(delays(state.path()).is_empty());
    }

    #[test]
    fn a_restart_continues_the_ids_and_clears_a_half_written_incident() {
        let state = tempfile::tempdir().unwrap();
        let mut first = save(&mut Store::open(state.path(), u64::MAX, DAY).unwrap(), "/", 5);
        fs::create_dir(folder_of(state.path(), DRAFT)).unwrap();
        let mut store = Store::open(state.path(), u64::MAX, DAY).unwrap();
        assert!(!folder_of(state.path(), DRAFT).exists());
        assert_eq!(save(&mut store, "/", 6).id.unwrap(), "2");
        first.delay_ns = 7;
        store.save(&mut first, b"retold").unwrap();
        assert_eq!(delays(state.path()), [7, 6]);
    }

    #[test]
    fn the_first_format_opens_and_a_later_one_is_refused_by_name() {
        let summary = include_str!("summary-v1.json");
        let story: Story = disk::decode(summary.as_bytes()).unwrap();
        assert_eq!(story.blockers[0].functions[0], "compress_block");
        assert!(
            story
                .verdict()
                .starts_with("api[4242/4240] in /shop/api waited 180.0 ms for backup[977]")
        );
        let later = summary.replace(r#""version": 1"#, r#""version": 2"#);
        assert!(disk::decode::<Story>(later.as_bytes()).unwrap_err().to_string().contains("newer"));
    }
}
