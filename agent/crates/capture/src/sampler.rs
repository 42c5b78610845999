//! The stack sampler: a timer on each CPU, and the rings that it fills.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use aya::programs::PerfEvent;
use runlag_layout::{MAX_STACK_BYTES, ProgramId, SAMPLES_PER_CPU, SamplerState};
use runlag_sync::lock;

use crate::copies::{self, StackCopy, until_zero};
use crate::error::During;
use crate::isolation::IsolatedCpus;
use crate::programs::{program, shortened};
use crate::timer::Timer;
use crate::{Capture, Error};

/// Stacks are copied for this long after a delay.
pub const NEARBY_NS: u64 = SamplerState::NEARBY_NS;

/// Where a task was at one tick of the timer. Frames are innermost first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StackSample {
    pub time: u64,
    pub cpu: u32,
    pub tid: u32,
    pub pid: u32,
    pub program: ProgramId,
    /// Empty if the task was in user space.
    pub kernel: Vec<u64>,
    /// As the kernel followed frame pointers, so any but the first may be wrong.
    pub user: Vec<u64>,
}

#[derive(Default)]
pub(crate) struct Timers {
    pub by_cpu: BTreeMap<u32, Timer>,
    has_missed_a_cpu: bool,
    isolated: Vec<u32>,
}

impl Capture {
    /// Samples each online CPU that is not isolated so many times a second. Call it again to follow
    /// CPU hot-plug and changes of isolation. It gives the CPUs that are sampled.
    pub fn sample_stacks(&self, hertz: u32) -> Result<Vec<u32>, Error> {
        let online =
            aya::util::online_cpus().map_err(|(path, error)| Error::Host { path, error })?;
        let isolated = IsolatedCpus::read();
        let (isolated, mut wanted): (Vec<_>, Vec<_>) =
            online.into_iter().partition(|&cpu| isolated.contains(cpu));
        let mut timers = lock(&self.timers);
        if timers.isolated != isolated && !isolated.is_empty() {
            log::info!("CPUs {isolated:?} are isolated, so stacks are not sampled there");
        }
        timers.isolated = isolated;
        // The others stay, as the privilege to open them again may have been given up.
        timers.by_cpu.retain(|cpu, _| wanted.contains(cpu));
        wanted.retain(|cpu| !timers.by_cpu.contains_key(cpu));
        if wanted.is_empty() {
            return Ok(timers.by_cpu.keys().copied().collect());
        }
        let mut programs = lock(&self.programs);
        let sampler = program::<PerfEvent>(&mut programs, "sample_stacks")?;
        if sampler.fd().is_err() {
            sampler.load().map_err(shortened).during("load the stack sampler")?;
        }
        for cpu in wanted {
            let program = sampler.fd().during("find the stack sampler")?.as_fd();
            match Timer::start(program, cpu, 1_000_000_000 / u64::from(hertz)) {
                Ok(timer) => drop(timers.by_cpu.insert(cpu, timer)),
                Err(error) if timers.by_cpu.is_empty() => return Err(Error::Sampler(error.into())),
                Err(_) if timers.has_missed_a_cpu => {}
                Err(error) => {
                    log::warn!("cannot sample stacks on CPU {cpu} ({error}); a restart may help");
                    timers.has_missed_a_cpu = true;
                }
            }
        }
        Ok(timers.by_cpu.keys().copied().collect())
    }

    /// Gives `read` the oldest copy of a sampled stack, and says whether there was one. Only those
    /// are copied that were taken during or just after a delay, or under a quota.
    pub fn read_copy(&self, read: impl FnOnce(&StackCopy)) -> bool {
        copies::read_next(&mut lock(&self.copies), &mut lock(&self.python_frames), read).is_some()
    }

    /// From now on, the copies of `program`'s samples come with their Python frames.
    pub fn sample_python(&self, program: ProgramId, python: runlag_layout::PythonProgram) {
        crate::python::register(&mut lock(&self.programs), program, python);
    }

    /// It can be polled for copies.
    pub fn copies_fd(&self) -> BorrowedFd<'_> {
        self.copies_fd.as_fd()
    }

    /// The shortest time in which the copies can fill half of their ring.
    pub fn time_to_fill_copies(&self, hertz: u32) -> Duration {
        let per_second = MAX_STACK_BYTES as f64 * f64::from(self.sizes.cpus.present * hertz.max(1));
        Duration::from_secs_f64(f64::from(self.sizes.copy_bytes / 2) / per_second)
    }

    /// What the plan of memory leaves for each CPU's records of mappings.
    pub fn mapping_ring_bytes(&self) -> usize {
        self.sizes.mapping_ring_bytes as usize
    }

    /// The samples of one CPU in a span of time, in no order.
    pub fn stack_samples(&self, cpu: u32, span: RangeInclusive<u64>) -> Vec<StackSample> {
        let first = (cpu * SAMPLES_PER_CPU) as usize;
        if first >= self.samples.len() {
            return Vec::new();
        }
        let time = |index| self.samples.word(index, 0).load(Ordering::Acquire);
        let taken = self.samples.get(first).taken;
        let newest_first = (0..SAMPLES_PER_CPU.min(taken))
            .map(|age| first + (taken.wrapping_sub(age) % SAMPLES_PER_CPU) as usize);
        // A time of zero marks a sample that is being written.
        let entries = newest_first.take_while(|&index| !(1..*span.start()).contains(&time(index)));
        let read = |index| {
            let before = time(index);
            if before == 0 || !span.contains(&before) {
                return None;
            }
            let sample = self.samples.get(index);
            fence(Ordering::Acquire);
            let (kernel, user) =
                (until_zero(&sample.kernel).into(), until_zero(&sample.user).into());
            let (tid, pid, program) = (sample.tid, sample.pid, sample.program);
            (time(index) == before).then_some(StackSample {
                time: before,
                cpu,
                tid,
                pid,
                program,
                kernel,
                user,
            })
        };
        entries.filter_map(read).collect()
    }
}
