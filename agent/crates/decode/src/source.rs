//! Where a stream of trace came from.

use crate::Thread;

/// What a stream's times mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Clock {
    /// Nanoseconds on the clock of the recording's other events.
    Kernel,
    /// Ticks of the trace's own clock.
    Relative,
    #[default]
    None,
}

/// Where a stream came from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Source {
    /// One word.
    pub name: String,
    pub cpu: Option<u32>,
    /// The one thread that the stream follows, if it does.
    pub thread: Option<Thread>,
    pub clock: Clock,
}
