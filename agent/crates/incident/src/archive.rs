//! The state directory, as the agent holds it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::blame_history::BlameHistory;
use crate::disk::{At, Error, Result};
use crate::history::History;
use crate::store::Store;
use crate::{disk, store};

pub const DEFAULT_STATE_DIR: &str = "/var/lib/runlag";

#[derive(Clone)]
pub struct Limits {
    pub state_dir: PathBuf,
    pub bytes: u64,
    pub age: Duration,
}

pub struct Archive {
    pub store: Store,
    pub history: History,
    pub blame: BlameHistory,
    state_dir: PathBuf,
    lock: File,
}

fn lock(state_dir: &Path) -> Result<File> {
    disk::create_folder(state_dir)?;
    let lock = File::open(state_dir).at(state_dir)?;
    lock.try_lock().map_err(|_| Error::InUse)?;
    Ok(lock)
}

impl Archive {
    pub fn open(limits: &Limits) -> Result<Self> {
        let Limits { state_dir, bytes, age } = limits;
        let lock = lock(state_dir)?;
        let mut store = Store::open(state_dir, bytes / 2, *age)?;
        store.close_all();
        let mut history = History::open(state_dir, bytes / 6, *age)?;
        history.advance(SystemTime::now())?;
        let blame = BlameHistory::new(state_dir, bytes / 3, *age);
        Ok(Self { store, history, blame, state_dir: state_dir.clone(), lock })
    }

    /// Makes and locks the directory again, if it has been removed, replaced or emptied.
    pub fn restore(&mut self) -> Result<()> {
        let identity = |it: std::fs::Metadata| (it.dev(), it.ino());
        let locked = self.lock.metadata().map(identity).at(&self.state_dir)?;
        let is_replaced = self.state_dir.metadata().map(identity).ok() != Some(locked);
        if is_replaced {
            self.lock = lock(&self.state_dir)?;
        }
        if is_replaced || !store::folder(&self.state_dir).exists() {
            self.store.reload()?;
            self.history.mark_unsaved();
        }
        Ok(())
    }
}

/// Whether the metrics should go on without the directory, rather than the user hear of a mistake.
pub fn may_recover(state_dir: &Path, error: &Error) -> bool {
    state_dir == Path::new(DEFAULT_STATE_DIR)
        || error.is_disk_full()
        || matches!(error, Error::InUse)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Incident, history};

    #[test]
    fn a_removed_directory_is_made_and_locked_again_and_ids_go_on() {
        let parent = tempfile::tempdir().unwrap();
        let state_dir = parent.path().join("state");
        let limits = Limits { state_dir: state_dir.clone(), bytes: 1 << 20, age: Duration::MAX };
        let mut archive = Archive::open(&limits).unwrap();
        archive.store.save(&mut Incident::default(), b"").unwrap();
        archive.history.flush().unwrap();
        std::fs::remove_dir_all(&state_dir).unwrap();

        archive.restore().unwrap();
        archive.history.flush().unwrap();
        assert_eq!(history::minutes(&state_dir).unwrap().len(), 1);
        assert!(matches!(Archive::open(&limits), Err(Error::InUse)));
        assert_eq!(store::last_id(&state_dir).unwrap(), 1);
    }
}
