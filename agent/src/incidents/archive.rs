//! The state directory, as the agent holds it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::disk;
use super::history::History;
use super::store::Store;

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
    _lock: File,
}

impl Archive {
    pub fn open(limits: &Limits) -> io::Result<Self> {
        let Limits { state_dir, bytes, age } = limits;
        disk::create_folder(state_dir)?;
        let lock = File::open(state_dir)?;
        lock.try_lock()
            .map_err(|_| io::Error::new(ErrorKind::ResourceBusy, "another agent is using it"))?;
        let store = Store::open(state_dir, bytes - bytes / 4, *age)?;
        let mut history = History::open(state_dir, bytes / 4, *age)?;
        history.advance(SystemTime::now())?;
        Ok(Self { store, history, _lock: lock })
    }
}

/// Whether the metrics should go on without the directory, rather than the user hear of a mistake.
pub fn may_recover(state_dir: &Path, error: &io::Error) -> bool {
    state_dir == Path::new(DEFAULT_STATE_DIR)
        || matches!(
            error.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::ResourceBusy
        )
}
