//! As much of an incident as it takes to choose it. A day's history has too many to read whole.

use std::borrow::Cow;
use std::time::SystemTime;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::Incident;

/// Borrows its text from the file unless that has escapes, which `Option<Cow>` alone never would.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The fields of [`Incident`] that have these names.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct IncidentHeader<'a> {
    #[serde(with = "humantime_serde")]
    pub time: Option<SystemTime>,
    pub tid: u32,
    pub pid: Option<u32>,
    #[serde(borrow)]
    pub comm: Option<Text<'a>>,
    pub cgroup: Option<Text<'a>>,
    pub pod: Option<Text<'a>>,
    pub group: Option<Text<'a>>,
    pub cpu: u32,
    pub delay_ns: u64,
    pub is_background: bool,
    pub call: Option<IgnoredAny>,
}

pub fn text<'a>(field: &'a Option<Text>) -> Option<&'a str> {
    field.as_ref().map(|text| &*text.0)
}

impl<'a> From<&'a Incident> for IncidentHeader<'a> {
    fn from(incident: &'a Incident) -> Self {
        let Incident { time, cpu, duration_ns: delay_ns, ref task, ref group, .. } = *incident;
        let is_background = incident.is_background();
        let [comm, cgroup, pod, group] = [&task.comm, &task.cgroup, &task.pod, group]
            .map(|field| field.as_deref().map(|text| Text(text.into())));
        let (tid, pid, call) = (task.tid, task.pid, incident.is_slow_call().then_some(IgnoredAny));
        Self { time, tid, pid, comm, cgroup, pod, group, cpu, delay_ns, is_background, call }
    }
}
