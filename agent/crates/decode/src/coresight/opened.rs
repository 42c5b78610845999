//! What opening a recording gives.

use std::sync::Arc;

use super::Buffer;
use crate::Stream;

pub struct Opened {
    pub streams: Vec<Box<dyn Stream>>,
    /// What the recording has or lacks that the streams will not show.
    pub notes: Vec<String>,
    pub unknown_ids: UnknownIds,
}

/// Notices trace in frames whose id belongs to no known unit.
#[derive(Default)]
pub struct UnknownIds(Vec<(Arc<Buffer>, u128)>);

impl UnknownIds {
    /// `known` has a bit for each id that is expected.
    pub(super) fn watch(&mut self, buffer: &Arc<Buffer>, known: u128) {
        if buffer.is_framed() {
            self.0.push((buffer.clone(), known));
        }
    }

    /// About the frames that have been read so far.
    pub fn note(&self) -> Option<String> {
        let unknown_ids = self.0.iter().fold(0, |ids, (buffer, known)| ids | buffer.ids() & !known);
        // The other ids are padding, triggers and flushes.
        let ids = (1..0x70).filter(|id| unknown_ids >> id & 1 == 1);
        let ids: Vec<_> = ids.map(|id| format!("{id:#x}")).collect();
        if ids.is_empty() {
            return None;
        }
        let ids = ids.join(", ");
        Some(format!("trace with the ids {ids} comes from no known trace unit, and is left out"))
    }
}
