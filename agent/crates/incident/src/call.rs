//! What `catch` measures of a slow call.

use serde::{Deserialize, Serialize};

use crate::{Stack, Waker};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallDetails {
    pub function: String,
    pub file: String,
    pub limit_ns: u64,
    /// These four add up to the duration.
    pub on_cpu_ns: u64,
    pub waiting_ns: u64,
    pub asleep_ns: u64,
    /// Next to a switch that the kernel did not report, or all of a call that changed threads.
    pub unknown_ns: u64,
    /// Longest first.
    pub sleeps: Vec<Sleep>,
    /// Where the stack sampler met the thread on a CPU.
    pub stacks: Vec<Stack>,
    /// How many stack samples those rest on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    /// From hardware trace.
    pub tree: Option<Tree>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tree {
    /// Shorter calls may be left out.
    pub shortest_ns: u64,
    /// The trace covers the call without a gap.
    pub is_whole: bool,
    /// Each before its callees, and longest first.
    pub branches: Vec<Branch>,
}

/// The calls of one function that were reached by the same path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Branch {
    pub function: String,
    pub depth: u32,
    pub count: u64,
    pub duration_ns: u64,
}

/// The sleeps with one stack and one waker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sleep {
    pub asleep_ns: u64,
    pub count: u64,
    /// Innermost first.
    pub frames: Vec<String>,
    /// Either this or `interrupt` is known.
    pub waker: Option<Waker>,
    pub interrupt: Option<String>,
    pub waker_frames: Vec<String>,
}
