//! Processes that put the scheduler through known paces.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::thread::CpuSet;

use crate::agent::eventually;
use crate::cgroup::Cgroup;

/// Where and how a task runs.
#[derive(Clone, Copy, Default)]
pub struct Placement<'a> {
    name: &'a [u8],
    cpu: Option<usize>,
    fifo: Option<i32>,
    cgroup: Option<&'a Cgroup>,
}

pub fn named(name: &(impl AsRef<[u8]> + ?Sized)) -> Placement<'_> {
    Placement { name: name.as_ref(), ..Placement::default() }
}

impl<'a> Placement<'a> {
    pub fn on(self, cpu: usize) -> Self {
        Self { cpu: Some(cpu), ..self }
    }

    pub fn real_time(self, priority: i32) -> Self {
        Self { fifo: Some(priority), ..self }
    }

    pub fn within(self, cgroup: &'a Cgroup) -> Self {
        Self { cgroup: Some(cgroup), ..self }
    }

    /// Applies to the calling thread; a cgroup applies to its whole process.
    pub fn take(&self) -> io::Result<()> {
        self.cgroup.map(Cgroup::enter).transpose()?;
        rustix::thread::set_name(&CString::new(self.name)?)?;
        if let Some(sched_priority) = self.fifo {
            let parameters = libc::sched_param { sched_priority };
            // SAFETY: the parameters outlive the call.
            if unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &parameters) } != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        self.cpu.map_or(Ok(()), pin)
    }

    /// Forks a process that takes this placement, does `work`, and then sleeps until it is dropped.
    pub fn spawn(self, work: impl FnOnce()) -> Result<Process> {
        let (mut progress, mut report) = io::pipe()?;
        // SAFETY: glibc keeps its allocator usable in the child, which takes no other lock of the
        // parent's threads and never returns.
        let Some(pid) = Pid::from_raw(unsafe { libc::fork() }.max(0)) else {
            let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
            let work = std::panic::AssertUnwindSafe(|| {
                self.take()?;
                report.write_all(b"placed")?;
                work();
                report.write_all(b"worked")
            });
            if let Ok(Ok(())) = std::panic::catch_unwind(work) {
                loop {
                    std::thread::park();
                }
            }
            // SAFETY: ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(1) }
        };
        drop(report);
        progress.read_exact(&mut [0; 6]).context("the workload could not take its placement")?;
        Ok(Process { pid, progress })
    }

    /// Runs a program with this placement. It gives itself its name.
    pub fn run(self, command: &mut Command) -> Result<Process> {
        self.spawn(|| {
            let error = command.exec();
            panic!("cannot run {command:?}: {error}");
        })
    }

    /// The figure that `work` gives when a process of its own does it with this placement.
    pub fn measure(self, work: impl FnOnce() -> f64) -> Result<f64> {
        let (mut result, mut report) = io::pipe()?;
        let mut process =
            self.spawn(|| report.write_all(&work().to_ne_bytes()).expect("no parent"))?;
        process.wait_for_work()?;
        let mut figure = [0; 8];
        result.read_exact(&mut figure)?;
        Ok(f64::from_ne_bytes(figure))
    }
}

pub fn pin(cpu: usize) -> io::Result<()> {
    set_cpu(None, cpu)
}

pub(crate) fn set_cpu(task: Option<Pid>, cpu: usize) -> io::Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu);
    Ok(rustix::thread::sched_setaffinity(task, &cpus)?)
}

pub struct Process {
    pid: Pid,
    progress: PipeReader,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid() as u32
    }

    pub fn wait_for_work(&mut self) -> Result<()> {
        self.progress.read_exact(&mut [0; 6]).context("the workload failed")
    }

    /// Waits until the work is done and the process is asleep, so that its counts stand still.
    pub fn finish(&mut self) -> Result<()> {
        self.wait_for_work()?;
        let mut last = None;
        eventually("the workload to sleep", || {
            std::thread::sleep(Duration::from_millis(10));
            let now = Some(self.schedstat(2)?);
            Ok((std::mem::replace(&mut last, now) == now && self.status("State")?.starts_with('S'))
                .then_some(()))
        })
    }

    /// Returns once it has had this much more CPU time.
    pub fn run_for(&self, more: Duration) -> Result<()> {
        let wanted = self.kernel_run()? + more.as_nanos() as u64;
        eventually("the workload to run", || Ok((self.kernel_run()? >= wanted).then_some(())))
    }

    pub fn move_to(&self, cpu: usize) -> io::Result<()> {
        set_cpu(Some(self.pid), cpu)
    }

    pub fn set_nice(&self, nice: i32) -> Result<()> {
        Ok(rustix::process::setpriority_process(Some(self.pid), nice)?)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(self.pid, signal)?)
    }

    /// The kernel's own total of the main thread's time on a CPU, in nanoseconds.
    pub fn kernel_run(&self) -> Result<u64> {
        self.schedstat(0)
    }

    /// The same for its delays.
    pub fn kernel_delay(&self) -> Result<u64> {
        self.schedstat(1)
    }

    fn schedstat(&self, field: usize) -> Result<u64> {
        let fields = fs::read_to_string(format!("/proc/{}/schedstat", self.pid()))?;
        Ok(fields.split_whitespace().nth(field).context("short schedstat")?.parse()?)
    }

    pub fn status(&self, key: &str) -> Result<String> {
        let status = fs::read(format!("/proc/{}/status", self.pid()))?;
        let status = String::from_utf8_lossy(&status);
        let value = status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        Ok(value.with_context(|| format!("no {key} in status"))?.trim().to_owned())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill_process(self.pid, Signal::KILL);
        let _ = waitpid(Some(self.pid), WaitOptions::empty());
    }
}

/// Repeats `step` for so long.
pub fn keep_on(duration: Duration, mut step: impl FnMut()) {
    let start = Instant::now();
    while start.elapsed() < duration {
        step();
    }
}

pub fn spin(duration: Duration) {
    keep_on(duration, || (0..1000).for_each(|round| _ = std::hint::black_box(round)));
}

/// Longer than any test, and yet an end in case one is killed.
pub const ENDLESS: Duration = Duration::from_secs(600);

pub fn spin_on() {
    spin(ENDLESS);
}

pub fn nap_on() {
    keep_on(ENDLESS, || std::thread::sleep(Duration::from_millis(2)));
}

/// One end of a pair of pipes over which two tasks wake each other in turn.
pub struct PingPong(PipeReader, PipeWriter);

impl PingPong {
    pub fn pair() -> io::Result<(Self, Self)> {
        let (there, back) = (io::pipe()?, io::pipe()?);
        Ok((Self(back.0, there.1), Self(there.0, back.1)))
    }

    /// Wakes the other end, and sleeps until it answers.
    pub fn ping(&mut self) {
        self.1.write_all(&[0]).and_then(|()| self.0.read_exact(&mut [0])).expect("no answer");
    }

    /// Answers until the other end is closed.
    pub fn answer(&mut self) {
        while self.0.read_exact(&mut [0]).and_then(|()| self.1.write_all(&[0])).is_ok() {}
    }
}

/// Runs `work` with a new thread that answers its pings, and that is placed as `partner` says.
pub fn ping_pong<T>(partner: Placement, work: impl FnOnce(&mut PingPong) -> T) -> T {
    let (mut near, mut far) = PingPong::pair().expect("no pipes");
    std::thread::scope(|scope| {
        scope.spawn(move || partner.take().map(|()| far.answer()));
        let outcome = work(&mut near);
        drop(near);
        outcome
    })
}

/// Gives the kernel's page merger this many bytes to scan, for as long as the process lives.
pub fn offer_for_merging(bytes: usize) -> io::Result<()> {
    let memory = Vec::from_iter(0..bytes as u64 / 8).leak();
    let start = memory.as_mut_ptr().map_addr(|address| address.next_multiple_of(1 << 16));
    // SAFETY: the range lies inside the leaked memory, whose contents the advice leaves as they are.
    Ok(unsafe { rustix::mm::madvise(start.cast(), bytes / 2, rustix::mm::Advice::LinuxMergeable) }?)
}

/// The kernel's count of all switches since boot.
pub fn kernel_switches() -> Result<u64> {
    let stat = fs::read_to_string("/proc/stat")?;
    Ok(stat.lines().find_map(|line| line.strip_prefix("ctxt ")).context("no ctxt")?.parse()?)
}

/// Now, on the clock of runlag's events.
pub fn monotonic_ns() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Puts the calling thread under `SCHED_IDLE`.
pub fn run_last() -> io::Result<()> {
    set_policy(libc::SCHED_IDLE as u32, Duration::ZERO, Duration::ZERO)
}

/// Puts the calling thread under `SCHED_DEADLINE`.
pub fn run_by_deadline(runtime: Duration, period: Duration) -> io::Result<()> {
    set_policy(libc::SCHED_DEADLINE as u32, runtime, period)
}

fn set_policy(policy: u32, runtime: Duration, period: Duration) -> io::Result<()> {
    let (runtime, period) = (runtime.as_nanos() as u64, period.as_nanos() as u64);
    // `struct sched_attr`: size and policy, flags, nice and priority, runtime, deadline, period.
    let attributes = [48 | u64::from(policy) << 32, 0, 0, runtime, period, period];
    // SAFETY: the attributes are as long as they say, and outlive the call.
    if unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
