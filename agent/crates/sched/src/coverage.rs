//! How much of a host a source of events has seen.

use std::collections::BTreeSet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Coverage {
    /// Every task on every CPU.
    #[default]
    Host,
    /// Every task on these CPUs, as with `perf record -C`.
    Cpus(BTreeSet<u32>),
    /// Chosen tasks, as with `perf record COMMAND` or `-p`.
    Tasks {
        /// Without these, only the end of each time slice is known.
        has_switch_ins: bool,
    },
}

impl Coverage {
    pub fn is_per_task(&self) -> bool {
        matches!(self, Self::Tasks { .. })
    }

    /// Whether any wait, delay or run time can be measured.
    pub fn has_durations(&self) -> bool {
        *self != Self::Tasks { has_switch_ins: false }
    }
}
