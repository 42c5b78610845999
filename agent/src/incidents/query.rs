//! Finds incidents and worst delays in a state directory.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use runlag_sched::Task;
use runlag_text::unescape;
use serde::{Deserialize, Serialize};

use super::coverage::{self, HISTORY_NS};
use super::disk;
use super::heading::{Heading, text};
use super::history::{self, MinuteFile, minute_of};
use super::narrate::Short;
use super::store::{self, Summary};
use super::story::Story;
use crate::live::matches::Unmatched;
use crate::live::selection::Selection;

/// A directory full of damaged files must not make an answer as large.
const MAX_WARNINGS: usize = 20;
/// A shorter delay of a task that is named like a background job is probably that of another such
/// job, from before it lowered its priority.
const NAMESAKE_NS: u64 = 50_000_000;

#[derive(Serialize, Deserialize)]
pub struct Query {
    pub wanted: Wanted,
    pub since: Option<Duration>,
    pub selection: Selection,
    /// Only the cgroups that are counted under this path.
    pub group: Option<String>,
    /// The inode of the pid namespace that the selection's ids are from.
    pub pid_namespace: u32,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Wanted {
    Incidents,
    Incident(u64),
    Worst,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    pub stories: Vec<Story>,
    /// Incidents that belong in `stories` too. They are read one at a time, to spare memory.
    pub listed: Vec<u64>,
    /// Such as files that were passed over, and why.
    pub warnings: Vec<String>,
    /// What the evidence covers, where that is less than was asked about.
    pub coverage: Vec<String>,
    pub unmatched: Unmatched,
    /// The agent's `incident-threshold`, if an agent answered.
    pub threshold_ns: Option<u64>,
}

impl Answer {
    pub fn skip(&mut self, error: impl std::fmt::Display) {
        match self.warnings.len() {
            ..MAX_WARNINGS => self.warnings.push(format!("skipped {error}")),
            MAX_WARNINGS => self.warnings.push("skipped more files, which are not listed".into()),
            _ => {}
        }
    }
}

/// The worst delay of ordinary work, and of background work.
#[derive(Default)]
pub struct Worst([Option<Story>; 2]);

impl Worst {
    /// Of equal delays the first is kept, because an incident tells more than the history.
    pub fn is_beaten_by(&self, delay_ns: u64, is_background: bool) -> bool {
        self.0[usize::from(is_background)].as_ref().is_none_or(|worst| delay_ns > worst.delay_ns)
    }

    pub fn offer(&mut self, story: Story) {
        if self.is_beaten_by(story.delay_ns, story.is_background) {
            let kind = usize::from(story.is_background);
            self.0[kind] = Some(story);
        }
    }

    /// The delay to explain, and a note on a longer one that it was preferred to.
    ///
    /// Background work is meant to wait, so it does not hide a notable delay of another task.
    pub fn choose(self) -> (Option<Story>, Option<String>) {
        let (ordinary, background) = match self.0 {
            [Some(ordinary), Some(background)] => (ordinary, background),
            [ordinary, background] => return (ordinary.or(background), None),
        };
        if ordinary.delay_ns >= background.delay_ns {
            return (Some(ordinary), None);
        }
        let is_namesake = ordinary.task.comm == background.task.comm;
        let least_ns = if is_namesake { NAMESAKE_NS } else { HISTORY_NS };
        if ordinary.delay_ns < least_ns || ordinary.task.tid == background.task.tid {
            return (Some(background), None);
        }
        let (task, length) = (&background.task, Short(background.delay_ns));
        let note = format!(
            "background work is left out: {task} waited {length}, which --tid {} explains",
            task.tid
        );
        (Some(ordinary), Some(note))
    }
}

/// What a state directory holds for a query, to which an agent can add.
#[derive(Default)]
pub struct Findings {
    pub answer: Answer,
    pub worst: Worst,
    /// The minutes that the history has.
    pub minutes: Vec<u64>,
}

impl Query {
    pub fn start(&self) -> SystemTime {
        let start = self.since.and_then(|since| SystemTime::now().checked_sub(since));
        start.unwrap_or(SystemTime::UNIX_EPOCH).max(SystemTime::UNIX_EPOCH)
    }

    /// The answer of a state directory alone.
    pub fn answer_from(&self, state_dir: &Path) -> Result<Answer> {
        let findings = self.search(state_dir)?;
        let mut answer = self.conclude(findings, None);
        for id in std::mem::take(&mut answer.listed) {
            match store::read(state_dir, id) {
                Ok(story) => answer.stories.extend(story),
                Err(error) => answer.skip(error),
            }
        }
        Ok(answer)
    }

    pub fn search(&self, state_dir: &Path) -> disk::Result<Findings> {
        let mut findings = Findings::default();
        if let Wanted::Incident(id) = self.wanted {
            findings.answer.stories.extend(store::read(state_dir, id)?);
            return Ok(findings);
        }
        findings.answer.unmatched = Unmatched::new(&self.selection);
        findings.minutes = history::minutes(state_dir)?;
        self.search_incidents(state_dir, &mut findings)?;
        if self.wanted == Wanted::Worst {
            self.search_history(state_dir, &mut findings);
        }
        Ok(findings)
    }

    /// `reach_ns` is how far back the flight recorder goes, if it was searched too.
    pub fn conclude(&self, findings: Findings, reach_ns: Option<u64>) -> Answer {
        let Findings { mut answer, worst, minutes } = findings;
        let (story, note) = worst.choose();
        answer.coverage.extend(note);
        let is_all_recorded =
            reach_ns.map(Duration::from_nanos) >= self.since.or(Some(Duration::MAX));
        if self.since.is_some() && !is_all_recorded && !matches!(self.wanted, Wanted::Incident(_)) {
            if self.wanted == Wanted::Worst && !story.as_ref().is_some_and(|it| self.is_certain(it))
            {
                answer.coverage.push(coverage::of_worst(reach_ns));
            }
            answer.coverage.extend(coverage::of_history(&minutes, self.start(), SystemTime::now()));
        }
        answer.stories.extend(story);
        answer
    }

    /// Whether the history would hold any worse delay: it does for a selection of whole groups.
    fn is_certain(&self, worst: &Story) -> bool {
        let Selection { pid, tid, comm, cpu, .. } = &self.selection;
        let picks_group = |group: &str| {
            self.selection.picks_place(Some(&unescape(group)), worst.task.pod.as_deref())
        };
        let picks_tasks = !pid.is_empty() || !tid.is_empty() || !comm.is_empty() || cpu.is_some();
        worst.delay_ns >= HISTORY_NS
            && !picks_tasks
            && worst.group.as_deref().is_some_and(picks_group)
    }

    fn search_incidents(&self, state_dir: &Path, findings: &mut Findings) -> disk::Result<()> {
        let last_id = store::last_id(state_dir)?;
        let (ids, start, mut last_before) = (store::ids(state_dir)?, Some(self.start()), 0);
        for &id in &ids {
            let mut look = || {
                let Some(summary) = Summary::read(state_dir, id)? else { return Ok(()) };
                let heading = summary.heading()?;
                see(&heading, &mut findings.answer.unmatched);
                if heading.time < start {
                    last_before = id;
                } else if self.picks(&heading) && self.wanted == Wanted::Incidents {
                    findings.answer.listed.push(id);
                } else if self.is_worst_yet(&heading, &findings.worst) {
                    findings.worst.offer(summary.story()?);
                }
                disk::Result::Ok(())
            };
            look().unwrap_or_else(|error| findings.answer.skip(error));
        }
        if self.wanted == Wanted::Incidents {
            let last_id = ids.iter().copied().fold(last_id, u64::max);
            findings.answer.coverage.extend(coverage::of_removed(&ids, last_before, last_id));
        }
        Ok(())
    }

    fn search_history(&self, state_dir: &Path, findings: &mut Findings) {
        let Findings { answer, worst, minutes } = findings;
        let start = self.start();
        for &minute in minutes.iter().rev().take_while(|&&it| it >= minute_of(start)) {
            let mut look = || {
                let Some(file) = MinuteFile::read(state_dir, minute)? else { return Ok(()) };
                let mut wanted = Vec::new();
                for heading in file.headings()? {
                    see(&heading, &mut answer.unmatched);
                    wanted.push(heading.time >= Some(start) && self.is_worst_yet(&heading, worst));
                }
                if wanted.contains(&true) {
                    let stories = file.stories()?.zip(wanted).filter(|&(_, is_wanted)| is_wanted);
                    stories.for_each(|(story, _)| worst.offer(story));
                }
                disk::Result::Ok(())
            };
            look().unwrap_or_else(|error| answer.skip(error));
        }
    }

    fn is_worst_yet(&self, heading: &Heading, worst: &Worst) -> bool {
        // A slow call is no delay.
        heading.call.is_none()
            && worst.is_beaten_by(heading.delay_ns, heading.is_background)
            && self.picks(heading)
    }

    pub fn picks(&self, heading: &Heading) -> bool {
        let cgroup = || text(&heading.cgroup).map(unescape);
        self.selection.picks_stay(&task_of(heading), heading.cpu, Some(heading.delay_ns))
            && (self.group.is_none() || self.group.as_deref() == text(&heading.group))
            && (!self.selection.needs_cgroups()
                || self.selection.picks_place(cgroup().as_deref(), text(&heading.pod)))
    }
}

fn task_of(heading: &Heading) -> Task {
    Task::new(heading.tid, heading.pid, &unescape(text(&heading.comm).unwrap_or_default()))
}

fn see(heading: &Heading, unmatched: &mut Unmatched) {
    if unmatched.is_empty() {
        return;
    }
    unmatched.see_task(&task_of(heading));
    if let Some(cgroup) = text(&heading.cgroup) {
        unmatched.see_cgroup(&unescape(cgroup));
    }
    if let Some(pod) = text(&heading.pod) {
        unmatched.see_pod(pod);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is a tid, a length in microseconds, and whether it is background work.
    /// Tids that end in the same digit share a name.
    fn chosen(delays: [(u32, u64, bool); 2]) -> (u64, bool) {
        let mut worst = Worst::default();
        for (tid, length, is_background) in delays {
            let mut story = Story { delay_ns: length * 1000, is_background, ..Story::default() };
            (story.task.tid, story.task.comm) = (tid, Some(format!("task{}", tid % 10)));
            worst.offer(story);
        }
        let (story, note) = worst.choose();
        (story.unwrap().delay_ns / 1000, note.is_some())
    }

    #[test]
    fn background_work_hides_no_notable_delay_and_is_not_hidden_by_a_trivial_one() {
        assert_eq!(chosen([(1, 200_000, false), (2, 900_000, true)]), (200_000, true));
        assert_eq!(chosen([(1, 200_000, false), (2, 100_000, true)]), (200_000, false));
        assert_eq!(chosen([(1, 89, false), (2, 900_000, true)]), (900_000, false));
        // A job's own delay from before it was niced.
        assert_eq!(chosen([(2, 3000, false), (2, 900_000, true)]), (900_000, false));
        assert_eq!(chosen([(12, 3000, false), (2, 900_000, true)]), (900_000, false));
        assert_eq!(chosen([(12, 200_000, false), (2, 900_000, true)]), (200_000, true));
    }
}
