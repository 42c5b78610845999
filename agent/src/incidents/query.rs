//! Finds stories: in a state directory, and in the agent also in the flight recorder.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use runlag_capture::Event;
use runlag_sched::Task;
use runlag_sched::blame::Delay;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::heading::{Heading, text};
use super::inquiry::{Measured, Subject};
use super::story::Story;
use super::{Desk, Inquiry, Processes, functions, history, store};
use crate::live::selection::Selection;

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
    /// Such as files that were passed over, and why.
    pub warnings: Vec<String>,
}

impl Query {
    pub fn answer_from(&self, state_dir: &Path) -> Result<Answer> {
        if let Wanted::Incident(id) = self.wanted {
            let stories = store::read(state_dir, id)?.into_iter().collect();
            return Ok(Answer { stories, warnings: Vec::new() });
        }
        let start = self.since.and_then(|since| SystemTime::now().checked_sub(since));
        let start = start.unwrap_or(SystemTime::UNIX_EPOCH);
        let unreadable = || format!("cannot read {}", state_dir.display());
        let is_picked = |heading: &Heading| heading.time >= Some(start) && self.picks(heading);
        let (mut answer, mut warnings) = (Answer::default(), Vec::new());
        let mut skip = |error: anyhow::Error| warnings.push(format!("skipped {error:#}"));
        for story in store::read_all(state_dir).with_context(unreadable)? {
            match story {
                // A slow call is no delay.
                Ok(story) if self.wanted == Wanted::Worst && story.call.is_some() => {}
                Ok(story) if is_picked(&(&story).into()) => self.offer(story, &mut answer),
                Ok(_) => {}
                Err(error) => skip(error),
            }
        }
        if self.wanted == Wanted::Worst {
            let known = answer.stories.first().map_or(0, |story| story.delay_ns);
            let worse = history::worst_since(state_dir, start, known, is_picked, skip);
            worse.with_context(unreadable)?.into_iter().for_each(|it| self.offer(it, &mut answer));
        }
        Ok(Answer { warnings, ..answer })
    }

    /// Of equal delays the first is kept, because an incident tells more than the history.
    fn offer(&self, story: Story, answer: &mut Answer) {
        if self.wanted == Wanted::Worst {
            answer.stories.retain(|worst| worst.delay_ns >= story.delay_ns);
        }
        if self.wanted != Wanted::Worst || answer.stories.is_empty() {
            answer.stories.push(story);
        }
    }

    fn picks(&self, story: &Heading) -> bool {
        let name = runlag_text::unescape(text(&story.comm).unwrap_or_default());
        let task = Task::new(story.tid, story.pid, &name);
        let cgroup = || text(&story.cgroup).map(runlag_text::unescape);
        self.selection.picks_stay(&task, story.cpu, Some(story.delay_ns))
            && (self.group.is_none() || self.group.as_deref() == text(&story.group))
            && (!self.selection.needs_cgroups()
                || self.selection.picks_place(cgroup().as_deref(), text(&story.pod)))
    }
}

impl Desk {
    pub fn answer(&self, mut query: Query) -> Result<Answer> {
        crate::live::subscription::translate_ids(
            &self.capture,
            query.pid_namespace,
            &mut query.selection,
        )?;
        query.selection.pod_uids = self.pods.directory().find(&query.selection.pod);
        let mut answer = query.answer_from(&self.state_dir)?;
        // The store has only each cgroup's worst, and the selected task may not be that.
        let known = answer.stories.first().map_or(0, |story| story.delay_ns);
        if query.wanted == Wanted::Worst
            && let Some(subject) =
                self.inquiry().worst_on_record(&query).filter(|it| it.delay.length() > known)
        {
            query.offer(self.inquiry().tell(&subject, &mut self.processes())?, &mut answer);
        }
        if answer.stories.is_empty() {
            answer
                .warnings
                .extend(self.pods.find(&query.selection.pod).err().map(|it| it.to_string()));
        }
        // The watch may have been down, or behind, when a story was stored.
        let directory = self.pods.directory();
        answer.stories.iter_mut().for_each(|story| story.name_pods(&directory));
        Ok(answer)
    }
}

impl Inquiry<'_> {
    pub fn tell(&self, subject: &Subject, processes: &mut Processes) -> Result<Story> {
        let mut story = self.story(subject, &self.events(&subject.delay, 0)?);
        functions::add_from_samples(&mut story, self.capture, processes);
        Ok(story)
    }

    pub fn worst_on_record(&self, query: &Query) -> Option<Subject> {
        let now = self.capture.now();
        let start = query
            .since
            .map_or(0, |since| now.saturating_sub(since.as_nanos().try_into().unwrap_or(u64::MAX)));
        let (mut worst, mut picked_cgroups) = (None::<Subject>, FxHashMap::default());
        let mut consider = |subject: Subject| {
            let Delay { task, cpu, .. } = &subject.delay;
            let length = subject.delay.length();
            let picks_cgroup = || {
                query.selection.picks_cgroup(self.capture.cgroup_path(subject.cgroup).as_deref())
                    && (query.group.is_none() || query.group == self.group(subject.cgroup))
            };
            if worst.as_ref().is_none_or(|worst| length > worst.delay.length())
                && subject.delay.end >= start
                && query.selection.picks_stay(task, *cpu, Some(length))
                && *picked_cgroups.entry(subject.cgroup).or_insert_with(picks_cgroup)
            {
                worst = Some(subject);
            }
        };
        self.capture.ongoing_delays(1_000_000).iter().map(Subject::from).for_each(&mut consider);
        let mut stream = self.capture.stream(start);
        while stream
            .read(now, now, 4096, |event| ended_delay(&event).into_iter().for_each(&mut consider))
            .is_none()
        {}
        worst
    }
}

/// The delay before the stay that a switch ends.
fn ended_delay(event: &Event) -> Option<Subject> {
    let Event::Switch(switch) = event else { return None };
    let (stay, task) =
        (switch.stay?, Task::new(switch.task.tid, Some(switch.task.pid), &switch.task.comm));
    let ready = stay.since.saturating_sub(stay.arrival.delay?);
    let delay = Delay { task, ready, end: stay.since, cpu: switch.cpu };
    let causes = Measured::Throttling(stay.arrival.throttled);
    Some(Subject {
        delay,
        cgroup: switch.cgroup,
        causes,
        is_ongoing: false,
        is_background: stay.arrival.is_background,
    })
}
