//! The flags that select tasks.

use std::ffi::OsString;
use std::time::Duration;

use runlag_api::Selection;
use runlag_host::PodPattern;
use runlag_sched::NumberList;

#[derive(Clone, clap::Args)]
pub struct SelectionArgs {
    /// Only these processes, as this pid namespace or the recording numbers them
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only these threads
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    tid: Vec<u32>,
    /// Only threads of this name, or of a pattern such as 'worker-*'; may be repeated
    #[arg(long, value_name = "NAME")]
    comm: Vec<OsString>,
    /// Only this cgroup and those below it, such as /batch or '/batch/job-*'; may be repeated
    #[arg(long, value_name = "PATH")]
    cgroup: Vec<OsString>,
    /// Only this systemd unit, such as redis or 'docker-*.scope'; may be repeated
    #[arg(long, value_name = "UNIT")]
    unit: Vec<OsString>,
    /// Only this Kubernetes pod, such as shop/api-0 or 'shop/api-*'; may be repeated
    #[arg(long, value_name = "NAMESPACE/NAME")]
    pod: Vec<PodPattern>,
    /// Only these CPUs, such as 0,4-7
    #[arg(short = 'C', long, value_name = "LIST")]
    cpu: Option<NumberList>,
    /// Only rows whose scheduling delay is at least this, such as 500us
    #[arg(long, value_name = "DUR", value_parser = humantime::parse_duration)]
    min_delay: Option<Duration>,
}

impl From<SelectionArgs> for Selection {
    fn from(args: SelectionArgs) -> Self {
        let SelectionArgs { pid, tid, comm, cgroup, unit, pod, cpu, min_delay } = args;
        Self { pid, tid, comm, cgroup, unit, pod, pod_uids: Vec::new(), cpu, min_delay }
    }
}
