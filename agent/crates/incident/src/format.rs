//! The JSON of an incident, in stored files, on the agent's socket and in `--json` output.
//!
//! Stored incidents must open in every later version, so fields are only ever added, with defaults.
//! Both kinds of incident have all fields but `call` and, where it adds nothing, `blocker_groups`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::SystemTime;

use runlag_capture::{Cause, Causes};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{
    Blocker, CallDetails, DelayDetails, FunctionSource, Incident, IncidentKind, Migration, Quota,
    TaskInfo, Waker,
};

/// What stands in the place of a slow call's cause.
pub const SLOW_CALL: &str = "slow_call";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Json<'a> {
    id: Option<Cow<'a, str>>,
    #[serde(with = "humantime_serde")]
    time: Option<SystemTime>,
    time_ns: u64,
    #[serde(flatten)]
    task: Cow<'a, TaskInfo>,
    group: Option<Cow<'a, str>>,
    cpu: u32,
    delay_ns: u64,
    is_ongoing: bool,
    is_end_unknown: bool,
    is_background: bool,
    /// Causes are text here, so that one from a later version does not make a file unreadable.
    cause: Option<Cow<'a, str>>,
    causes_ns: Option<BTreeMap<Cow<'a, str>, u64>>,
    quota: Option<Cow<'a, Quota>>,
    waker: Option<Cow<'a, Waker>>,
    migrations: Cow<'a, [Migration]>,
    blockers: Cow<'a, [Blocker]>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    blocker_groups: Cow<'a, [Blocker]>,
    other_blockers_ns: u64,
    idle_ns: u64,
    unknown_ns: u64,
    functions_from: Option<FunctionSource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    call: Option<Cow<'a, CallDetails>>,
}

impl Incident {
    /// The `cause` of its JSON.
    pub fn cause_name(&self) -> Option<&'static str> {
        match &self.kind {
            IncidentKind::Delay(delay) => delay.cause.map(Cause::name),
            IncidentKind::SlowCall(_) => Some(SLOW_CALL),
        }
    }
}

impl Serialize for Incident {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut json = Json {
            id: self.id.as_deref().map(Cow::Borrowed),
            time: self.time,
            time_ns: self.time_ns,
            task: Cow::Borrowed(&self.task),
            group: self.group.as_deref().map(Cow::Borrowed),
            cpu: self.cpu,
            delay_ns: self.duration_ns,
            cause: self.cause_name().map(Cow::Borrowed),
            blockers: Cow::Borrowed(&self.blockers),
            blocker_groups: Cow::Borrowed(&self.blocker_groups),
            other_blockers_ns: self.other_blockers_ns,
            idle_ns: self.idle_ns,
            unknown_ns: self.unknown_ns,
            functions_from: self.functions_from,
            ..Json::default()
        };
        match &self.kind {
            IncidentKind::SlowCall(call) => json.call = Some(Cow::Borrowed(call)),
            IncidentKind::Delay(delay) => {
                json.is_ongoing = delay.is_ongoing;
                json.is_end_unknown = delay.is_end_unknown;
                json.is_background = delay.is_background;
                json.causes_ns = delay
                    .causes
                    .map(|causes| Cause::ALL.map(|it| (it.name().into(), causes[it])).into());
                json.quota = delay.quota.as_ref().map(Cow::Borrowed);
                json.waker = delay.waker.as_ref().map(Cow::Borrowed);
                json.migrations = Cow::Borrowed(&delay.migrations);
            }
        }
        json.serialize(out)
    }
}

impl<'de> Deserialize<'de> for Incident {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let json = Json::deserialize(from)?;
        let kind = match json.call {
            Some(call) => IncidentKind::SlowCall(call.into_owned()),
            None => IncidentKind::Delay(DelayDetails {
                is_ongoing: json.is_ongoing,
                is_end_unknown: json.is_end_unknown,
                is_background: json.is_background,
                cause: json.cause.as_deref().and_then(Cause::named),
                causes: json.causes_ns.map(|times| {
                    Causes(Cause::ALL.map(|cause| times.get(cause.name()).copied().unwrap_or(0)))
                }),
                quota: json.quota.map(Cow::into_owned),
                waker: json.waker.map(Cow::into_owned),
                migrations: json.migrations.into_owned(),
            }),
        };
        Ok(Self {
            id: json.id.map(Cow::into_owned),
            time: json.time,
            time_ns: json.time_ns,
            task: json.task.into_owned(),
            group: json.group.map(Cow::into_owned),
            cpu: json.cpu,
            duration_ns: json.delay_ns,
            blockers: json.blockers.into_owned(),
            blocker_groups: json.blocker_groups.into_owned(),
            other_blockers_ns: json.other_blockers_ns,
            idle_ns: json.idle_ns,
            unknown_ns: json.unknown_ns,
            functions_from: json.functions_from,
            kind,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_call_has_the_fields_of_a_delay_and_reads_back() {
        let call = CallDetails { function: "serve".into(), ..CallDetails::default() };
        let incident =
            Incident { duration_ns: 7, kind: IncidentKind::SlowCall(call), ..Incident::default() };
        let json = serde_json::to_value(&incident).unwrap();
        assert_eq!((&json["cause"], &json["delay_ns"]), (&"slow_call".into(), &7.into()));
        assert_eq!(json["is_ongoing"], false);
        assert_eq!(serde_json::from_value::<Incident>(json).unwrap(), incident);
    }

    #[test]
    fn a_cause_from_a_later_version_is_unknown_and_no_error() {
        let json = r#"{"cause":"later","causes_ns":{"later":9,"throttled":2}}"#;
        let incident: Incident = serde_json::from_str(json).unwrap();
        let delay = incident.delay().unwrap();
        assert_eq!((delay.cause, delay.causes.unwrap()[Cause::Throttled]), (None, 2));
    }
}
