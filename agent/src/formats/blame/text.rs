//! The answer in words: the verdict, and a table that fits a screen.

use std::hash::Hash;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use runlag_blame::{Blocker, By, Entry, Period, Row, Workload, common_function, rows};
use runlag_capture::Cause;
use runlag_incident::{ShortDuration, percent};
use rustc_hash::FxHashMap;

use super::{MINOR_BLOCKERS, UNKNOWN};

const MAX_ROWS: usize = 12;
/// Fewer samples than this name no function.
const MIN_SAMPLES: u64 = 5;

pub(super) fn total_ns(entries: &[&Entry]) -> u64 {
    entries.iter().map(|entry| entry.delay_ns).sum()
}

/// A pod's name says more than its cgroup's path.
fn location(workload: &Workload) -> Option<String> {
    let pod = workload.pod.as_ref().map(|pod| format!("pod {pod}"));
    pod.or_else(|| workload.cgroup.as_deref().map(String::from))
}

/// Such as `/batch (xz)`.
fn label(workload: &Workload) -> String {
    match (location(workload), &workload.comm) {
        (Some(location), Some(comm)) => format!("{location} ({comm})"),
        (Some(location), None) => location,
        (None, Some(comm)) => comm.to_string(),
        (None, None) => UNKNOWN.into(),
    }
}

/// The entries of whichever key has the most delay.
fn largest_by<'a, K: Ord + Hash>(
    entries: &[&'a Entry<'a>],
    key: impl Fn(&'a Entry<'a>) -> K,
) -> Vec<&'a Entry<'a>> {
    let mut groups = FxHashMap::<K, Vec<_>>::default();
    for &entry in entries {
        groups.entry(key(entry)).or_default().push(entry);
    }
    let groups = groups.into_iter().map(|(key, group)| ((total_ns(&group), key), group));
    groups.max_by(|one, other| one.0.cmp(&other.0)).map(|(_, group)| group).unwrap_or_default()
}

/// The workload that `pick` finds in the entries, with its name only if that has most of the delay.
pub(super) fn main_workload<'a>(
    entries: &[&'a Entry<'a>],
    pick: impl Fn(&'a Entry<'a>) -> Option<&'a Workload>,
) -> Option<Workload> {
    let named = largest_by(entries, |entry| pick(entry).map(|workload| &workload.comm));
    let workload = pick(named.first()?)?;
    let is_main = total_ns(&named) * 10 >= total_ns(entries) * 8;
    Some(if is_main { workload.clone() } else { workload.without_comm() })
}

/// The deepest function that most of the entries' delay shares, and its share.
pub fn main_function<'a>(entries: &[&'a Entry<'a>]) -> Option<(&'a str, f64)> {
    if entries.iter().map(|entry| entry.samples).sum::<u64>() < MIN_SAMPLES {
        return None;
    }
    let stacks = entries.iter().map(|entry| (entry.stack.iter().copied(), entry.delay_ns as f64));
    common_function(stacks).filter(|(function, _)| *function != UNKNOWN)
}

/// What a row's delay was for, to follow its share.
pub(super) fn reason(row: &Row) -> String {
    let blocker = main_workload(&row.entries, |entry| entry.account.blocker.workload().copied());
    let blocker = blocker.map(|blocker| match main_function(&row.entries) {
        Some((function, _)) => format!("{}, in {function}", label(&blocker)),
        None => label(&blocker),
    });
    match (row.cause, blocker) {
        (Some(Cause::Throttled), blocker) => {
            let holder = row.quota.and_then(|quota| quota.cgroup.as_deref());
            let quota = holder.map_or("a CPU quota".into(), |it| format!("the CPU quota of {it}"));
            let spent = blocker.map(|blocker| format!(", spent by {blocker}"));
            format!("under {quota}{}", spent.unwrap_or_default())
        }
        (_, Some(blocker)) => format!("for {blocker}"),
        (Some(Cause::IdleCpu), None) => "while its CPU was idle".into(),
        (Some(Cause::Interrupt), None) => "while its CPU was handling interrupts".into(),
        (Some(Cause::Steal), None) => "while the hypervisor had taken its CPU away".into(),
        (Some(Cause::OwnCgroup), None) => "for tasks of its own cgroup".into(),
        (Some(Cause::OtherCgroup), None) => "for tasks of other cgroups".into(),
        (Some(Cause::KernelThread), None) => "for kernel threads".into(),
        (None, None) => "for a reason that was not recorded".into(),
    }
}

/// Who waited most, how long in `covered_ns`, and for whom.
pub fn verdict(entries: &[Entry], covered_ns: u64, is_about_blocker: bool) -> String {
    let all = Vec::from_iter(entries);
    let worst = largest_by(&all, |entry| {
        let victim = entry.account.victim;
        // A recording has no cgroups.
        victim.cgroup.as_ref().or(victim.comm.as_ref())
    });
    let (all_ns, worst_ns, covered) = (total_ns(&all), total_ns(&worst), length(covered_ns));
    let Some(victim) = main_workload(&worst, |entry| Some(entry.account.victim)) else {
        return format!("No selected task waited for a CPU in {covered}.");
    };
    let (victim, mut rows) = (label(&victim), rows(worst, By::Cgroup));
    if rows[0].victim.cgroup.is_none() || rows[0].cause == Some(Cause::Throttled) {
        rows = runlag_blame::rows(rows.iter().flat_map(|row| row.entries.clone()), By::Comm);
    }
    let (share, reason) = (percent(rows[0].delay_ns, worst_ns), reason(&rows[0]));
    let (all, worst) = (ShortDuration(all_ns), ShortDuration(worst_ns));
    if worst_ns == all_ns && !is_about_blocker {
        format!("{victim} waited {all} in {covered}: {share} {reason}.")
    } else if is_about_blocker {
        format!(
            "That cgroup cost tasks {all} in {covered}. {victim} waited {worst} of it: {share} {reason}."
        )
    } else {
        format!("Tasks waited {all} in {covered}. {victim} waited most, {worst}: {share} {reason}.")
    }
}

fn cells(row: &Row, whole_ns: u64, by: By) -> [String; 6] {
    let blocker = match &row.blocker {
        Blocker::Workload(_) => {
            let main =
                main_workload(&row.entries, |entry| entry.account.blocker.workload().copied());
            label(&main.unwrap_or_default())
        }
        Blocker::Nobody => "-".into(),
        Blocker::Minor => MINOR_BLOCKERS.into(),
        Blocker::Unknown => UNKNOWN.into(),
    };
    let samples = format!("{} sample{}", row.samples, if row.samples == 1 { "" } else { "s" });
    let function = match (row.function, main_function(&row.entries)) {
        _ if row.samples == 0 => String::new(),
        (Some(function), _) if by == By::Function => format!("{function} ({samples})"),
        (_, Some((function, share))) => format!("{function} ({:.0}% of {samples})", 100.0 * share),
        (_, None) => format!("({samples})"),
    };
    let victim = main_workload(&row.entries, |entry| Some(entry.account.victim));
    [
        percent(row.delay_ns, whole_ns),
        ShortDuration(row.delay_ns).to_string(),
        label(&victim.unwrap_or_default()),
        row.cause.map_or("-", |cause| cause.name()).into(),
        blocker,
        function,
    ]
}

pub fn write_table(out: &mut impl Write, rows: &[Row], by: By) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let whole_ns: u64 = rows.iter().map(|row| row.delay_ns).sum();
    let shown = rows.iter().take(MAX_ROWS).take_while(|row| row.delay_ns * 1000 >= whole_ns);
    let mut lines =
        vec![["SHARE", "DELAY", "VICTIM", "CAUSE", "BLOCKER", "FUNCTION"].map(String::from)];
    lines.extend(shown.map(|row| cells(row, whole_ns, by)));
    let width =
        |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let [victims, causes, blockers] = [2, 3, 4].map(width);
    for [share, delay, victim, cause, blocker, function] in &lines {
        let line = format!(
            "{share:>5} {delay:>9}  {victim:victims$}  {cause:causes$}  {blocker:blockers$}  {function}"
        );
        writeln!(out, "{}", line.trim_end())?;
    }
    let rest = &rows[lines.len() - 1..];
    if !rest.is_empty() {
        let rest_ns = rest.iter().map(|row| row.delay_ns).sum();
        let (share, delay) = (percent(rest_ns, whole_ns), ShortDuration(rest_ns));
        writeln!(out, "{share:>5} {delay:>9}  smaller rows: {}; --json lists them", rest.len())?;
    }
    writeln!(out)?;
    let mut quotas = Vec::from_iter(rows[..lines.len() - 1].iter().filter_map(|row| row.quota));
    quotas.sort();
    quotas.dedup();
    for holder in quotas.iter().filter_map(|quota| quota.cgroup.as_deref()) {
        writeln!(
            out,
            "Throttled by the CPU quota of {holder}. The blockers are those who spent it."
        )?;
    }
    Ok(())
}

/// Of a period, in whole seconds unless it is brief.
fn length(time_ns: u64) -> String {
    match (time_ns + 500_000_000) / 1_000_000_000 {
        ..10 => ShortDuration(time_ns).to_string(),
        seconds @ 10..120 => format!("{seconds} s"),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

pub fn no_coverage(since: SystemTime, until: SystemTime) -> String {
    let [since, until] = [since, until].map(humantime::format_rfc3339_seconds);
    format!(
        "the history covers nothing from {since} to {until}: no agent was accounting for delay then, or it has expired"
    )
}

/// What an answer covers of the period that was `asked` about, and what it rests on.
pub fn coverage(period: Period, asked: Duration, unnamed_ns: u64) -> String {
    let [start, end] = [period.start_ns, period.end_ns].map(|time_ns| {
        humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_nanos(time_ns))
    });
    let (covered, asked) = (length(period.covered_ns), length(asked.as_nanos() as u64));
    let mut text =
        format!("This covers {covered} between {start} and {end}; you asked about {asked}.");
    if period.estimated_ns > 0 {
        let estimated = length(period.estimated_ns);
        text += &format!(
            "\nFor {estimated} of it there were too many switches to read all. Each cgroup's total is \
             exact, and the shares are estimates."
        );
    }
    if unnamed_ns > 0 {
        let unnamed = ShortDuration(unnamed_ns);
        text += &format!(
            "\nAnother {unnamed} of delay in these tasks' cgroups is not known by task name."
        );
    }
    text
}
