//! What someone wants traced, and the calls that they get.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use runlag_pmu::{Scope, Setup, online_cpus};
use serde::{Deserialize, Serialize};

use super::Hardware;
use crate::live::selection::{Selection, without_mount};

const DEFAULT_BUFFER: u64 = 4 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TraceRequest {
    pub selection: Selection,
    /// Patterns of the functions whose calls are wanted.
    pub functions: Vec<String>,
    /// Shorter calls are not.
    pub shortest_ns: u64,
    pub hardware: Hardware,
}

impl TraceRequest {
    /// The narrowest scope that the kernel has for the selection.
    fn scope(&self) -> Scope {
        let Selection { pid, tid, cgroup, .. } = &self.selection;
        match (&pid[..], &tid[..], &cgroup[..]) {
            ([], [], [cgroup]) => {
                let path = OsStr::from_bytes(without_mount(cgroup.as_bytes()));
                Scope::cgroup(path.as_ref()).unwrap_or_default()
            }
            ([], [], _) => Scope::Host,
            ([], tids, _) => {
                let owner =
                    |&tid| crate::sched::flight::look_up(tid).and_then(|it| it.pid).unwrap_or(tid);
                Scope::Processes(tids.iter().map(owner).collect())
            }
            (pids, ..) => Scope::Processes(pids.to_vec()),
        }
    }

    /// What covers all of `requests`, with the first one's hardware settings.
    pub fn setup(requests: &[&Self]) -> Setup {
        let scope = requests.iter().map(|request| request.scope()).reduce(|one, other| {
            match (one, other) {
                (Scope::Processes(one), Scope::Processes(other)) => {
                    Scope::Processes([one, other].concat())
                }
                (one, other) if one == other => one,
                _ => Scope::Host,
            }
        });
        let mut scope = scope.unwrap_or_default();
        if let Scope::Processes(pids) = &mut scope {
            pids.sort_unstable();
            pids.dedup();
        }
        let lists: Option<Vec<_>> =
            requests.iter().map(|request| request.selection.cpu.as_ref()).collect();
        let cpus = lists.map(|lists| {
            Vec::from_iter(
                online_cpus().into_iter().filter(|cpu| lists.iter().any(|it| it.contains(*cpu))),
            )
        });
        let hardware = requests.first().map(|request| request.hardware.clone()).unwrap_or_default();
        let aux_bytes = hardware.hw_trace_buffer.unwrap_or(DEFAULT_BUFFER) as usize;
        Setup {
            scope,
            cpus,
            filter: hardware.hw_trace_filter.unwrap_or_default(),
            aux_bytes,
            overwrites: false,
        }
    }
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
