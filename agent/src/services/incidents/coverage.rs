//! Says how much of the period that was asked about the evidence covers.

use std::time::{Duration, SystemTime};

use humantime::format_rfc3339_seconds;
use runlag_api::query::Period;
use runlag_incident::ShortDuration;
use runlag_incident::history::minute_of;
use runlag_incident::minute::EXTRA_NS;

/// The kernel side reports no shorter delay.
pub const HISTORY_NS: u64 = 1_000_000;

/// How much of a period the history's minutes cover.
pub fn of_history(minutes: &[u64], period: Period, now: SystemTime) -> String {
    let (first, last) = (minute_of(period.start()), minute_of(period.until.unwrap_or(now)));
    let covered: Vec<_> = minutes.iter().filter(|it| (first..=last).contains(it)).collect();
    let (Some(&&oldest), Some(&&newest)) = (covered.first(), covered.last()) else {
        return format!("the history covers none of the period {period}");
    };
    let count = covered.len() as u64;
    if count > last - first {
        return format!("the history covers every minute {period}");
    }
    let time =
        |minute| format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_mins(minute));
    let end = if newest == minute_of(now) { "now".into() } else { time(newest + 1).to_string() };
    let minutes = if count == 1 { "minute" } else { "minutes" };
    format!(
        "the history covers only {count} {minutes} of that period, between {} and {end}; in the \
         rest no agent ran, or its history has expired",
        time(oldest)
    )
}

/// For a worst delay where a longer one may not have been kept.
/// `reach_ns` is how far back the flight recorder goes, if one was asked.
pub fn of_worst(reach_ns: Option<u64>) -> String {
    let (least, extra) = (HISTORY_NS / 1_000_000, EXTRA_NS / 1_000_000);
    let kept = format!(
        "only each cgroup's worst delays are kept (from {least} ms, and a few more tasks' from \
         {extra} ms), so the selected tasks may have waited longer"
    );
    match reach_ns {
        Some(reach) => {
            format!(
                "every delay is known for the last {}; before that {kept}",
                ShortDuration(reach)
            )
        }
        None => kept,
    }
}

/// How many incidents that may be from the period are gone. Ids are given in order, so they are
/// those missing after `last_before`, the last kept id from before the period.
pub fn of_removed(kept: &[u64], last_before: u64, last_id: u64) -> Option<String> {
    let still_kept = kept.iter().filter(|&&id| id > last_before).count() as u64;
    let removed = last_id.saturating_sub(last_before).saturating_sub(still_kept);
    (removed > 0).then(|| {
        format!(
            "this host has removed {removed} of its incidents for age or room (--store-age, \
             --store-size), and they may belong in this list"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_is_covered_only_if_each_of_its_minutes_is() {
        let at = |minute| SystemTime::UNIX_EPOCH + Duration::from_mins(minute);
        let note = |minutes: &[u64]| {
            of_history(minutes, Period { since: Some(at(10)), until: None }, at(13))
        };
        assert!(note(&[9, 10, 11, 12, 13]).contains("every minute"));
        let past = Period { since: Some(at(10)), until: Some(at(11)) };
        assert!(of_history(&[10, 11], past, at(13)).ends_with("to 1970-01-01T00:11:00Z"));
        assert!(note(&[10, 13]).contains("1970-01-01T00:10:00Z and now"));
        let part = note(&[3, 11, 12]);
        assert!(part.contains("only 2 minutes") && part.contains("00:13:00Z"), "{part}");
        assert!(note(&[9]).contains("covers none"));
    }

    #[test]
    fn only_incidents_that_may_be_from_the_period_count_as_removed() {
        assert_eq!(of_removed(&[5, 6, 7], 5, 7), None);
        assert!(of_removed(&[5, 7], 5, 9).unwrap().contains("removed 3 "));
        assert!(of_removed(&[], 0, 2).unwrap().contains("removed 2 "));
    }
}
