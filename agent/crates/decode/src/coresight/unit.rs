//! A trace unit: the protocol and options that its registers select.

use super::{etm3, etm4};

/// Trace that runlag recognises and does not decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    #[error("data trace is not supported: record instruction trace alone")]
    DataTrace,
    #[error("tracing of conditional instructions, a part of data trace, is not supported")]
    ConditionalTrace,
    #[error("M-profile cores are not supported")]
    MProfile,
    #[error("ETM architecture version {0} is not supported")]
    Version(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// ETMv3 or PTM.
    Etm3(etm3::Config),
    /// ETMv4 or ETE.
    Etm4(etm4::Config),
}

impl Protocol {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Etm3(config) if config.is_ptm => "PTM",
            Self::Etm3(_) => "ETMv3",
            Self::Etm4(config) if config.is_ete => "ETE",
            Self::Etm4(_) => "ETMv4",
        }
    }

    pub fn has_timestamps(&self) -> bool {
        match self {
            Self::Etm3(config) => config.has_timestamps,
            Self::Etm4(config) => config.has_timestamps,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unit {
    /// What marks the unit's bytes in frames.
    pub trace_id: u8,
    pub protocol: Protocol,
}
