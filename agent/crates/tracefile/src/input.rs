//! How to open a trace, and what opening it gives.

use std::path::PathBuf;

use runlag_decode::{Sideband, Stream};
use runlag_symbols::Finder;

use crate::Error;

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
