//! What the other threads send to the one that draws.

use anyhow::Result;
use ratatui::crossterm::event::Event;
use runlag_incident::Incident;

use super::aggregator::Snapshot;

/// The screen is drawn on the main thread, which waits for nothing but these.
pub enum Message {
    Snapshot(Box<Snapshot>),
    /// The incidents for the question with this number.
    Answer(u64, Result<Vec<Incident>>),
    Terminal(Event),
    End(Result<()>),
}
