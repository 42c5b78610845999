//! Tells the reader of `explain` when its one delay is a small part of all the delay.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use humantime::format_rfc3339_seconds;
use runlag_api::Selection;
use runlag_api::blame::BlameQuery;
use runlag_api::query::Period;
use runlag_incident::{Incident, ShortDuration};
use runlag_text::{escape, unescape};

use super::lookup::Lookup;

/// `None` also if `blame` has no answer, because the delay is explained without one.
pub fn note(
    lookup: &Lookup,
    worst: &Incident,
    selection: Selection,
    period: Period,
) -> Option<String> {
    let ask = |who: String, selection: Selection| {
        let command = command(&selection, period, lookup.flags());
        let (since, until) = (period.start(), period.end());
        let answer = lookup.blame(BlameQuery { since, until, selection, blockers: Vec::new() });
        let answer = answer.inspect_err(|error| log::debug!("no total delay: {error:#}"));
        Some((who, answer.ok()?.profile, command))
    };
    let mut answer = None;
    if selection.needs_cgroups() || !selection.comm.is_empty() {
        answer = ask("The selected tasks".into(), selection);
    }
    // `blame` refuses some selectors, such as --pid, but knows the task's cgroup and name.
    if answer.is_none() {
        let (group, comm) = (worst.group.as_ref()?, worst.task.comm.as_ref()?);
        let [cgroup, name] = [group, comm].map(|it| vec![OsString::from_vec(unescape(it))]);
        let selection = Selection { cgroup, comm: name, ..Selection::default() };
        answer = ask(format!("Tasks named {comm} in {group}"), selection);
    }
    let (who, profile, command) = answer?;
    let total_ns = profile.delays().fold(0, |sum, (_, delay_ns)| delay_ns.saturating_add(sum));
    let share = small_share(worst.duration_ns, total_ns)?;
    let (total, covered) = (ShortDuration(total_ns), ShortDuration(profile.period.covered_ns));
    Some(format!(
        "{who} waited {total} in {covered}, and this delay is {share} of that. To see where all of \
         it came from:\n  {command}"
    ))
}

/// `None` for half of the total or more.
fn small_share(delay_ns: u64, total_ns: u64) -> Option<String> {
    match 100.0 * delay_ns as f64 / total_ns as f64 {
        ..1.0 => Some("under 1%".into()),
        percent @ ..50.0 => Some(format!("only {percent:.0}%")),
        _ => None,
    }
}

fn command(selection: &Selection, period: Period, source: Vec<(&str, OsString)>) -> String {
    let pods = Vec::from_iter(selection.pod.iter().map(|pod| pod.to_string().into()));
    let time = |time| format_rfc3339_seconds(time).to_string().into();
    let [since, until] = [period.since, period.until].map(|it| Vec::from_iter(it.map(time)));
    let flags = [
        ("--cgroup", &selection.cgroup),
        ("--unit", &selection.unit),
        ("--pod", &pods),
        ("--comm", &selection.comm),
        ("--since", &since),
        ("--until", &until),
    ];
    let flags =
        flags.into_iter().flat_map(|(flag, all)| all.iter().map(move |it| (flag, it.clone())));
    let mut command = String::from("runlag blame");
    for (flag, value) in flags.chain(source) {
        let value = escape(value.as_bytes());
        let separator = if value.starts_with('-') { '=' } else { ' ' };
        // Quoting fails only for a NUL, which escaped text does not have.
        command += &format!(" {flag}{separator}{}", shlex::try_quote(&value).unwrap_or_default());
    }
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_delay_under_half_of_the_total_is_a_small_part() {
        let shares =
            [(1, 1000), (30, 100), (50, 100), (5, 0), (0, 0)].map(|(it, all)| small_share(it, all));
        assert_eq!(shares, [Some("under 1%".into()), Some("only 30%".into()), None, None, None]);
    }

    #[test]
    fn the_command_can_be_pasted_whatever_the_names() {
        let selection = Selection {
            cgroup: vec!["/it's $(x)*".into()],
            comm: vec!["-sh".into()],
            ..Selection::default()
        };
        let words = shlex::split(&command(&selection, Period::default(), Vec::new())).unwrap();
        assert_eq!(words, ["runlag", "blame", "--cgroup", "/it's $(x)*", "--comm=-sh"]);
    }
}
