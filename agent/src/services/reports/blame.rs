//! A minute's blame as one report for each cgroup that suffered.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use runlag_blame::{By, Entry, Period, Row, rows};
use serde::Serialize;

use crate::formats::blame::json::blocker_kind;
use crate::formats::blame::text::main_function;

const MAX_BLOCKERS: usize = 5;
const MAX_FUNCTIONS: usize = 3;

#[derive(Serialize)]
pub struct CgroupBlame<'a> {
    /// The end of the period.
    time: String,
    since: String,
    cgroup: Option<&'a str>,
    pub pod: Option<&'a str>,
    delay_ns: u64,
    covered_ns: u64,
    estimated_ns: u64,
    causes_ns: BTreeMap<&'static str, u64>,
    blockers: Vec<BlockerBlame<'a>>,
    other_blockers_ns: u64,
}

/// The fields that a row of `blame --json` has too mean the same here.
#[derive(Serialize)]
struct BlockerBlame<'a> {
    cause: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    quota_cgroup: Option<&'a str>,
    blocker: &'static str,
    blocker_cgroup: Option<Arc<str>>,
    blocker_pod: Option<Arc<str>>,
    blocker_comm: Option<Arc<str>>,
    delay_ns: u64,
    share: f64,
    samples: u64,
    common_function: Option<&'a str>,
    functions: Vec<FunctionBlame<'a>>,
}

#[derive(Serialize)]
struct FunctionBlame<'a> {
    function: &'a str,
    delay_ns: u64,
    samples: u64,
}

/// The cgroups that waited at least `threshold`, longest first.
pub fn by_cgroup<'a>(
    entries: &'a [Entry<'a>],
    period: Period,
    threshold: Duration,
) -> Vec<CgroupBlame<'a>> {
    let mut cgroups = BTreeMap::<_, (u64, Vec<&Entry>)>::new();
    for entry in entries {
        let (delay_ns, own) = cgroups.entry(entry.account.victim.cgroup.as_deref()).or_default();
        *delay_ns += entry.delay_ns;
        own.push(entry);
    }
    let mut reports = Vec::new();
    for (cgroup, (delay_ns, own)) in cgroups {
        if Duration::from_nanos(delay_ns) < threshold {
            continue;
        }
        let (rows, mut causes_ns) = (rows(own.iter().copied(), By::Comm), BTreeMap::new());
        for row in &rows {
            *causes_ns.entry(row.cause.map_or("unknown", |it| it.name())).or_default() +=
                row.delay_ns;
        }
        // A blocker of under a hundredth is not worth its bytes on every host of a fleet.
        let main = rows.iter().take(MAX_BLOCKERS).filter(|row| row.delay_ns >= delay_ns / 100);
        let blockers = Vec::from_iter(main.map(|row| blocker_blame(row, delay_ns)));
        reports.push(CgroupBlame {
            time: rfc3339(period.end_ns),
            since: rfc3339(period.start_ns),
            cgroup,
            // A pod's name may have come during the minute.
            pod: own.iter().find_map(|entry| entry.account.victim.pod.as_deref()),
            delay_ns,
            covered_ns: period.covered_ns,
            estimated_ns: period.estimated_ns,
            causes_ns,
            other_blockers_ns: delay_ns - blockers.iter().map(|it| it.delay_ns).sum::<u64>(),
            blockers,
        });
    }
    reports.sort_by_key(|report| Reverse(report.delay_ns));
    reports
}

fn blocker_blame<'a>(row: &Row<'a>, whole_ns: u64) -> BlockerBlame<'a> {
    let blocker = row.blocker.workload().cloned().unwrap_or_default();
    let functions = rows(row.entries.iter().copied(), By::Function).into_iter().filter_map(|row| {
        Some(FunctionBlame {
            function: row.function?,
            delay_ns: row.delay_ns,
            samples: row.samples,
        })
    });
    BlockerBlame {
        cause: row.cause.map(|cause| cause.name()),
        quota_cgroup: row.quota.and_then(|quota| quota.cgroup.as_deref()),
        blocker: blocker_kind(&row.blocker),
        blocker_cgroup: blocker.cgroup,
        blocker_pod: blocker.pod,
        blocker_comm: blocker.comm,
        delay_ns: row.delay_ns,
        share: (1e3 * row.delay_ns as f64 / whole_ns as f64).round() / 1e3,
        samples: row.samples,
        common_function: main_function(&row.entries).map(|(function, _)| function),
        functions: functions.take(MAX_FUNCTIONS).collect(),
    }
}

fn rfc3339(unix_ns: u64) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_nanos(unix_ns);
    humantime::format_rfc3339_millis(time).to_string()
}

#[cfg(test)]
mod tests {
    use runlag_blame::{Account, Blocker, Workload};
    use runlag_capture::Cause;
    use serde_json::json;

    use super::*;

    #[test]
    fn each_cgroup_past_the_threshold_has_its_causes_blockers_and_functions() {
        let workload = |cgroup: &str, pod: Option<&str>, comm: &str| Workload {
            cgroup: Some(cgroup.into()),
            pod: pod.map(Into::into),
            comm: Some(comm.into()),
        };
        let (early, api) = (workload("/api", None, "a"), workload("/api", Some("shop/api"), "b"));
        let (xz, cron) =
            (workload("/job", Some("jobs/backup"), "xz"), workload("/c", None, "cron"));
        let entry = |victim, cause, blocker, stack: &[&'static str], delay_ns| Entry {
            account: Account { victim, cause: Some(cause), blocker, quota: None },
            stack: stack.into(),
            locations: vec![None; stack.len()],
            delay_ns,
            samples: if stack.is_empty() { 0 } else { 10 },
        };
        let entries = [
            entry(&early, Cause::OtherCgroup, Blocker::Workload(&xz), &["find", "encode"], 400),
            entry(&api, Cause::OtherCgroup, Blocker::Workload(&xz), &["price", "encode"], 300),
            entry(&api, Cause::OtherCgroup, Blocker::Workload(&xz), &[], 195),
            entry(&api, Cause::IdleCpu, Blocker::Nobody, &[], 100),
            entry(&api, Cause::OtherCgroup, Blocker::Workload(&cron), &[], 5),
            entry(&cron, Cause::IdleCpu, Blocker::Nobody, &[], 499),
            entry(&xz, Cause::IdleCpu, Blocker::Nobody, &[], 2000),
        ];
        let period = Period { end_ns: 60_000_000_000, covered_ns: 59, ..Period::default() };
        let reports = json!(by_cgroup(&entries, period, Duration::from_nanos(500)));
        assert_eq!((&reports[0]["cgroup"], reports.get(2)), (&"/job".into(), None));
        let expected = json!({
            "time": "1970-01-01T00:01:00.000Z", "since": "1970-01-01T00:00:00.000Z",
            "cgroup": "/api", "pod": "shop/api", "delay_ns": 1000, "covered_ns": 59, "estimated_ns": 0,
            "causes_ns": { "other_cgroup": 900, "idle_cpu": 100 },
            "blockers": [{
                "cause": "other_cgroup", "blocker": "task", "blocker_cgroup": "/job",
                "blocker_pod": "jobs/backup", "blocker_comm": "xz",
                "delay_ns": 895, "share": 0.895, "samples": 20, "common_function": "encode",
                "functions": [
                    { "function": "find", "delay_ns": 400, "samples": 10 },
                    { "function": "price", "delay_ns": 300, "samples": 10 },
                ],
            }, {
                "cause": "idle_cpu", "blocker": "none", "blocker_cgroup": null,
                "blocker_pod": null, "blocker_comm": null,
                "delay_ns": 100, "share": 0.1, "samples": 0, "common_function": null, "functions": [],
            }],
            "other_blockers_ns": 5,
        });
        assert_eq!(reports[1], expected);
    }
}
