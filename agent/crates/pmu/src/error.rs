use std::io;

/// Text from users is escaped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no trace hardware: the kernel has no {0} in /sys/bus/event_source/devices (Intel PT needs \
         an Intel CPU, CoreSight its drivers and firmware tables; virtual machines seldom have either)"
    )]
    NoHardware(String),
    #[error("cannot read {0}")]
    Sysfs(String),
    #[error("{0}")]
    Term(String),
    #[error("address filter: {0}")]
    Filter(String),
    #[error("the trace hardware is in use by another program, such as perf")]
    Busy,
    #[error("cannot trace per thread: {0}")]
    PerThread(&'static str),
    #[error("no process has id {0}")]
    NoProcess(u32),
    #[error("none of the selected CPUs is online and has a trace unit")]
    NoCpu,
    #[error(
        "the kernel cannot convert trace timestamps to its own time, because its clock source is not the CPU's \
         counter; this is usual in virtual machines"
    )]
    NoClock,
    #[error(
        "the driver would not start tracing on CPU {0}: another program has the sink, or the \
         hardware lacks one of the event's terms"
    )]
    Refused(u32),
    #[error(
        "CPU {0} cannot trace while hardware virtualization (VMX) is on; stop the virtual machines \
         and unload kvm_intel"
    )]
    Vmx(u32),
    #[error(
        "the CoreSight sink took {0} CPUs and refused the next: a sink has trace ids for at most \
         111, and each needs memory and a path to it; select fewer CPUs, or a smaller buffer"
    )]
    SinkFull(usize),
    #[error("cannot {action}: {error}{hint}")]
    Kernel { action: &'static str, error: io::Error, hint: &'static str },
}

impl Error {
    pub(crate) fn kernel(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |error| {
            let hint = match error.raw_os_error() {
                Some(libc::EBUSY) => return Self::Busy,
                Some(libc::EACCES | libc::EPERM) => {
                    "; run as root, or with CAP_PERFMON, CAP_IPC_LOCK and CAP_SYS_PTRACE and \
                     kernel.perf_event_paranoid at 2 or less"
                }
                Some(libc::ENOMEM) => {
                    "; try a smaller buffer, and on Arm check that the CPU has a path to a sink"
                }
                Some(libc::EMFILE) => "; each thread takes a descriptor per CPU, so try a cgroup",
                _ => "",
            };
            Self::Kernel { action, error, hint }
        }
    }
}
