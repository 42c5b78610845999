//! What a part of the delay is filed under.

use runlag_layout::Cause;
use serde::{Deserialize, Serialize};

/// `W` is a [`Workload`](crate::Workload), or its number in a profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Account<W> {
    pub victim: W,
    /// A recording has no cgroups, and so tells few causes.
    #[serde(with = "cause_code")]
    pub cause: Option<Cause>,
    pub blocker: Blocker<W>,
    /// The cgroup whose CPU quota was used up.
    pub quota: Option<W>,
}

/// Who had the CPU or, under a quota, who spent it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Blocker<W> {
    /// The cause is no task, as when the CPU was idle.
    Nobody,
    Workload(W),
    /// Several, each too small for the history to keep apart.
    Minor,
    Unknown,
}

impl<W> Account<W> {
    pub fn map<V>(self, mut convert: impl FnMut(W) -> V) -> Account<V> {
        Account {
            victim: convert(self.victim),
            cause: self.cause,
            blocker: match self.blocker {
                Blocker::Nobody => Blocker::Nobody,
                Blocker::Workload(workload) => Blocker::Workload(convert(workload)),
                Blocker::Minor => Blocker::Minor,
                Blocker::Unknown => Blocker::Unknown,
            },
            quota: self.quota.map(convert),
        }
    }
}

impl<W> Blocker<W> {
    pub fn workload(&self) -> Option<&W> {
        match self {
            Self::Workload(workload) => Some(workload),
            Self::Nobody | Self::Minor | Self::Unknown => None,
        }
    }
}

/// A cause is stored as its place in [`Cause::ALL`], so new ones go at the end of that.
mod cause_code {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(cause: &Option<Cause>, out: S) -> Result<S::Ok, S::Error> {
        cause.map(|cause| cause as u8).serialize(out)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Option<Cause>, D::Error> {
        let code = Option::<u8>::deserialize(input)?;
        Ok(code.and_then(|code| Cause::ALL.get(usize::from(code)).copied()))
    }
}
