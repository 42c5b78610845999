use std::io;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "tracing the scheduler needs privileges that this process lacks ({0}); run it as root, \
         or give it CAP_BPF and CAP_PERFMON"
    )]
    Privileges(String),

    #[error(
        "the kernel refused eBPF despite this process's capabilities ({0}); they must be held in \
         the host's user namespace, seccomp and lockdown must allow bpf(2), and Linux 5.10 takes \
         CAP_SYS_RESOURCE or an unlimited `ulimit -l`"
    )]
    Refused(String),

    #[error(
        "cannot read the kernel's BTF from /sys/kernel/btf/vmlinux ({0}); use a kernel built with \
         CONFIG_DEBUG_INFO_BTF=y, and in a container mount /sys"
    )]
    NoBtf(String),

    #[error(
        "this kernel has no {0}; runlag needs Linux 5.10 or later, with SMP, cgroups and \
         CONFIG_BPF_EVENTS"
    )]
    KernelLacks(String),

    #[error("cannot read {path} ({error}); mount /proc and /sys")]
    Host { path: &'static str, error: io::Error },

    #[error(
        "cannot sample stacks, which needs kernel.perf_event_paranoid of 2 or less, or CAP_SYS_ADMIN"
    )]
    Sampler(#[source] Cause),

    #[error(
        "cannot set a uprobe, which needs CONFIG_UPROBE_EVENTS and on most kernels CAP_SYS_ADMIN"
    )]
    Uprobe(#[source] Cause),

    #[error("{0}")]
    Settings(String),

    #[error("cannot {action}")]
    Bpf { action: String, source: Cause },
}

/// Names the step that failed, and recognises a refusal among its causes.
pub(crate) trait During<T> {
    fn during(self, action: &str) -> Result<T, Error>;
}

impl<T, E: Into<Cause>> During<T> for Result<T, E> {
    fn during(self, action: &str) -> Result<T, Error> {
        self.map_err(|error| {
            let source: Cause = error.into();
            let first: &dyn std::error::Error = &*source;
            let errno = std::iter::successors(Some(first), |cause| cause.source())
                .find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
            match errno {
                Some(errno @ (libc::EPERM | libc::ENOSYS)) => Error::Refused(format!(
                    "cannot {action}: {}",
                    io::Error::from_raw_os_error(errno)
                )),
                _ => Error::Bpf { action: action.to_owned(), source },
            }
        })
    }
}
