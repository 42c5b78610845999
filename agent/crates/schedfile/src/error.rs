//! Why a recording gives no scheduler events, or no more.

use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] runlag_perfdata::Error),
    /// Holds the names of the events that the recording has instead.
    #[error("the recording has no sched:sched_switch events{}", instead(.0))]
    NoSwitches(Vec<String>),
    #[error("the recording's {event} events were recorded without {what}")]
    Incomplete { event: String, what: &'static str },
    #[error(
        "the recording holds only some of its {event} events, because it was made with {option}, \
         so no time can be measured from it"
    )]
    Sampled { event: String, option: String },
    #[error("cannot sort events in a temporary file")]
    Sort(#[source] io::Error),
    #[error("the thread that reads the recording failed")]
    Thread(#[source] io::Error),
}

impl Error {
    /// Whether the input is something other than a scheduler recording, rather than a damaged one.
    pub fn is_wrong_input(&self) -> bool {
        use runlag_perfdata::Error::{Empty, Foreign};
        matches!(
            self,
            Self::File(Empty | Foreign(_))
                | Self::NoSwitches(_)
                | Self::Incomplete { .. }
                | Self::Sampled { .. }
        )
    }
}

fn instead(events: &[String]) -> String {
    match events.len() {
        0 => String::new(),
        1..=6 => format!(", only {}", events.join(", ")),
        count => format!(", only {} and {} more", events[..5].join(", "), count - 5),
    }
}
