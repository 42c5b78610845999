//! Hardware trace, its sideband and its images, from files.
//!
//! Whatever the protocol and the container, the result is an [`Input`] for
//! [`runlag_decode::decode`]. The trace stays in its file until it is decoded, and an image is
//! opened when the trace first reaches it.

mod coresight;
mod images;
mod intel;
mod raw;
mod recording;
mod sideband;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use runlag_decode::{Sideband, Storage, Stream};
use runlag_perfdata::Reader;
use runlag_symbols::Finder;

pub use self::images::{FileImage, Images, Map};
pub use self::raw::{RawImage, open_raw_pt};
use self::recording::Recording;
pub use self::sideband::Facts;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    PerfData(#[from] runlag_perfdata::Error),
    #[error(transparent)]
    Image(#[from] runlag_symbols::Error),
    #[error(transparent)]
    CoreSight(#[from] runlag_decode::coresight::perf::Error),
    #[error(transparent)]
    Snapshot(#[from] runlag_decode::coresight::snapshot::Error),
    #[error(
        "the recording holds no hardware trace; make one with `perf record -e intel_pt//` or \
         `-e cs_etm//`"
    )]
    NoTrace,
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("the recording's description of its trace is damaged")]
    BadDescription,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub finder: Finder,
    pub vmlinux: Option<PathBuf>,
    /// Whether to fill [`Input::events`].
    pub keeps_events: bool,
    /// Whether a quick decode is to use sync points only.
    pub is_very_quick: bool,
}

impl Options {
    pub fn new(finder: Finder) -> Self {
        Self { finder, vmlinux: None, keeps_events: false, is_very_quick: false }
    }
}

/// A trace, ready to be decoded.
#[derive(Default)]
pub struct Input {
    pub sideband: Sideband,
    pub streams: Vec<Box<dyn Stream>>,
    /// The trace unit's name in perf, such as `intel_pt`.
    pub protocol: &'static str,
    /// The size of the trace, if it is known beforehand.
    pub bytes: Option<u64>,
    /// Nanoseconds per tick of the trace's clock, where times are converted.
    pub tick: Option<f64>,
    /// What users should know, and the streams will not show.
    pub notes: Vec<String>,
    /// The same, for what turns up only while decoding.
    pub late_notes: Option<Box<dyn Fn() -> Option<String>>>,
    /// The times and descriptions of the recording's other records, in order.
    pub events: Vec<(u64, String)>,
    /// The damage at which reading stopped. All that came before it can be decoded.
    pub fault: Option<Error>,
}

struct FileStorage(File);

impl Storage for FileStorage {
    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(bytes, position)
    }
}

/// Opens perf.data (a file, a folder, or `-` for standard input) or a CoreSight snapshot folder.
pub fn open(path: &Path, options: &Options) -> Result<Input, Error> {
    if let Some(folder) = coresight::snapshot_folder(path) {
        return coresight::open_snapshot(folder);
    }
    let file = runlag_perfdata::seekable(path)?;
    let len = file.metadata()?.len();
    let reader = Reader::new(file.try_clone()?)?;
    let folder = if path.is_dir() { Some(path) } else { path.parent() };
    let kcore_dir = folder.map(|folder| folder.join("kcore_dir"));
    let kcore_dir = kcore_dir.filter(|_| path.is_dir() || path.ends_with("data"));
    Recording::read(reader, Arc::new(FileStorage(file)), len, options)?.open(kcore_dir, options)
}

/// Opens perf.data that is in memory.
pub fn from_bytes(bytes: Vec<u8>, options: &Options) -> Result<Input, Error> {
    let bytes = Arc::new(bytes);
    let reader = Reader::new(io::Cursor::new(&bytes[..]))?;
    Recording::read(reader, bytes.clone(), bytes.len() as u64, options)?.open(None, options)
}
