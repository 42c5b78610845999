//! `--json`: an object for each row.

use std::io::{self, Write};

use runlag_blame::{Blocker, By, Period, Row};
use serde::Serialize;

#[derive(Serialize)]
struct Line<'a> {
    cgroup: Option<&'a str>,
    pod: Option<&'a str>,
    cause: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    quota_cgroup: Option<&'a str>,
    /// Why a row names no blocker, or `task` if it names one.
    blocker: &'static str,
    blocker_cgroup: Option<&'a str>,
    blocker_pod: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    blocker_comm: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function: Option<Option<&'a str>>,
    delay_ns: u64,
    share: f64,
    samples: u64,
    #[serde(flatten)]
    period: Period,
}

pub fn blocker_kind<W>(blocker: &Blocker<W>) -> &'static str {
    match blocker {
        Blocker::Workload(_) => "task",
        Blocker::Nobody => "none",
        Blocker::Minor => "minor",
        Blocker::Unknown => "unknown",
    }
}

pub fn write(out: &mut impl Write, rows: &[Row], by: By, period: Period) -> io::Result<()> {
    let total_ns: u64 = rows.iter().map(|row| row.delay_ns).sum();
    for row in rows {
        let blocker = row.blocker.workload();
        let line = Line {
            cgroup: row.victim.cgroup.as_deref(),
            pod: row.victim.pod.as_deref(),
            cause: row.cause.map(|cause| cause.name()),
            quota_cgroup: row.quota.and_then(|quota| quota.cgroup.as_deref()),
            blocker: blocker_kind(&row.blocker),
            blocker_cgroup: blocker.and_then(|it| it.cgroup.as_deref()),
            blocker_pod: blocker.and_then(|it| it.pod.as_deref()),
            blocker_comm: (by >= By::Comm).then(|| blocker?.comm.as_deref()),
            function: (by == By::Function).then_some(row.function),
            delay_ns: row.delay_ns,
            share: row.delay_ns as f64 / total_ns.max(1) as f64,
            samples: row.samples,
            period,
        };
        serde_json::to_writer(&mut *out, &line)?;
        writeln!(out)?;
    }
    Ok(())
}
