//! Says what the evidence covers, where that is less than was asked about.

use std::time::{Duration, SystemTime};

use humantime::format_rfc3339_seconds;
use runlag_incident::ShortDuration;
use runlag_incident::history::minute_of;
use runlag_incident::minute::EXTRA_NS;

/// The kernel side reports no shorter delay.
pub const HISTORY_NS: u64 = 1_000_000;

/// The minutes of the history that lie in the period from `start` to `now`, unless it has them all.
pub fn of_history(minutes: &[u64], start: SystemTime, now: SystemTime) -> Option<String> {
    let (first, last) = (minute_of(start), minute_of(now));
    let covered: Vec<_> = minutes.iter().filter(|it| (first..=last).contains(it)).collect();
    let asked = last.saturating_sub(first) + 1;
    let time =
        |minute| format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_mins(minute));
    let (Some(&&oldest), Some(&&newest)) = (covered.first(), covered.last()) else {
        return Some("the history covers none of that period".into());
    };
    let end = if newest == last { "now".into() } else { time(newest + 1).to_string() };
    (asked > covered.len() as u64).then(|| {
        let (count, oldest) = (covered.len(), time(oldest));
        let minutes = if count == 1 { "minute" } else { "minutes" };
        format!(
            "the history covers only {count} {minutes} of that period, between {oldest} and {end}; in the rest no agent ran, or its history has expired"
        )
    })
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
        let note = |minutes: &[u64]| of_history(minutes, at(10), at(13));
        assert_eq!(note(&[9, 10, 11, 12, 13]), None);
        assert!(note(&[10, 13]).unwrap().contains("1970-01-01T00:10:00Z and now"));
        let part = note(&[3, 11, 12]).unwrap();
        assert!(part.contains("only 2 minutes") && part.contains("00:13:00Z"), "{part}");
        assert!(note(&[9]).unwrap().contains("covers none"));
    }

    #[test]
    fn only_incidents_that_may_be_from_the_period_count_as_removed() {
        assert_eq!(of_removed(&[5, 6, 7], 5, 7), None);
        assert!(of_removed(&[5, 7], 5, 9).unwrap().contains("removed 3 "));
        assert!(of_removed(&[], 0, 2).unwrap().contains("removed 2 "));
    }
}
