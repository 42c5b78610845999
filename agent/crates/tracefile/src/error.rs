//! Why a trace cannot be opened.

use std::io;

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
    #[error("the recording's AUXTRACE_INFO record, which describes the trace, is damaged")]
    BadDescription,
}
