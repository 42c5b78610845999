//! What the API and `--url` agree on: the query string, whose parameters are named after the
//! commands' flags, and the form of a whole answer.

use std::ffi::OsString;
use std::fmt::Display;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use runlag_api::blame::BlameQuery;
use runlag_api::query::{Period, Query, Wanted};
use runlag_api::{IncidentFilter, Selection};
use runlag_blame::By;
use runlag_capture::host::HOST_PID_NAMESPACE;
use runlag_text::escape;

use crate::support::moment;

/// A client that accepts only this gets the answer as the socket gives it, on one line. The
/// incidents that it would list come before it, a line each.
pub const WHOLE_ANSWER: &str = "application/vnd.runlag.answer+json";
pub const VERSION_HEADER: &str = "runlag-version";
pub const MAX_ANSWER_BYTES: usize = 32 << 20;
/// The longest profile.
pub const MAX_SECONDS: u64 = 120;
/// Where a selector that matches nothing was sought.
pub const ON_THE_AGENTS_HOST: &str = "on the agent's host, or in the evidence that was searched";

/// Each pattern is tried on every name in the history.
const MAX_QUERY_BYTES: usize = 8 << 10;
const MAX_PARAMETERS: usize = 64;

#[rustfmt::skip]
pub const OF_INCIDENTS: &[&str] = &[
    "cgroup", "unit", "pod", "comm", "pid", "tid", "cpu", "min-delay", "since", "until", "cause", "blocker",
];
pub const OF_EXPLAIN: &[&str] = OF_INCIDENTS.split_at(10).0;
pub const OF_BLAME: &[&str] = &["cgroup", "unit", "pod", "comm", "blocker", "since", "until", "by"];
pub const OF_A_PROFILE: &[&str] = &["cgroup", "unit", "pod", "comm", "blocker", "seconds"];

#[derive(Clone, Debug, Default)]
pub struct Parameters {
    pub selection: Selection,
    /// As it was given.
    pub period: Period,
    pub causes: Vec<String>,
    pub blockers: Vec<OsString>,
    pub by: Option<By>,
    pub seconds: Option<u64>,
}

fn decode(text: &str) -> Vec<u8> {
    percent_decode_str(&text.replace('+', " ")).collect()
}

fn set_once<T>(slot: &mut Option<T>, value: T) -> Result<(), String> {
    if slot.replace(value).is_some() { Err("it is given twice".into()) } else { Ok(()) }
}

fn parsed<T: FromStr<Err: Display>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error: T::Err| error.to_string())
}

fn ids(text: &str) -> Result<Vec<u32>, String> {
    let ids: Result<_, _> = text.split(',').map(str::parse).collect();
    ids.map_err(|_| "expected whole numbers, such as 41,42".into())
}

impl Parameters {
    /// Takes only these `names`. An error quotes no value, in case someone has put a secret there.
    pub fn parse(query: &str, names: &[&str]) -> Result<Self, String> {
        let pairs = Vec::from_iter(query.split('&').filter(|pair| !pair.is_empty()));
        if query.len() > MAX_QUERY_BYTES || pairs.len() > MAX_PARAMETERS {
            let size = MAX_QUERY_BYTES >> 10;
            return Err(format!("a query may have {MAX_PARAMETERS} parameters in {size} KiB"));
        }
        let mut parameters = Self::default();
        for pair in pairs {
            let (name, value) = pair.split_once('=').ok_or("expected NAME=VALUE in the query")?;
            let name = escape(&decode(name)).into_owned();
            let flag = name.replace('_', "-");
            if !names.contains(&&*flag) {
                let known = if names.is_empty() { "none".into() } else { names.join(", ") };
                return Err(format!("there is no parameter {name} here; this path takes {known}"));
            }
            parameters.set(&flag, decode(value)).map_err(|reason| format!("{name}: {reason}"))?;
        }
        Ok(parameters)
    }

    fn set(&mut self, name: &str, value: Vec<u8>) -> Result<(), String> {
        let (text, value) = (escape(&value).into_owned(), OsString::from_vec(value));
        let time =
            || moment::parse(&text).map_err(|it| format!("{it}; in a URL, + is written %2B"));
        let selection = &mut self.selection;
        match name {
            "cgroup" => selection.cgroup.push(value),
            "unit" => selection.unit.push(value),
            "comm" => selection.comm.push(value),
            "blocker" => self.blockers.push(value),
            "pod" => selection.pod.push(parsed(&text)?),
            "pid" => selection.pid.extend(ids(&text)?),
            "tid" => selection.tid.extend(ids(&text)?),
            "cpu" => set_once(&mut selection.cpu, parsed(&text)?)?,
            "min-delay" => {
                let delay = humantime::parse_duration(&text);
                let delay = delay.map_err(|_| "expected a duration, such as 500us")?;
                set_once(&mut selection.min_delay, delay)?;
            }
            "since" => set_once(&mut self.period.since, time()?)?,
            "until" => set_once(&mut self.period.until, time()?)?,
            "cause" => {
                let known = Vec::from_iter(IncidentFilter::cause_names());
                if !text.split(',').all(|cause| known.contains(&cause)) {
                    return Err(format!("expected one of {}", known.join(", ")));
                }
                self.causes.extend(text.split(',').map(String::from));
            }
            "by" => {
                let by = match &*text {
                    "cgroup" => By::Cgroup,
                    "comm" => By::Comm,
                    "function" => By::Function,
                    _ => return Err("expected cgroup, comm or function".into()),
                };
                set_once(&mut self.by, by)?;
            }
            "seconds" => {
                let seconds = text.parse().ok().filter(|it| (1..=MAX_SECONDS).contains(it));
                let expected = || format!("expected a whole number from 1 to {MAX_SECONDS}");
                set_once(&mut self.seconds, seconds.ok_or_else(expected)?)?;
            }
            _ => return Err("it is not supported".into()),
        }
        Ok(())
    }

    /// The query string for all but `by` and `seconds`, which no command sends.
    pub fn encode(&self) -> String {
        fn texts<T: ToString>(values: impl IntoIterator<Item = T>) -> Vec<OsString> {
            values.into_iter().map(|value| value.to_string().into()).collect()
        }
        let Selection { pid, tid, comm, cgroup, unit, pod, pod_uids: _, cpu, min_delay } =
            &self.selection;
        let lists = [
            ("cgroup", cgroup.clone()),
            ("unit", unit.clone()),
            ("pod", texts(pod)),
            ("comm", comm.clone()),
            ("pid", texts(pid)),
            ("tid", texts(tid)),
            ("cpu", texts(cpu)),
            ("min-delay", texts(min_delay.map(humantime::format_duration))),
            ("since", texts(self.period.since.map(humantime::format_rfc3339))),
            ("until", texts(self.period.until.map(humantime::format_rfc3339))),
            ("cause", texts(&self.causes)),
            ("blocker", self.blockers.clone()),
        ];
        let pairs = lists.iter().flat_map(|(name, values)| {
            let values = values.iter().map(|it| percent_encode(it.as_bytes(), NON_ALPHANUMERIC));
            values.map(move |value| format!("{name}={value}"))
        });
        Vec::from_iter(pairs).join("&")
    }

    /// Process and thread ids are the host's.
    pub fn into_query(
        self,
        wanted: Wanted,
        default_length: Option<Duration>,
    ) -> Result<Query, String> {
        let period = moment::resolve(self.period, default_length, SystemTime::now())?;
        let filter = IncidentFilter { causes: self.causes, blockers: self.blockers };
        let query = Query::new(wanted, period, self.selection);
        Ok(Query { filter, pid_namespace: HOST_PID_NAMESPACE, ..query })
    }

    pub fn into_blame_query(self, default_length: Duration) -> Result<BlameQuery, String> {
        let period = moment::resolve(self.period, Some(default_length), SystemTime::now())?;
        let Self { selection, blockers, .. } = self;
        Ok(BlameQuery { since: period.start(), until: period.end(), selection, blockers })
    }
}

impl From<Query> for Parameters {
    fn from(Query { period, selection, filter, .. }: Query) -> Self {
        let IncidentFilter { causes, blockers } = filter;
        Self { selection, period, causes, blockers, ..Self::default() }
    }
}

impl From<BlameQuery> for Parameters {
    fn from(BlameQuery { since, until, selection, blockers }: BlameQuery) -> Self {
        let period = Period { since: Some(since), until: Some(until) };
        Self { selection, period, blockers, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_mistake_is_named_and_no_value_is_repeated() {
        for (query, expected) in [
            ("token=secret", "there is no parameter token here; this path takes cgroup, unit"),
            ("secret", "expected NAME=VALUE"),
            ("state-dir=secret", "no parameter state-dir"),
            ("pid=1", "no parameter pid"),
            ("by=secret", "by: expected cgroup, comm or function"),
            ("pod=secret", "pod: expected NAMESPACE/NAME"),
            ("since=1m&since=2m", "since: it is given twice"),
            ("since=2027-01-04T09:30:00+02:00", "+ is written %2B"),
            (&"comm=a&".repeat(65), "64 parameters"),
            (&format!("comm={}", "a".repeat(8192)), "8 KiB"),
        ] {
            let error = Parameters::parse(query, OF_BLAME).unwrap_err();
            assert!(error.contains(expected) && !error.contains("secret"), "{error}");
        }
        let seconds = |it| Parameters::parse(&format!("seconds={it}"), OF_A_PROFILE).is_ok();
        assert_eq!(
            ["0", "60", "121", "-1", "1.5"].map(seconds),
            [false, true, false, false, false]
        );
    }

    fn names() -> impl Strategy<Value = Vec<OsString>> {
        let name = prop::collection::vec(any::<u8>(), 0..20).prop_map(OsString::from_vec);
        prop::collection::vec(name, 0..3)
    }

    /// Mostly known names, with values that are nearly right.
    fn query() -> impl Strategy<Value = String> {
        let name = prop::sample::select([OF_INCIDENTS, &["by", "seconds", "", "%0a"]].concat());
        let value = prop_oneof![
            "[-@]?[0-9]{1,22}(\\.[0-9]{0,12})?(e[0-9]{1,3}|ns|ms|s|m|h|d|years)?(\\+[0-9]{1,20}(ns|s))?",
            "(-00)?[0-9]{4}-[01][0-9]-[0-3][0-9]([T+][0-2][0-9]:[0-6][0-9](:60)?(Z|-25:59|%2B02)?)?",
            "([0-9]{1,11}[-,:]?){1,4}",
            "(%[0-9a-fA-Z]{0,2}|[a-z*?/=+]|\\PC){0,12}",
        ];
        let pair = (name, value).prop_map(|(name, value)| format!("{name}={value}"));
        prop::collection::vec(pair, 1..3).prop_map(|pairs| pairs.join("&"))
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: ProptestConfig::default().cases.max(5000),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn whatever_a_command_asks_arrives_unchanged(
            (cgroup, comm, unit, blockers) in (names(), names(), names(), names()),
            (pid, cpus) in any::<([u32; 2], [u32; 2])>(),
            (since_ns, delay_ns) in any::<(Option<u64>, Option<u64>)>(),
        ) {
            let selection = Selection {
                cgroup, comm, unit,
                pid: pid.into(),
                tid: vec![pid[0]],
                pod: vec!["shop/api-*".parse().unwrap()],
                cpu: Some(format!("{},0-{}", cpus[0], cpus[1]).parse().unwrap()),
                min_delay: delay_ns.map(Duration::from_nanos),
                ..Selection::default()
            };
            let since = since_ns.map(|it| UNIX_EPOCH + Duration::from_nanos(it));
            let (period, causes) = (Period { since, until: since }, vec!["throttled".into()]);
            let sent = Parameters { selection, period, causes, blockers, ..Default::default() };
            let received = Parameters::parse(&sent.encode(), OF_INCIDENTS).unwrap();
            prop_assert_eq!(format!("{sent:?}"), format!("{received:?}"));
        }

        #[test]
        fn any_query_gives_a_question_or_one_line_of_error(query in query()) {
            let names = [OF_INCIDENTS, OF_BLAME, OF_A_PROFILE].concat();
            let question = Parameters::parse(&query, &names)
                .and_then(|it| it.into_query(Wanted::Worst, Some(Duration::from_hours(1))));
            let text = question.map_or_else(|error| error, |it| it.period.to_string());
            prop_assert!(!text.is_empty() && !text.contains(char::is_control), "{text:?}");
        }
    }
}
