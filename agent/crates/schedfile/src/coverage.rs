//! Finds out whether a recording holds every switch of the host, of some CPUs, or of some tasks.
//!
//! perf says so in records that precede the samples: its id index since 5.19, and before that its
//! list of threads. simpleperf says so in its settings.

use std::collections::BTreeSet;

use runlag_perfdata::{AttrFlags, Body, Header, Record, Result, kind};
use runlag_sched::Coverage;

pub(crate) struct CoverageDetector {
    pub coverage: Coverage,
    /// The event that records switches, as an index in [`Header::attrs`].
    switch_attr: usize,
    has_switch_ins: bool,
    has_seen_index: bool,
}

impl CoverageDetector {
    pub fn new(header: &Header, switch_attr: usize, has_switch_ins: bool) -> Self {
        let is_per_task = header.attrs()[switch_attr].flags.contains(AttrFlags::ENABLE_ON_EXEC)
            || header.simpleperf_setting("system_wide_collection") == Some(b"false");
        let coverage =
            if is_per_task { Coverage::Tasks { has_switch_ins } } else { Coverage::Host };
        Self { coverage, switch_attr, has_switch_ins, has_seen_index: false }
    }

    /// Takes an `ID_INDEX` or a `THREAD_MAP` record.
    pub fn observe(&mut self, record: &Record) -> Result<()> {
        let per_task = Coverage::Tasks { has_switch_ins: self.has_switch_ins };
        if record.kind == kind::THREAD_MAP {
            // A count, then the first tid, which is -1 for all tasks.
            let first_tid = record.header.cursor(record.body).words().nth(1);
            if !self.has_seen_index && first_tid.is_some_and(|tid| tid as i32 >= 0) {
                self.coverage = per_task;
            }
            return Ok(());
        }
        let Body::IdIndex(mut entries) = record.parse()? else { return Ok(()) };
        entries.retain(|entry| record.header.attr_of_id(entry.id) == Some(self.switch_attr));
        if entries.is_empty() {
            return Ok(());
        }
        let mut cpus = BTreeSet::from_iter(entries.iter().map(|entry| entry.cpu as u32));
        // A long index is split over several records.
        match &self.coverage {
            Coverage::Cpus(earlier) => cpus.extend(earlier),
            _ if self.has_seen_index => return Ok(()),
            _ => {}
        }
        self.has_seen_index = true;
        self.coverage = if entries.iter().any(|entry| entry.tid != -1 || entry.cpu == -1) {
            per_task
        } else if record.header.cpus().is_some_and(|(_, online)| cpus.len() < online as usize) {
            Coverage::Cpus(cpus)
        } else {
            Coverage::Host
        };
        Ok(())
    }
}

/// The option by which perf was told to leave out some switches. Only its command line shows that,
/// where such an option follows the event that it applies to.
pub(crate) fn switch_filter<'a>(words: impl Iterator<Item = &'a [u8]>) -> Option<&'static str> {
    let mut follows_switch = false;
    for word in words.map(String::from_utf8_lossy).take_while(|word| word != "--") {
        let option = word.split('=').next().unwrap_or_default();
        let filters = ["--filter", "--exclude-perf", "--cgroup", "-G"];
        if follows_switch && let Some(filter) = filters.into_iter().find(|it| *it == option) {
            return Some(filter);
        }
        if word.contains("sched:sched_switch") || word.contains("sched:*") {
            follows_switch = true;
        } else if !word.starts_with('-') || word.starts_with("-e") || option == "--event" {
            // Another event, or perhaps the recorded command, whose options are not perf's.
            follows_switch = false;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_filter_on_switches_counts() {
        for (rest, expected) in [
            ("-a --filter prev_pid>0", Some("--filter")),
            ("--cgroup=web", Some("--cgroup")),
            ("-e irq:softirq_entry --filter vec==3", None),
            ("-a dotnet test --filter fast", None),
            ("-a -- --filter", None),
        ] {
            let line = format!("perf record -e sched:sched_switch {rest}");
            assert_eq!(switch_filter(line.split(' ').map(str::as_bytes)), expected, "{rest}");
        }
    }
}
