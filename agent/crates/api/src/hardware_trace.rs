//! Requests for hardware trace, and the calls that come back.

use std::time::Duration;

use runlag_pmu::Spec;
use serde::{Deserialize, Serialize};

use crate::Selection;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered once tracing is on. Batches follow, and `None` when the traced processes have ended.
    Calls { request: Box<TraceRequest>, pid_namespace: u32 },
    /// Answered once the agent has let go of the hardware, which it leaves alone until the client goes.
    Reserve,
    /// Answered by the length of a perf.data file, and then that.
    Recent(Duration),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TraceRequest {
    pub selection: Selection,
    /// Patterns of the functions whose calls are wanted.
    pub functions: Vec<String>,
    /// Shorter calls are not.
    pub shortest_ns: u64,
    pub hardware: Hardware,
}

/// How to trace. What is left out is up to the agent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    #[serde(with = "as_text")]
    pub events: Vec<Spec>,
    /// An address filter, in perf's syntax.
    pub filter: Option<String>,
    pub buffer_bytes: Option<u64>,
}

/// A call that was seen whole. Text is escaped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallRow {
    /// When it returned, on the scheduler events' clock.
    pub time_ns: u64,
    pub cpu: u32,
    pub tid: u32,
    pub pid: u32,
    pub comm: Option<String>,
    pub cgroup: Option<String>,
    pub dso: String,
    pub function: String,
    pub duration_ns: u64,
    pub on_cpu_ns: u64,
    pub waiting_ns: Option<u64>,
    pub asleep_ns: Option<u64>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct CallBatch {
    /// In order of return.
    pub calls: Vec<CallRow>,
    /// Wanted calls that a gap or an edge of the trace cut.
    pub cut: u64,
    /// Wanted calls that were dropped because they came too fast for the client.
    pub lost: u64,
    /// Bytes of trace that were decoded, and that were not.
    pub decoded_bytes: u64,
    pub dropped_bytes: u64,
    /// Gaps in the trace.
    pub errors: u64,
    /// What the user should know, each once.
    pub notes: Vec<String>,
    /// Why tracing has ended, if something went wrong.
    pub failure: Option<String>,
    /// The calls that returned before this time have been sent.
    pub until: u64,
}

mod as_text {
    use runlag_pmu::Spec;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(specs: &[Spec], out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(specs.iter().map(Spec::to_string))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Vec<Spec>, D::Error> {
        Vec::<String>::deserialize(from)?
            .iter()
            .map(|it| it.parse().map_err(de::Error::custom))
            .collect()
    }
}
