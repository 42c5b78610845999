//! `/api/v1`: the commands' answers.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use runlag_api::Unmatched;
use runlag_api::blame::{self, BlameAnswer};
use runlag_api::query::{Answer, DEFAULT_WORST_PERIOD, Query, Wanted};
use runlag_blame::By;
use runlag_incident::{Incident, ShortDuration};

use super::reply::{JSON, JSON_LINES, Outcome, Refusal, Reply};
use crate::daemon::{Agent, answers};
use crate::formats::blame::{json, text};
use crate::formats::incident::{Explanation, no_incident};
use crate::formats::parameters::{ON_THE_AGENTS_HOST, Parameters, WHOLE_ANSWER};

/// The API tells of no shorter delay. See [`coarsen`].
const SHORTEST_DELAY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// What the command prints with `--json`.
    Public,
    /// All that the command needs to print any of its forms.
    Whole,
}

pub fn unmatched_notes(unmatched: &Unmatched) -> Vec<String> {
    unmatched.messages(ON_THE_AGENTS_HOST)
}

pub fn find(wanted: Wanted, parameters: Parameters, agent: &Agent) -> Outcome<Answer> {
    let is_worst = wanted == Wanted::Worst;
    let default_length = is_worst.then_some(DEFAULT_WORST_PERIOD);
    let mut query = parameters.into_query(wanted, default_length).map_err(Refusal::bad_request)?;
    if is_worst {
        coarsen(&mut query);
    }
    let mut answer = answers::incidents(query, agent)?;
    if is_worst && answer.incidents.is_empty() {
        let shortest = ShortDuration(SHORTEST_DELAY.as_nanos() as u64);
        answer.coverage.push(format!("the API does not give delays under {shortest}"));
    }
    Ok(answer)
}

/// The worst delay is sought in the flight recorder too. If a period could be as short as one liked,
/// and any delay counted, many such questions would tell the time of each of a task's wakeups.
fn coarsen(query: &mut Query) {
    let whole_second = |time: SystemTime| {
        let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        UNIX_EPOCH + Duration::from_secs(seconds)
    };
    let almost_a_second = Duration::from_nanos(999_999_999);
    query.period.since = query.period.since.map(whole_second);
    query.period.until = query.period.until.map(|until| whole_second(until + almost_a_second));
    query.selection.min_delay = query.selection.min_delay.max(Some(SHORTEST_DELAY));
}

/// One of the incidents that `answer` lists. `None` if it is gone or damaged.
pub fn read_listed(id: u64, answer: &mut Answer, agent: &Agent) -> Option<Incident> {
    agent.incidents.incident(id).unwrap_or_else(|error| {
        answer.skip(error);
        None
    })
}

pub fn notes_of(answer: Answer) -> Vec<String> {
    [unmatched_notes(&answer.unmatched), answer.warnings, answer.coverage].concat()
}

pub fn incidents(parameters: Parameters, form: Form, agent: &Agent) -> Outcome {
    let mut answer = find(Wanted::Incidents, parameters, agent)?;
    let mut reply = Reply::new(JSON_LINES);
    for id in std::mem::take(&mut answer.listed) {
        if let Some(incident) = read_listed(id, &mut answer, agent) {
            reply.add_line(&incident)?;
        }
    }
    if form == Form::Whole {
        reply.add_line(&answer)?;
        return Ok(Reply { media_type: WHOLE_ANSWER, ..reply });
    }
    Ok(Reply { notes: notes_of(answer), ..reply })
}

/// The one incident of an answer to `wanted`, or why it has none.
pub fn explanation(wanted: Wanted, answer: &Answer) -> Outcome<Explanation<'_>> {
    if let Some(incident) = answer.incidents.first() {
        return Ok(Explanation { incident, coverage: &answer.coverage });
    }
    if let Wanted::Incident(id) = wanted {
        return Err(Refusal::not_found(no_incident(id)));
    }
    let mut reasons = unmatched_notes(&answer.unmatched);
    if reasons.is_empty() {
        reasons.push("the selected tasks have no known delay in that period".into());
        reasons.extend_from_slice(&answer.coverage);
    }
    Err(Refusal::not_found(reasons.join("; ")))
}

pub fn explain(wanted: Wanted, parameters: Parameters, form: Form, agent: &Agent) -> Outcome {
    let answer = find(wanted, parameters, agent)?;
    if form == Form::Whole {
        return Reply::of(WHOLE_ANSWER, &answer);
    }
    let reply = Reply::of(JSON, &explanation(wanted, &answer)?)?;
    Ok(Reply { notes: notes_of(Answer { coverage: Vec::new(), ..answer }), ..reply })
}

/// The answer, and the ends of the period that was asked about.
pub fn find_blame(
    parameters: Parameters,
    agent: &Agent,
) -> Outcome<(BlameAnswer, [SystemTime; 2])> {
    let query = parameters.into_blame_query(blame::DEFAULT_PERIOD).map_err(Refusal::bad_request)?;
    let asked = [query.since, query.until];
    Ok((answers::blame(query, agent)?, asked))
}

pub fn blame(parameters: Parameters, form: Form, agent: &Agent) -> Outcome {
    let by = parameters.by.unwrap_or(By::Comm);
    let (answer, [since, until]) = find_blame(parameters, agent)?;
    if form == Form::Whole {
        return Reply::of(WHOLE_ANSWER, &answer);
    }
    let (entries, period) = (answer.profile.entries(), answer.profile.period);
    if period.covered_ns == 0 {
        return Err(Refusal::not_found(text::no_coverage(since, until)));
    }
    let mut notes = unmatched_notes(&answer.unmatched);
    if entries.is_empty() && !notes.is_empty() {
        return Err(Refusal::not_found(notes.join("; ")));
    }
    let asked = until.duration_since(since).unwrap_or_default();
    notes.extend_from_slice(&answer.warnings);
    notes.extend(text::coverage(period, asked, answer.unnamed_ns).lines().map(String::from));
    let mut reply = Reply { notes, ..Reply::new(JSON_LINES) };
    json::write(&mut reply, &runlag_blame::rows(&entries, by), by, period)?;
    Ok(reply)
}

#[cfg(test)]
mod tests {
    use runlag_api::Selection;
    use runlag_api::query::Period;

    use super::*;

    #[test]
    fn single_wakeups_cannot_be_asked_for() {
        let at = |milliseconds| Some(UNIX_EPOCH + Duration::from_millis(milliseconds));
        let period = Period { since: at(7_400), until: at(7_401) };
        let selection = Selection { min_delay: Some(Duration::ZERO), ..Selection::default() };
        let mut query = Query::new(Wanted::Worst, period, selection);
        for _ in 0..2 {
            coarsen(&mut query);
            assert_eq!(query.period, Period { since: at(7_000), until: at(8_000) });
            assert_eq!(query.selection.min_delay, Some(SHORTEST_DELAY));
        }
    }
}
