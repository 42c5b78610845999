//! The page's files, and the data that its script asks for. That data is no public interface.

use std::time::SystemTime;

use runlag_api::Selection;
use runlag_api::query::Wanted;
use runlag_incident::Incident;
use runlag_text::unescape;
use serde_json::{Value, json};

use super::endpoints::{self, notes_of, read_listed, unmatched_notes};
use super::reply::{JSON, Outcome, Reply};
use crate::daemon::Agent;
use crate::formats::blame::summary::{self, Summary};
use crate::formats::blame::{flame_graph, text};
use crate::formats::parameters::Parameters;
use crate::services::blame::search::unix_ns;

const MAX_INCIDENTS: usize = 20;
const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";

/// A file's media type and content. They tell nothing of the host, so they need no token.
pub fn file(path: &str) -> Option<(&'static str, &'static str)> {
    Some(match path {
        "/" => ("text/html; charset=utf-8", include_str!("index.html")),
        "/page/icon.svg" => ("image/svg+xml", include_str!("icon.svg")),
        "/page/style.css" => (STYLE, include_str!("style.css")),
        "/page/flame_graph.css" => (STYLE, flame_graph::STYLE),
        "/page/flame_graph.js" => (SCRIPT, flame_graph::SCRIPT),
        "/page/main.js" => (SCRIPT, include_str!("main.js")),
        "/page/agent.js" => (SCRIPT, include_str!("agent.js")),
        "/page/parts.js" => (SCRIPT, include_str!("parts.js")),
        "/page/chart.js" => (SCRIPT, include_str!("chart.js")),
        "/page/period.js" => (SCRIPT, include_str!("period.js")),
        "/page/incident.js" => (SCRIPT, include_str!("incident.js")),
        _ => return None,
    })
}

pub fn blame(parameters: Parameters, agent: &Agent) -> Outcome {
    #[derive(serde::Serialize)]
    struct View<'a> {
        host: &'a str,
        causes: Value,
        since_ns: u64,
        until_ns: u64,
        now_ns: u64,
        /// `None` if nothing is known, which is not the same as no delay.
        verdict: Option<String>,
        warnings: Vec<String>,
        coverage: String,
        #[serde(flatten)]
        summary: Summary<'a>,
    }
    let (selection, is_about_blocker) =
        (parameters.selection.clone(), !parameters.blockers.is_empty());
    let (answer, [since, until]) = endpoints::find_blame(parameters, agent)?;
    let (entries, period) = (answer.profile.entries(), answer.profile.period);
    let mut warnings = unmatched_notes(&answer.unmatched);
    let is_known = period.covered_ns > 0 && (warnings.is_empty() || !entries.is_empty());
    let asked = until.duration_since(since).unwrap_or_default();
    let mut coverage = String::new();
    if period.covered_ns == 0 {
        warnings = vec![text::no_coverage(since, until)];
    } else {
        coverage = text::coverage(period, asked, answer.unnamed_ns);
    }
    warnings.extend_from_slice(&answer.warnings);
    let view = View {
        host: &agent.host_name,
        causes: summary::causes(),
        since_ns: unix_ns(since),
        until_ns: unix_ns(until),
        now_ns: unix_ns(SystemTime::now()),
        verdict: is_known.then(|| text::verdict(&entries, period.covered_ns, is_about_blocker)),
        warnings,
        coverage,
        summary: Summary::new(&entries, &answer.steps, asked, &selection),
    };
    Reply::of(JSON, &view)
}

/// The latest ones, and how many there are.
pub fn incidents(parameters: Parameters, agent: &Agent) -> Outcome {
    let blockers = Selection { cgroup: parameters.blockers.clone(), ..Selection::default() };
    let mut answer = endpoints::find(Wanted::Incidents, parameters, agent)?;
    let (mut ids, threshold_ns) = (std::mem::take(&mut answer.listed), answer.threshold_ns);
    if blockers.needs_cgroups() {
        // As in the blame above them, a blocker is not among its own victims.
        let is_other = |it: Incident| {
            !blockers.picks_cgroup(it.task.cgroup.as_deref().map(unescape).as_deref())
        };
        ids.retain(|&id| read_listed(id, &mut answer, agent).is_some_and(is_other));
    }
    let latest = ids.iter().rev().filter_map(|&id| read_listed(id, &mut answer, agent));
    let row = |incident: Incident| {
        json!({
            "id": incident.id,
            "time_ns": incident.time.map(unix_ns),
            "delay_ns": incident.duration_ns,
            "is_minimum": incident.delay().is_some_and(|it| it.is_ongoing || it.is_end_unknown),
            "cause": incident.cause_name(),
            "task": incident.task.with_location(),
            "blocker": incident.main_blocker().map(ToString::to_string),
        })
    };
    let latest = Vec::from_iter(latest.take(MAX_INCIDENTS).map(row));
    let (count, notes) = (ids.len(), notes_of(answer));
    let view =
        json!({ "latest": latest, "count": count, "threshold_ns": threshold_ns, "notes": notes });
    Reply::of(JSON, &view)
}

pub fn explain(wanted: Wanted, parameters: Parameters, agent: &Agent) -> Outcome {
    let answer = endpoints::find(wanted, parameters, agent)?;
    let explanation = endpoints::explanation(wanted, &answer)?;
    let incident = explanation.incident;
    let blockers = incident.summed_blockers().iter().map(|blocker| {
        let level = agent.cgroup_level;
        let group = blocker.task.cgroup.as_deref().map(|it| level.group(&unescape(it)));
        json!({ "label": blocker.to_string(), "group": group, "details": blocker })
    });
    let view = json!({
        "host": agent.host_name,
        "causes": summary::causes(),
        "verdict": incident.verdict(),
        "text": explanation.to_string(),
        "time_ns": incident.time.map(unix_ns),
        "blockers": Vec::from_iter(blockers),
        "unlisted_ns": incident.unlisted_ns(),
        "incident": explanation,
    });
    Reply::of(JSON, &view)
}
