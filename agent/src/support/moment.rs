//! Times as users type them, and the period between two.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use humantime::format_rfc3339_seconds;
use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, Zoned};
use runlag_api::query::Period;

const EXPECTED: &str = "expected a time ago (15m), an RFC 3339 time (2027-01-04T09:30:00Z), or a \
                        local time (09:30, \"2027-01-04 09:30\", today)";

/// Checks the ends that were given. Without a start, the period is `default_length` long, if any.
pub fn resolve(
    given: Period,
    default_length: Option<Duration>,
    now: SystemTime,
) -> Result<Period, String> {
    if let Some(since) = given.since {
        let shown = format_rfc3339_seconds;
        if let Some(until) = given.until.filter(|&until| until <= since) {
            let (since, until) = (shown(since), shown(until));
            return Err(format!("--until ({until}) must be later than --since ({since})"));
        }
        if since > now {
            let (since, now) = (shown(since), shown(now));
            return Err(format!("--since ({since}) is in the future; it is now {now}"));
        }
    }
    let until = given.until.filter(|&until| until < now);
    let default = default_length.map(|length| (until.unwrap_or(now) - length).max(UNIX_EPOCH));
    Ok(Period { since: given.since.or(default), until })
}

pub fn parse(text: &str) -> Result<SystemTime, String> {
    Ok(parse_at(text.trim(), &Zoned::now())?.max(UNIX_EPOCH))
}

fn parse_at(text: &str, now: &Zoned) -> Result<SystemTime, String> {
    let span = text.strip_prefix('-').or_else(|| text.strip_suffix(" ago")).unwrap_or(text);
    if let Ok(span) = humantime::parse_duration(span) {
        let since_1970 = Duration::try_from(now.timestamp().as_duration()).unwrap_or_default();
        return Ok(UNIX_EPOCH + since_1970.saturating_sub(span));
    }
    if let Some(seconds) = text.strip_prefix('@') {
        let since_1970 = seconds.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
        let time = since_1970.and_then(|it| Timestamp::UNIX_EPOCH.checked_add(it).ok());
        return Ok(time.ok_or(EXPECTED)?.into());
    }
    if let Ok(time) = text.replace(" UTC", "Z").parse::<Timestamp>() {
        return Ok(time.into());
    }
    let local = match text {
        "now" => return Ok(now.timestamp().into()),
        "today" => Ok(now.date().into()),
        "yesterday" => now.date().yesterday().map(DateTime::from),
        // Without colons, `15` would be taken for three in the afternoon.
        _ if text.contains('-') => text.parse::<DateTime>(),
        _ if text.contains(':') => text.parse::<Time>().map(|time| now.date().to_datetime(time)),
        _ => return Err(EXPECTED.into()),
    };
    let local = now.time_zone().to_ambiguous_timestamp(local.map_err(|_| EXPECTED)?);
    let time = local.unambiguous().map_err(|_| {
        "the clocks changed at that local time; add its offset, as in 2027-10-31T02:30:00+02:00"
    })?;
    Ok(time.into())
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;

    fn utc(text: &str) -> Result<String, String> {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2027-01-04T12:00:00Z".parse::<Timestamp>().unwrap().to_zoned(berlin);
        parse_at(text, &now).map(|time| humantime::format_rfc3339_seconds(time).to_string())
    }

    #[test]
    fn every_usual_spelling_gives_the_same_moment() {
        for text in [
            "90m",
            "1h 30min ago",
            "-90m",
            "2027-01-04T10:30:00Z",
            "2027-01-04T05:30:00-05:00",
            "2027-01-04 10:30:00 UTC",
            "2027-01-04 11:30",
            "11:30:00",
            "@1799058600",
        ] {
            assert_eq!(utc(text).as_deref(), Ok("2027-01-04T10:30:00Z"), "{text}");
        }
        assert_eq!(utc("yesterday"), utc("2027-01-03"));
    }

    #[test]
    fn the_default_counts_back_from_the_end_and_an_empty_period_is_refused() {
        let at = |minute: Option<u64>| minute.map(|it| UNIX_EPOCH + Duration::from_mins(it));
        let resolve = |since, until| {
            let given = Period { since: at(since), until: at(until) };
            resolve(given, Some(Duration::from_mins(15)), at(Some(100)).unwrap())
        };
        assert_eq!(
            resolve(None, Some(50)),
            Ok(Period { since: at(Some(35)), until: at(Some(50)) })
        );
        assert_eq!(resolve(None, Some(200)), Ok(Period { since: at(Some(85)), until: None }));
        assert!(resolve(Some(50), Some(50)).unwrap_err().contains("must be later than --since"));
        assert!(resolve(Some(101), None).unwrap_err().contains("in the future"));
    }

    #[test]
    fn what_could_mean_two_things_is_refused() {
        assert!(utc("15").unwrap_err().contains("15m"));
        assert!(utc("2027-10-31 02:30").unwrap_err().contains("clocks changed"));
    }
}
