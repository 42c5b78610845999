//! Finds incidents and worst delays in a state directory.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use runlag_api::query::{Answer, Period, Query, Wanted};
use runlag_api::{Selection, Unmatched};
use runlag_incident::header::text;
use runlag_incident::history::{MinuteFile, minute_of};
use runlag_incident::store::Summary;
use runlag_incident::{Incident, IncidentHeader, ShortDuration, disk, history, store};
use runlag_sched::Task;
use runlag_text::unescape;

use super::coverage::{self, HISTORY_NS};

/// A shorter delay of a task that is named like a background job is probably that of another such
/// job, from before it lowered its priority.
const SAME_NAME_NS: u64 = 50_000_000;

/// The worst delay of ordinary work, and of background work.
#[derive(Default)]
pub struct Worst([Option<Incident>; 2]);

impl Worst {
    /// Of equal delays the first is kept, because an incident tells more than the history.
    pub fn is_beaten_by(&self, delay_ns: u64, is_background: bool) -> bool {
        self.0[usize::from(is_background)].as_ref().is_none_or(|worst| delay_ns > worst.duration_ns)
    }

    pub fn offer(&mut self, incident: Incident) {
        if self.is_beaten_by(incident.duration_ns, incident.is_background()) {
            let kind = usize::from(incident.is_background());
            self.0[kind] = Some(incident);
        }
    }

    /// The delay to explain, and a note on a longer one that it was preferred to.
    ///
    /// Background work is meant to wait, so it does not hide a notable delay of another task.
    pub fn choose(self) -> (Option<Incident>, Option<String>) {
        let (ordinary, background) = match self.0 {
            [Some(ordinary), Some(background)] => (ordinary, background),
            [ordinary, background] => return (ordinary.or(background), None),
        };
        if ordinary.duration_ns >= background.duration_ns {
            return (Some(ordinary), None);
        }
        let has_same_name = ordinary.task.comm == background.task.comm;
        let least_ns = if has_same_name { SAME_NAME_NS } else { HISTORY_NS };
        if ordinary.duration_ns < least_ns || ordinary.task.tid == background.task.tid {
            return (Some(background), None);
        }
        let (task, length) = (&background.task, ShortDuration(background.duration_ns));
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
    /// The longest selected delay that lies outside the period, but in its first or last minute.
    /// The history may have kept it instead of one inside.
    longest_nearby_ns: u64,
}

fn task_of(header: &IncidentHeader) -> Task {
    Task::new(header.tid, header.pid, &unescape(text(&header.comm).unwrap_or_default()))
}

fn see(header: &IncidentHeader, unmatched: &mut Unmatched) {
    if unmatched.is_empty() {
        return;
    }
    unmatched.see_task(&task_of(header));
    if let Some(cgroup) = text(&header.cgroup) {
        unmatched.see_cgroup(&unescape(cgroup));
    }
    if let Some(pod) = text(&header.pod) {
        unmatched.see_pod(pod);
    }
}

/// The answer of a state directory alone.
pub fn answer_from(query: &Query, state_dir: &Path) -> Result<Answer> {
    let findings = search(query, state_dir, |_| {})?;
    let mut answer = conclude(query, findings, None);
    for id in std::mem::take(&mut answer.listed) {
        match store::read(state_dir, id) {
            Ok(incident) => answer.incidents.extend(incident),
            Err(error) => answer.skip(error),
        }
    }
    Ok(answer)
}

/// `name_pods` completes an incident before the filter sees it.
pub fn search(
    query: &Query,
    state_dir: &Path,
    name_pods: impl Fn(&mut Incident),
) -> disk::Result<Findings> {
    let mut findings = Findings::default();
    if let Wanted::Incident(id) = query.wanted {
        findings.answer.incidents.extend(store::read(state_dir, id)?);
        return Ok(findings);
    }
    findings.answer.unmatched = Unmatched::new(&query.selection);
    findings.minutes = history::minutes(state_dir)?;
    search_incidents(query, state_dir, name_pods, &mut findings)?;
    if query.wanted == Wanted::Worst {
        search_history(query, state_dir, &mut findings);
    }
    Ok(findings)
}

/// `reach_ns` is how far back the flight recorder goes, if it was searched too.
pub fn conclude(query: &Query, findings: Findings, reach_ns: Option<u64>) -> Answer {
    let Findings { mut answer, worst, minutes, longest_nearby_ns } = findings;
    let (incident, note) = worst.choose();
    if let Some(note) = note {
        answer.coverage.push(note);
    }
    let (period, now) = (query.period, SystemTime::now());
    if period != Period::default() && !matches!(query.wanted, Wanted::Incident(_)) {
        if reach_ns.is_some_and(|reach| now - Duration::from_nanos(reach) <= period.start()) {
            answer.coverage.push(format!("the agent recorded the whole period, {period}"));
        } else {
            let is_worst =
                |it: &Incident| it.duration_ns >= longest_nearby_ns && is_certain(query, it);
            if query.wanted == Wanted::Worst && !incident.as_ref().is_some_and(is_worst) {
                answer.coverage.push(coverage::of_worst(reach_ns));
            }
            answer.coverage.push(coverage::of_history(&minutes, period, now));
        }
    }
    if let Some(incident) = incident {
        answer.incidents.push(incident);
    }
    answer
}

/// Whether the history would hold any worse delay: it does for a selection of whole groups.
fn is_certain(query: &Query, worst: &Incident) -> bool {
    let Selection { pid, tid, comm, cpu, .. } = &query.selection;
    let picks_group = |group: &str| {
        query.selection.picks_cgroup_or_pod(Some(&unescape(group)), worst.task.pod.as_deref())
    };
    let picks_tasks = !pid.is_empty() || !tid.is_empty() || !comm.is_empty() || cpu.is_some();
    worst.duration_ns >= HISTORY_NS
        && !picks_tasks
        && worst.group.as_deref().is_some_and(picks_group)
}

fn search_incidents(
    query: &Query,
    state_dir: &Path,
    name_pods: impl Fn(&mut Incident),
    findings: &mut Findings,
) -> disk::Result<()> {
    let last_id = store::last_id(state_dir)?;
    let (ids, start, mut last_before) = (store::ids(state_dir)?, Some(query.period.start()), 0);
    let passes_filter = |summary: &Summary| {
        if query.filter.is_empty() {
            return Ok(true);
        }
        let mut incident = summary.incident()?;
        name_pods(&mut incident);
        disk::Result::Ok(query.filter.picks(&incident))
    };
    for &id in &ids {
        let mut look = || {
            let Some(summary) = Summary::read(state_dir, id)? else { return Ok(()) };
            let header = summary.header()?;
            see(&header, &mut findings.answer.unmatched);
            if header.time < start {
                last_before = id;
            }
            if !is_in(query.period, &header) {
                return Ok(());
            }
            if picks(query, &header) && query.wanted == Wanted::Incidents {
                if passes_filter(&summary)? {
                    findings.answer.listed.push(id);
                } else {
                    findings.answer.filtered_out += 1;
                }
            } else if is_worst_yet(query, &header, &findings.worst) {
                findings.worst.offer(summary.incident()?);
            }
            disk::Result::Ok(())
        };
        look().unwrap_or_else(|error| findings.answer.skip(error));
    }
    if query.wanted == Wanted::Incidents {
        let last_id = ids.iter().copied().fold(last_id, u64::max);
        findings.answer.coverage.extend(coverage::of_removed(&ids, last_before, last_id));
    }
    Ok(())
}

fn search_history(query: &Query, state_dir: &Path, findings: &mut Findings) {
    let Findings { answer, worst, minutes, longest_nearby_ns } = findings;
    let asked = minute_of(query.period.start())..=query.period.until.map_or(u64::MAX, minute_of);
    for &minute in minutes.iter().rev().filter(|it| asked.contains(it)) {
        let mut look = || {
            let Some(file) = MinuteFile::read(state_dir, minute)? else { return Ok(()) };
            let mut wanted = Vec::new();
            for header in file.headers()? {
                see(&header, &mut answer.unmatched);
                let is_inside = is_in(query.period, &header);
                if !is_inside && picks(query, &header) {
                    *longest_nearby_ns = header.delay_ns.max(*longest_nearby_ns);
                }
                wanted.push(is_inside && is_worst_yet(query, &header, worst));
            }
            if wanted.contains(&true) {
                let incidents = file.incidents()?.zip(wanted).filter(|&(_, is_wanted)| is_wanted);
                incidents.for_each(|(incident, _)| worst.offer(incident));
            }
            disk::Result::Ok(())
        };
        look().unwrap_or_else(|error| answer.skip(error));
    }
}

fn is_worst_yet(query: &Query, header: &IncidentHeader, worst: &Worst) -> bool {
    // A slow call is no delay.
    header.call.is_none()
        && worst.is_beaten_by(header.delay_ns, header.is_background)
        && picks(query, header)
}

/// A delay belongs to the period in which it ended.
pub fn is_in(period: Period, header: &IncidentHeader) -> bool {
    header.time.is_some_and(|time| period.contains(time))
}

pub fn picks(query: &Query, header: &IncidentHeader) -> bool {
    let cgroup = || text(&header.cgroup).map(unescape);
    query.selection.picks_task(&task_of(header), header.cpu, Some(header.delay_ns))
        && (query.group.is_none() || query.group.as_deref() == text(&header.group))
        && (!query.selection.needs_cgroups()
            || query.selection.picks_cgroup_or_pod(cgroup().as_deref(), text(&header.pod)))
}

#[cfg(test)]
mod tests {
    use runlag_incident::{DelayDetails, IncidentKind};

    use super::*;

    /// Each is a tid, a length in microseconds, and whether it is background work.
    /// Tids that end in the same digit share a name.
    fn chosen(delays: [(u32, u64, bool); 2]) -> (u64, bool) {
        let mut worst = Worst::default();
        for (tid, length, is_background) in delays {
            let mut incident = Incident {
                duration_ns: length * 1000,
                kind: IncidentKind::Delay(DelayDetails {
                    is_background,
                    ..DelayDetails::default()
                }),
                ..Incident::default()
            };
            (incident.task.tid, incident.task.comm) = (tid, Some(format!("task{}", tid % 10)));
            worst.offer(incident);
        }
        let (incident, note) = worst.choose();
        (incident.unwrap().duration_ns / 1000, note.is_some())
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
