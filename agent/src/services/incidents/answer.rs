//! The agent's answers: the state directory's, with what the flight recorder and the agent add.

use std::time::SystemTime;

use anyhow::Result;
use humantime::format_rfc3339_seconds;
use runlag_api::query::{Answer, Query, Wanted};
use runlag_capture::{Causes, Event};
use runlag_incident::history::minute_of;
use runlag_incident::{Incident, ShortDuration, store};
use runlag_sched::Task;
use runlag_sched::timeline::Delay;
use runlag_sync::lock;
use rustc_hash::FxHashMap;

use super::analyzer::{Measured, ObservedDelay};
use super::search::Worst;
use super::{Analyzer, IncidentService, Processes, functions, search};
use crate::services::events::inventory;
use crate::services::events::subscription::translate_ids;

impl IncidentService {
    pub fn answer(&self, mut query: Query) -> Result<Answer> {
        translate_ids(&self.capture, query.pid_namespace, &mut query.selection)?;
        query.selection.pod_uids = self.pods.directory().find(&query.selection.pod);
        let mut findings = search::search(&query, &self.state_dir, |it| self.name_pods(it))?;
        // The current minute is saved a moment after it begins.
        let minute = minute_of(SystemTime::now());
        if findings.minutes.last() < Some(&minute) {
            findings.minutes.push(minute);
        }
        let reach_ns = self.capture.now().saturating_sub(self.capture.recorded_since());
        if query.wanted == Wanted::Worst {
            self.analyzer().add_worst(&query, &mut findings.worst, || self.processes())?;
        }
        let mut answer = search::conclude(&query, findings, Some(reach_ns));
        answer.threshold_ns = Some(self.threshold_ns);
        self.add_losses(&query, &mut answer);

        self.pods.directory().pod_names().for_each(|pod| answer.unmatched.see_pod(pod));
        inventory::look_in_agent(&self.capture, query.pid_namespace, &mut answer.unmatched);
        if answer.unmatched.has_pod()
            && let Err(error) = self.pods.check_watch()
        {
            answer.warnings.push(error.to_string());
        }
        answer.incidents.iter_mut().for_each(|incident| self.name_pods(incident));
        Ok(answer)
    }

    /// One of the incidents that an answer lists. `None` if it has been evicted since.
    pub fn incident(&self, id: u64) -> Result<Option<Incident>> {
        let mut incident = store::read(&self.state_dir, id)?;
        if let Some(incident) = &mut incident {
            self.name_pods(incident);
        }
        Ok(incident)
    }

    /// The watch may have been down, or behind, when an incident was stored.
    fn name_pods(&self, incident: &mut Incident) {
        incident.name_pods(&self.pods.directory());
    }

    fn add_losses(&self, query: &Query, answer: &mut Answer) {
        if matches!(query.wanted, Wanted::Incident(_)) {
            return;
        }
        let (losses, period) = (lock(&self.losses), query.period);
        if let Some((time, why)) =
            losses.failed_write.as_ref().filter(|(time, _)| *time >= period.start())
        {
            let time = format_rfc3339_seconds(*time);
            answer
                .coverage
                .push(format!("the agent could not save evidence, last at {time}: {why}"));
        }
        if query.wanted != Wanted::Incidents {
            return;
        }
        if let Some(incident) =
            losses.latest_skipped(|it| search::is_in(period, it) && search::picks(query, it))
        {
            answer.coverage.push(format!(
                "incidents are rate-limited, and some delays past the threshold were not kept, \
                 such as {} of {}; `runlag explain` finds the worst",
                ShortDuration(incident.duration_ns),
                incident.task,
            ));
        }
        if period.since.is_none() && answer.listed.is_empty() && answer.filtered_out == 0 {
            let started = format_rfc3339_seconds(self.started);
            answer.coverage.push(format!("this agent has been running since {started}"));
        }
    }
}

impl Analyzer<'_> {
    /// Offers the selected tasks' worst delays in the flight recorder, which has every task's.
    pub fn add_worst<P: std::ops::DerefMut<Target = Processes>>(
        &self,
        query: &Query,
        worst: &mut Worst,
        processes: impl FnOnce() -> P,
    ) -> Result<()> {
        let mut subjects =
            Vec::from_iter(self.worst_in_flight_recorder(query).into_iter().flatten());
        subjects.retain(|it| worst.is_beaten_by(it.delay.length(), it.is_background));
        if subjects.is_empty() {
            return Ok(());
        }
        let mut processes = processes();
        for observed in subjects {
            worst.offer(self.analyze(&observed, &mut processes)?);
        }
        Ok(())
    }

    fn analyze(&self, observed: &ObservedDelay, processes: &mut Processes) -> Result<Incident> {
        let mut incident = self.incident(observed, &self.events(&observed.delay, 0)?);
        functions::add_from_samples(&mut incident, self.capture, processes);
        Ok(incident)
    }

    /// Of ordinary work, and of background work.
    fn worst_in_flight_recorder(&self, query: &Query) -> [Option<ObservedDelay>; 2] {
        let now = self.capture.now();
        let on_clock = |time: SystemTime| {
            let ago = time.elapsed().unwrap_or_default();
            now.saturating_sub(ago.as_nanos().try_into().unwrap_or(u64::MAX))
        };
        let start = query.period.since.map_or(0, on_clock);
        let end = query.period.until.map_or(u64::MAX, on_clock);
        let (mut worst, mut picked_cgroups) = ([None::<ObservedDelay>, None], FxHashMap::default());
        let mut consider = |observed: ObservedDelay| {
            let Delay { task, cpu, .. } = &observed.delay;
            let length = observed.delay.length();
            let picks_cgroup = || {
                query.selection.picks_cgroup(self.capture.cgroup_path(observed.cgroup).as_deref())
                    && (query.group.is_none() || query.group == self.group(observed.cgroup))
            };
            let worst = &mut worst[usize::from(observed.is_background)];
            if worst.as_ref().is_none_or(|worst| length > worst.delay.length())
                && (start..=end).contains(&observed.delay.end)
                && query.selection.picks_task(task, *cpu, Some(length))
                && *picked_cgroups.entry(observed.cgroup).or_insert_with(picks_cgroup)
            {
                *worst = Some(observed);
            }
        };
        self.capture
            .ongoing_delays(1_000_000)
            .iter()
            .map(ObservedDelay::from)
            .for_each(&mut consider);
        let mut stream = self.capture.stream(start);
        while stream
            .read(now, now, 4096, |event| {
                if let Some(delay) = ended_delay(&event) {
                    consider(delay);
                }
            })
            .is_none()
        {}
        worst
    }
}

/// The delay before the time slice that a switch ends.
fn ended_delay(event: &Event) -> Option<ObservedDelay> {
    let Event::Switch(switch) = event else { return None };
    let (slice, task) =
        (switch.slice?, Task::new(switch.task.tid, Some(switch.task.pid), &switch.task.comm));
    let ready = slice.since.saturating_sub(slice.arrival.delay?);
    let delay = Delay { task, ready, end: slice.since, cpu: switch.cpu };
    let causes = Measured::Recorded(Causes::recorded(&slice.arrival));
    let is_background = slice.arrival.is_background;
    Some(ObservedDelay {
        delay,
        cgroup: switch.cgroup,
        causes,
        is_ongoing: false,
        is_background,
        quota: None,
    })
}
