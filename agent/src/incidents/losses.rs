//! The long delays that this agent did not keep, so that its answers can say so.

use std::time::SystemTime;

use rustc_hash::FxHashMap;

use super::heading::Heading;
use super::story::Story;

const MAX_TASKS: usize = 1024;

#[derive(Default)]
pub struct Losses {
    /// Each thread's latest delay that passed the threshold and was not admitted.
    skipped: FxHashMap<u32, Story>,
    /// The latest write to the state directory that failed, and why.
    pub failed_write: Option<(SystemTime, String)>,
}

impl Losses {
    pub fn skip(&mut self, story: Story) {
        self.skipped.insert(story.task.tid, story);
        if self.skipped.len() > MAX_TASKS
            && let Some(oldest) =
                self.skipped.values().min_by_key(|it| (!it.is_background, it.time))
        {
            self.skipped.remove(&oldest.task.tid.clone());
        }
    }

    pub fn latest_skipped(&self, picks: impl Fn(&Heading) -> bool) -> Option<&Story> {
        self.skipped.values().filter(|&it| picks(&it.into())).max_by_key(|it| it.time)
    }
}
