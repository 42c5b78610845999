//! Why a recording cannot be read.

use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the file is empty")]
    Empty,
    /// Holds what the file looks like instead.
    #[error("not a perf.data file: it looks like {0}")]
    Foreign(&'static str),
    /// Every whole record before `offset` has been delivered.
    #[error("the recording is cut short at offset {offset}")]
    Truncated { offset: u64 },
    #[error("the recording is damaged at offset {offset}: bad {what}")]
    Damaged { offset: u64, what: &'static str },
}
