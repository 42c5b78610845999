//! The agent's answers: the state directory's, with what the flight recorder and the agent add.

use std::time::SystemTime;

use anyhow::Result;
use humantime::format_rfc3339_seconds;
use runlag_capture::{Event, lock};
use runlag_sched::Task;
use runlag_sched::blame::Delay;
use rustc_hash::FxHashMap;

use super::history::minute_of;
use super::inquiry::{Measured, Subject};
use super::narrate::Short;
use super::query::{Answer, Query, Wanted, Worst};
use super::story::Story;
use super::{Desk, Inquiry, Processes, functions, store};
use crate::live::inventory;
use crate::live::subscription::translate_ids;

impl Desk {
    pub fn answer(&self, mut query: Query) -> Result<Answer> {
        translate_ids(&self.capture, query.pid_namespace, &mut query.selection)?;
        query.selection.pod_uids = self.pods.directory().find(&query.selection.pod);
        let mut findings = query.search(&self.state_dir)?;
        // The current minute is saved a moment after it begins.
        let minute = minute_of(SystemTime::now());
        if findings.minutes.last() < Some(&minute) {
            findings.minutes.push(minute);
        }
        let reach_ns = self.capture.now().saturating_sub(self.capture.recorded_since());
        if query.wanted == Wanted::Worst {
            self.inquiry().add_worst(&query, &mut findings.worst, || self.processes())?;
        }
        let mut answer = query.conclude(findings, Some(reach_ns));
        answer.threshold_ns = Some(self.threshold_ns);
        self.add_losses(&query, &mut answer);

        self.pods.directory().pod_names().for_each(|pod| answer.unmatched.see_pod(pod));
        inventory::look_in_agent(&self.capture, query.pid_namespace, &mut answer.unmatched);
        if answer.unmatched.has_pod() {
            answer.warnings.extend(self.pods.check_watch().err().map(|it| it.to_string()));
        }
        answer.stories.iter_mut().for_each(|story| self.name_pods(story));
        Ok(answer)
    }

    /// One of the incidents that an answer lists. `None` if it has been evicted since.
    pub fn incident(&self, id: u64) -> Result<Option<Story>> {
        let mut story = store::read(&self.state_dir, id)?;
        story.iter_mut().for_each(|story| self.name_pods(story));
        Ok(story)
    }

    /// The watch may have been down, or behind, when an incident was stored.
    fn name_pods(&self, story: &mut Story) {
        story.name_pods(&self.pods.directory());
    }

    fn add_losses(&self, query: &Query, answer: &mut Answer) {
        if matches!(query.wanted, Wanted::Incident(_)) {
            return;
        }
        let (losses, start) = (lock(&self.losses), query.start());
        if let Some((time, why)) = losses.failed_write.as_ref().filter(|(time, _)| *time >= start) {
            let time = format_rfc3339_seconds(*time);
            answer
                .coverage
                .push(format!("the agent could not save evidence, last at {time}: {why}"));
        }
        if query.wanted != Wanted::Incidents {
            return;
        }
        if let Some(story) = losses.latest_skipped(|it| it.time >= Some(start) && query.picks(it)) {
            answer.coverage.push(format!(
                "incidents are rate-limited, and some delays past the threshold were not kept, \
                 such as {} of {}; `runlag explain` finds the worst",
                Short(story.delay_ns),
                story.task,
            ));
        }
        if query.since.is_none() && answer.listed.is_empty() {
            let started = format_rfc3339_seconds(self.started);
            answer.coverage.push(format!("this agent has been running since {started}"));
        }
    }
}

impl Inquiry<'_> {
    /// Offers the selected tasks' worst delays in the flight recorder, which has every task's.
    pub fn add_worst<P: std::ops::DerefMut<Target = Processes>>(
        &self,
        query: &Query,
        worst: &mut Worst,
        processes: impl FnOnce() -> P,
    ) -> Result<()> {
        let mut subjects = Vec::from_iter(self.worst_on_record(query).into_iter().flatten());
        subjects.retain(|it| worst.is_beaten_by(it.delay.length(), it.is_background));
        if subjects.is_empty() {
            return Ok(());
        }
        let mut processes = processes();
        for subject in subjects {
            worst.offer(self.tell(&subject, &mut processes)?);
        }
        Ok(())
    }

    fn tell(&self, subject: &Subject, processes: &mut Processes) -> Result<Story> {
        let mut story = self.story(subject, &self.events(&subject.delay, 0)?);
        functions::add_from_samples(&mut story, self.capture, processes);
        Ok(story)
    }

    /// Of ordinary work, and of background work.
    fn worst_on_record(&self, query: &Query) -> [Option<Subject>; 2] {
        let now = self.capture.now();
        let start = query
            .since
            .map_or(0, |since| now.saturating_sub(since.as_nanos().try_into().unwrap_or(u64::MAX)));
        let (mut worst, mut picked_cgroups) = ([None::<Subject>, None], FxHashMap::default());
        let mut consider = |subject: Subject| {
            let Delay { task, cpu, .. } = &subject.delay;
            let length = subject.delay.length();
            let picks_cgroup = || {
                query.selection.picks_cgroup(self.capture.cgroup_path(subject.cgroup).as_deref())
                    && (query.group.is_none() || query.group == self.group(subject.cgroup))
            };
            let worst = &mut worst[usize::from(subject.is_background)];
            if worst.as_ref().is_none_or(|worst| length > worst.delay.length())
                && subject.delay.end >= start
                && query.selection.picks_stay(task, *cpu, Some(length))
                && *picked_cgroups.entry(subject.cgroup).or_insert_with(picks_cgroup)
            {
                *worst = Some(subject);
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

/// The delay before the time slice that a switch ends.
fn ended_delay(event: &Event) -> Option<Subject> {
    let Event::Switch(switch) = event else { return None };
    let (stay, task) =
        (switch.stay?, Task::new(switch.task.tid, Some(switch.task.pid), &switch.task.comm));
    let ready = stay.since.saturating_sub(stay.arrival.delay?);
    let delay = Delay { task, ready, end: stay.since, cpu: switch.cpu };
    let causes = Measured::Throttling(stay.arrival.throttled);
    let is_background = stay.arrival.is_background;
    Some(Subject {
        delay,
        cgroup: switch.cgroup,
        causes,
        is_ongoing: false,
        is_background,
        quota: None,
    })
}
