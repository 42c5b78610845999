//! Facts about this host that decide how the programs are loaded.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use perf_event_open_sys::{bindings, perf_event_open};
use rustix::thread::CapabilitySet;
use rustix::time::{ClockId, clock_gettime};

use crate::Error;
use crate::error::During;

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

/// The inode of the initial pid namespace, which the kernel fixes.
pub const HOST_PID_NAMESPACE: u32 = 0xEFFF_FFFC;

fn read(path: &'static str) -> Result<String, Error> {
    let bytes = fs::read(path).map_err(|error| Error::Host { path, error })?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn check_privileges() -> Result<(), Error> {
    let held = rustix::thread::capabilities(None).during("read capabilities")?.effective;
    let missing: Vec<_> =
        [(CapabilitySet::BPF, "CAP_BPF"), (CapabilitySet::PERFMON, "CAP_PERFMON")]
            .into_iter()
            .filter(|&(needed, _)| !held.intersects(needed | CapabilitySet::SYS_ADMIN))
            .map(|(_, name)| name)
            .collect();
    if missing.is_empty() { Ok(()) } else { Err(Error::Privileges(missing.join(", "))) }
}

/// Fails if perf events are banned for this process.
///
/// It asks for one on no task and no CPU, which the kernel rejects only after the bans. Closing a
/// real one waits for RCU on PREEMPT_RT, which a busy task can hold up for ever.
pub fn try_perf_event() -> io::Result<()> {
    let mut attr = bindings::perf_event_attr {
        type_: bindings::PERF_TYPE_SOFTWARE,
        size: size_of::<bindings::perf_event_attr>() as u32,
        config: bindings::PERF_COUNT_SW_DUMMY.into(),
        ..Default::default()
    };
    attr.set_exclude_kernel(1);
    // SAFETY: `attr` is as long as its `size` says.
    unsafe { perf_event_open(&mut attr, -1, -1, -1, 0) };
    let error = io::Error::last_os_error();
    if error.kind() == io::ErrorKind::InvalidInput { Ok(()) } else { Err(error) }
}

/// The setting `kernel.perf_event_paranoid`.
pub fn perf_event_paranoid() -> Option<i32> {
    read("/proc/sys/kernel/perf_event_paranoid").ok()?.trim().parse().ok()
}

pub fn check_btf() -> Result<(), Error> {
    fs::File::open(BTF_PATH).map(drop).map_err(|error| Error::NoBtf(error.to_string()))
}

/// One more than the highest CPU number of each kind; numbers can be sparse.
#[derive(Clone, Copy, Debug)]
pub struct Cpus {
    pub present: u32,
    pub possible: u32,
}

impl Cpus {
    pub fn read() -> Result<Self, Error> {
        let count = |path| {
            let list = read(path)?;
            let last = list.trim().rsplit([',', '-']).next().unwrap_or_default();
            let invalid = |error| Error::Host { path, error: io::Error::other(error) };
            Ok::<_, Error>(last.parse::<u32>().map_err(invalid)? + 1)
        };
        Ok(Self {
            present: count("/sys/devices/system/cpu/present")?,
            possible: count("/sys/devices/system/cpu/possible")?,
        })
    }

    /// The CPUs that get a ring and cgroup counters. Some hypervisors declare hundreds that never
    /// come, so there is room for the host to double, by up to 64 CPUs, and no more.
    pub fn recorded(self) -> u32 {
        self.possible.min(self.present + self.present.min(64))
    }
}

/// The cgroup v1 hierarchy that holds the cpu controller, or 0 where cgroup v2 applies.
pub fn cpu_hierarchy() -> Result<u32, Error> {
    let memberships = read("/proc/self/cgroup")?;
    let hierarchy = memberships.lines().find_map(|line| {
        let mut fields = line.split(':');
        let (id, controllers) = (fields.next()?, fields.next()?);
        if controllers.split(',').any(|name| name == "cpu") { id.parse().ok() } else { None }
    });
    Ok(hierarchy.unwrap_or(0))
}

/// How many tasks are running or queued on the whole host, with the caller and without the throttled.
pub fn runnable_tasks() -> Option<u32> {
    read("/proc/loadavg").ok()?.split([' ', '/']).nth(3)?.parse().ok()
}

/// The inode of this process's pid namespace.
pub fn pid_namespace() -> u32 {
    fs::metadata("/proc/self/ns/pid").map_or(HOST_PID_NAMESPACE, |link| link.ino() as u32)
}

/// The process at the other end of a Unix socket.
pub struct Peer {
    /// `None` if it is outside this pid namespace.
    pub pid: Option<u32>,
    pub uid: u32,
}

/// rustix has this too, but with a type that cannot hold the pid 0 of another namespace's process.
pub fn peer_of(socket: &impl AsRawFd) -> io::Result<Peer> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (pointer, mut size) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes to `peer`.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            pointer,
            &mut size,
        )
    };
    if status != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Peer { pid: (peer.pid > 0).then_some(peer.pid as u32), uid: peer.uid })
}

/// Gives the kernel back the freed memory that glibc's allocator would keep.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The time on the events' clock.
pub fn now() -> u64 {
    static CLOCK: std::sync::LazyLock<Clock> = std::sync::LazyLock::new(Clock::new);
    CLOCK.now()
}

/// The host's `CLOCK_MONOTONIC`, which eBPF reads whatever our time namespace is.
pub(crate) struct Clock {
    namespace_offset: i64,
}

impl Clock {
    pub fn new() -> Self {
        let offsets = read("/proc/self/timens_offsets").unwrap_or_default();
        let offset = offsets.lines().find_map(|line| {
            let mut fields = line.strip_prefix("monotonic")?.split_whitespace();
            let mut number = || fields.next()?.parse::<i64>().ok();
            Some(number()? * 1_000_000_000 + number()?)
        });
        Self { namespace_offset: offset.unwrap_or(0) }
    }

    pub fn now(&self) -> u64 {
        let time = clock_gettime(ClockId::Monotonic);
        (time.tv_sec * 1_000_000_000 + time.tv_nsec - self.namespace_offset) as u64
    }
}
