//! What the incidents and the history share on disk.
//!
//! Everything is private to the agent's user. It is written under a name that starts with a dot,
//! flushed, and then renamed, so a crash or a full disk leaves it whole or absent.

use std::fs::{DirBuilder, File, FileType};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use serde::{Deserialize, Serialize};

/// Raised only with a change that older versions would misread.
pub const VERSION: u32 = 1;
/// Sizes are counted in whole blocks.
pub const BLOCK: u64 = 4096;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {}", .0.display(), .1)]
    Io(PathBuf, io::Error),
    #[error("{} is damaged: {}", .0.display(), .1)]
    Damaged(PathBuf, serde_json::Error),
    #[error("{} has format {}, from a newer runlag than this one", .0.display(), .1)]
    NewerFormat(PathBuf, u32),
    #[error("another agent is using it")]
    InUse,
    #[error("the store is full, and background work does not displace other work's incidents")]
    NoRoom,
    #[error("incident {0} has no recording; one that would fill half of --store-size is not kept")]
    NoRecording(u64),
}

impl Error {
    pub fn is_disk_full(&self) -> bool {
        let Self::Io(_, error) = self else { return false };
        matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    }

    pub fn is_not_found(&self) -> bool {
        let Self::Io(_, error) = self else { return false };
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
    }
}

/// Adds the path to an I/O error.
pub trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> At<T> for std::result::Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io(path.into(), error.into()))
    }
}

/// `None` for a file that is not there, as when it has just been evicted.
pub fn if_present<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is_not_found() => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn encode(content: &impl Serialize) -> io::Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u32,
        #[serde(flatten)]
        content: T,
    }
    Ok(serde_json::to_vec(&Versioned { version: VERSION, content })?)
}

pub fn decode<'a, T: Deserialize<'a>>(path: &Path, bytes: &'a [u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Version {
        version: u32,
    }
    let damaged = |error| Error::Damaged(path.into(), error);
    // `encode` puts the version first, which spares nearly every file a second pass.
    if !bytes.starts_with(br#"{"version":1,"#) {
        let Version { version } = serde_json::from_slice(bytes).map_err(damaged)?;
        if version > VERSION {
            return Err(Error::NewerFormat(path.into(), version));
        }
    }
    serde_json::from_slice(bytes).map_err(damaged)
}

pub fn create_folder(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)
}

pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path).at(path)?;
    file.write_all(bytes).and_then(|()| file.sync_all()).at(path)
}

pub fn sync_folder(path: &Path) -> Result<()> {
    File::open(path).and_then(|folder| folder.sync_all()).at(path)
}

/// Removes a draft, be it a file or a folder.
pub fn discard(path: &Path) {
    let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
}

/// In ascending order, each N for which the folder has an entry `{prefix}N{suffix}` of the right
/// kind. Anything else there is not runlag's, and is left alone.
pub fn numbered(
    folder: &Path,
    [prefix, suffix]: [&str; 2],
    is_right_kind: fn(&FileType) -> bool,
) -> Result<Vec<u64>> {
    let number_in = |name: &str| {
        let digits = name.strip_prefix(prefix)?.strip_suffix(suffix)?;
        let number = digits.parse::<u64>().ok()?;
        (number.to_string() == digits && number < 1 << 53).then_some(number)
    };
    let mut numbers = Vec::new();
    for entry in if_present(fs::read_dir(folder).at(folder))?.into_iter().flatten() {
        let entry = entry.at(folder)?;
        if let Some(number) = entry.file_name().to_str().and_then(number_in)
            && entry.file_type().is_ok_and(|kind| is_right_kind(&kind))
        {
            numbers.push(number);
        }
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// Holds off deleting to make room on a full disk, once that has not helped. Whatever is filling
/// the disk would otherwise take all the evidence, a piece at a time.
#[derive(Default)]
pub struct Backoff(Option<Instant>);

impl Backoff {
    const PAUSE: Duration = Duration::from_secs(600);

    pub fn may_delete(&self) -> bool {
        self.0.is_none_or(|failed| failed.elapsed() > Self::PAUSE)
    }

    /// Takes the outcome of the write for which something was deleted.
    pub fn note(&mut self, outcome: &Result<()>) {
        self.0 = outcome.is_err().then(Instant::now);
    }
}
