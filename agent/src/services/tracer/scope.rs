//! Decides what the hardware must trace to serve some requests.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use runlag_api::Selection;
use runlag_api::hardware_trace::TraceRequest;
use runlag_host::cgroup::without_mount;
use runlag_pmu::{Scope, Setup, online_cpus};

const DEFAULT_BUFFER: u64 = 4 << 20;

/// The narrowest scope that the kernel has for the selection.
fn scope(request: &TraceRequest) -> Scope {
    let Selection { pid, tid, cgroup, .. } = &request.selection;
    match (&pid[..], &tid[..], &cgroup[..]) {
        ([], [], [cgroup]) if !runlag_text::is_pattern(cgroup.as_bytes()) => {
            let path = OsStr::from_bytes(without_mount(cgroup.as_bytes()));
            Scope::cgroup(path.as_ref()).unwrap_or_default()
        }
        ([], [], _) => Scope::Host,
        ([], tids, _) => {
            let owner = |&tid| runlag_host::read_task(tid).and_then(|it| it.pid).unwrap_or(tid);
            Scope::Processes(tids.iter().map(owner).collect())
        }
        (pids, ..) => Scope::Processes(pids.to_vec()),
    }
}

/// What covers all of `requests`, with the first one's hardware settings.
pub fn setup(requests: &[&TraceRequest]) -> Setup {
    let scope =
        requests.iter().map(|request| scope(request)).reduce(|one, other| match (one, other) {
            (Scope::Processes(one), Scope::Processes(other)) => {
                Scope::Processes([one, other].concat())
            }
            (one, other) if one == other => one,
            _ => Scope::Host,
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
    let aux_bytes = hardware.buffer_bytes.unwrap_or(DEFAULT_BUFFER) as usize;
    Setup { scope, cpus, filter: hardware.filter.unwrap_or_default(), aux_bytes, overwrites: false }
}
