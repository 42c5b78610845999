//! Why a file cannot be used.

use std::io;
use std::path::Path;

/// Paths are escaped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not found at {0}")]
    NotFound(String),
    #[error("cannot read {0}: {1}")]
    Unreadable(String, io::Error),
    #[error("{path} is another build, with the id {found} instead of {wanted}")]
    WrongBuild { path: String, found: String, wanted: String },
    #[error("the code was not mapped from a file")]
    NoFile,
}

pub(crate) fn printable(path: &Path) -> String {
    runlag_text::escape(path.as_os_str().as_encoded_bytes()).into_owned()
}
