//! Why tracing cannot start, and what to do about it.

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
         the host's user namespace, seccomp must allow bpf(2), and Linux 5.10 takes \
         CAP_SYS_RESOURCE or an unlimited `ulimit -l`"
    )]
    Refused(String),

    #[error(
        "a security module, usually SELinux, denied eBPF to this process ({0}); find the denial \
         with `ausearch -m avc`, and allow the classes bpf and perf_event, or run a container as \
         the SELinux type spc_t"
    )]
    Denied(String),

    #[error(
        "the kernel is in lockdown=confidentiality, which forbids eBPF to read the scheduler's \
         data; boot with lockdown=integrity, under which runlag works"
    )]
    LockedDown,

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
        "cannot sample stacks, which needs kernel.perf_event_paranoid of 2 or less or CAP_SYS_ADMIN, \
         and under SELinux the class perf_event"
    )]
    Sampler(#[source] Cause),

    #[error(
        "cannot set a uprobe, which needs CONFIG_UPROBE_EVENTS and on most kernels CAP_SYS_ADMIN, \
         and under SELinux the class perf_event"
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
            if matches!(source.downcast_ref(), Some(Error::LockedDown)) {
                return Error::LockedDown;
            }
            let first: &dyn std::error::Error = &*source;
            let errno = std::iter::successors(Some(first), |cause| cause.source())
                .find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
            let detail =
                |errno| format!("cannot {action}: {}", io::Error::from_raw_os_error(errno));
            match errno {
                Some(errno @ (libc::EPERM | libc::ENOSYS)) => Error::Refused(detail(errno)),
                Some(errno @ libc::EACCES) => Error::Denied(detail(errno)),
                _ => Error::Bpf { action: action.to_owned(), source },
            }
        })
    }
}

/// The cause of a failed load. The verifier's log runs to megabytes, and says why in its last lines.
pub(crate) fn load_failure(error: io::Error, log: &str) -> Cause {
    let log = log.trim_end();
    let tail = log.rmatch_indices('\n').nth(15).map(|(start, _)| &log[start + 1..]);
    // Lockdown withdraws these helpers. Its own file is no guide, since containers do not see it.
    let is_withdrawn = |line: &str| {
        line.contains("bpf_probe_read")
            && (line.contains("unknown func") || line.contains("cannot use helper"))
    };
    if tail.unwrap_or(log).lines().any(is_withdrawn) {
        return Error::LockedDown.into();
    }
    // The verifier answers EACCES as SELinux does, but only the verifier writes a log.
    if tail.is_some() || !log.is_empty() && error.raw_os_error() == Some(libc::EACCES) {
        return format!("the verifier rejected it:\n{}", tail.unwrap_or(log)).into();
    }
    error.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_load_is_put_down_to_the_verifier_a_security_module_or_lockdown() {
        let error = |errno, log| {
            let cause = load_failure(io::Error::from_raw_os_error(errno), log);
            Err::<(), _>(cause).during("load it").unwrap_err()
        };
        assert!(matches!(error(libc::EACCES, ""), Error::Denied(_)));
        assert!(matches!(error(libc::EPERM, ""), Error::Refused(_)));
        let bad_access = "1: (85) call bpf_probe_read_kernel#113\nR1 invalid mem access";
        assert!(matches!(error(libc::EACCES, bad_access), Error::Bpf { .. }));
        // As Linux 5.10 and 6.12 put it.
        for log in [
            "unknown func bpf_probe_read_kernel#113",
            "program of this type cannot use helper bpf_probe_read_kernel#113",
        ] {
            assert!(matches!(error(libc::EINVAL, log), Error::LockedDown));
        }
    }
}
