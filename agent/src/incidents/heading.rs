//! As much of a story as it takes to choose it. A day's history has too many to read whole.

use std::borrow::Cow;
use std::time::SystemTime;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::story::Story;

/// Borrows its text from the file unless that has escapes, which `Option<Cow>` alone never would.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The fields of [`Story`] that have these names.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Heading<'a> {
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

impl<'a> From<&'a Story> for Heading<'a> {
    fn from(story: &'a Story) -> Self {
        let Story { time, cpu, delay_ns, is_background, ref task, ref group, .. } = *story;
        let [comm, cgroup, pod, group] = [&task.comm, &task.cgroup, &task.pod, group]
            .map(|field| field.as_deref().map(|text| Text(text.into())));
        let (tid, pid, call) = (task.tid, task.pid, story.call.as_ref().map(|_| IgnoredAny));
        Self { time, tid, pid, comm, cgroup, pod, group, cpu, delay_ns, is_background, call }
    }
}
