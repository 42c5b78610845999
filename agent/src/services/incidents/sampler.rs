//! Runs the stack sampler, and unwinds the stacks that it copies while their processes' files can
//! still be opened. The copies go no further than this file and the unwinder.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use runlag_capture::{Capture, StackCopy, StackSample, host};
use runlag_pmu::{MappingRecord, MappingRecords, raise_descriptor_limit};
use runlag_symbols::{
    AddressSpace, Arch, Pacer, PythonCalls, Registers, Snapshot, Unwinder, UserStack,
};
use runlag_sync::lock;
use rustix::event::{PollFd, PollFlags, poll};

use super::programs::{Program, ProgramKey, Programs};
use super::runtimes::Runtimes;
use crate::support::token_bucket::TokenBucket;

/// The share of each CPU's time that unwinding may take, the most in cores, and what can be saved up.
const SHARE_PER_CPU: f64 = 0.005;
const MAX_SHARE: f64 = 0.3;
const BURST_SECONDS: f64 = 2.0;
/// Of the stacks that have been unwound, and of the mappings that only they keep.
const MAX_KEPT_BYTES: usize = 16 << 20;
/// As long as the sampler's own rings last at the default rate.
const LIFE_NS: u64 = 11_000_000_000;
const IDLE_TICK: Duration = Duration::from_millis(500);
const MIN_PAUSE: Duration = Duration::from_millis(2);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// Addresses are innermost first.
pub struct UnwoundStack {
    pub program: Option<Arc<Program>>,
    pub kernel: Vec<u64>,
    pub user: UserStack,
    pub python: Option<PythonCalls>,
}

/// How many of the samples that were taken during delays ended each way.
#[derive(Default)]
pub struct StackCounts {
    whole: AtomicU64,
    cut: AtomicU64,
    /// There was no room or no time for their copies.
    skipped: AtomicU64,
}

impl StackCounts {
    pub fn by_name(&self) -> [(&'static str, &AtomicU64); 3] {
        [("whole", &self.whole), ("cut", &self.cut), ("skipped", &self.skipped)]
    }
}

#[derive(Default)]
pub struct Sampler {
    pub programs: Programs,
    pub runtimes: Runtimes,
    pub counts: StackCounts,
    hertz: u32,
    /// By CPU. `None` where they could not be opened.
    records: Mutex<BTreeMap<u32, Option<Arc<MappingRecords>>>>,
    reader: Mutex<Reader>,
    is_stopping: AtomicBool,
}

#[derive(Default)]
struct Reader {
    unwinder: Unwinder,
    budget: Option<TokenBucket>,
    /// By time and CPU, with the bytes that each is counted as.
    stacks: VecDeque<((u64, u32), Arc<UnwoundStack>, usize)>,
    bytes: usize,
}

impl Sampler {
    /// `hertz` can be 0.
    pub fn new(hertz: u32) -> Self {
        Self { hertz, ..Self::default() }
    }

    /// Starts sampling. Call it again to follow CPU hot-plug and changes of isolation.
    pub fn follow_cpus(&self, capture: &Capture) -> Result<(), runlag_capture::Error> {
        if self.hertz == 0 {
            return Ok(());
        }
        // Two descriptors for each CPU, and those of sampled programs.
        raise_descriptor_limit();
        let cpus = capture.sample_stacks(self.hertz)?;
        // The records would have other pids than the samples.
        if host::pid_namespace() != host::HOST_PID_NAMESPACE {
            return Ok(());
        }
        let mut records = lock(&self.records);
        records.retain(|cpu, _| cpus.contains(cpu));
        for &cpu in &cpus {
            let has_warned = records.values().any(Option::is_none);
            records.entry(cpu).or_insert_with(|| {
                let opened = MappingRecords::open(cpu, capture.mapping_ring_bytes());
                if let (Err(error), false) = (&opened, has_warned) {
                    log::warn!(
                        "cannot follow new processes on CPU {cpu} ({error}), so those that end within \
                         a tenth of a second may get no functions"
                    );
                }
                opened.ok().map(Arc::new)
            });
        }
        Ok(())
    }

    /// The work of a thread, until [`Self::stop`].
    pub fn run(&self, capture: &Capture) {
        while !self.is_stopping.load(Relaxed) {
            self.wait(capture, true, IDLE_TICK);
            self.catch_up(capture);
            std::thread::sleep(MIN_PAUSE);
            // Each wakeup costs as much as several samples, so they are left to gather.
            self.wait(capture, false, capture.time_to_fill_copies(self.hertz).min(MAX_PAUSE));
        }
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
    }

    /// Runs the sampler of a command that has no agent to ask, for as long as `work` takes.
    pub fn run_during<T>(&self, capture: Option<&Capture>, work: impl FnOnce() -> T) -> T {
        struct Stopper<'a>(&'a Sampler);
        impl Drop for Stopper<'_> {
            fn drop(&mut self) {
                self.0.stop();
            }
        }
        std::thread::scope(|scope| {
            // Without the privilege to sample, delays are explained without functions.
            if let Some(capture) = capture.filter(|capture| self.follow_cpus(capture).is_ok()) {
                scope.spawn(|| self.run(capture));
            }
            let _stopper = Stopper(self);
            work()
        })
    }

    fn all_records(&self) -> Vec<Arc<MappingRecords>> {
        lock(&self.records).values().flatten().cloned().collect()
    }

    /// Ends early when a ring of records is half full.
    fn wait(&self, capture: &Capture, ends_at_a_copy: bool, timeout: Duration) {
        let records = self.all_records();
        let copies = Some(capture.copies_fd()).filter(|_| ends_at_a_copy);
        let rings = records.iter().map(|it| it.as_fd()).chain(copies);
        let mut rings = Vec::from_iter(rings.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let _ = poll(&mut rings, timeout.try_into().ok().as_ref());
    }

    /// Unwinds the stacks that have been copied so far.
    pub fn catch_up(&self, capture: &Capture) {
        let (mut reader, mut pacer, start) = (lock(&self.reader), Pacer::new(), Instant::now());
        let mut budget = reader.budget.take().unwrap_or_else(|| {
            let share = (SHARE_PER_CPU * f64::from(capture.recorded_cpus())).min(MAX_SHARE);
            TokenBucket::new(BURST_SECONDS, share, start)
        });
        let has_time = budget.left(start) > 0.0;
        let mut until = 0;
        budget.charge(|| {
            until = self.read_records(capture);
            let mut is_behind = true;
            while is_behind
                && capture.read_copy(|copy| {
                    self.counts.skipped.fetch_add(copy.lost.into(), Relaxed);
                    is_behind = copy.time < until;
                    if !is_behind {
                        self.read_records(capture);
                    }
                    if has_time {
                        self.unwind(&mut reader, copy, capture);
                    } else {
                        self.counts.skipped.fetch_add(1, Relaxed);
                    }
                })
            {
                pacer.pause_if_due();
            }
        });
        reader.budget = Some(budget);
        reader.forget_before(until.saturating_sub(LIFE_NS));
    }

    /// Gives the time up to which they are complete.
    fn read_records(&self, capture: &Capture) -> u64 {
        let (now, mut history) = (capture.now(), self.programs.history());
        for records in self.all_records() {
            records.take(|record| match record {
                MappingRecord::Change { pid, time, change } => history.add(pid, time, change),
                MappingRecord::Lost { time } => history.lose_until(time.max(now)),
            });
        }
        history.expire(now);
        now
    }

    fn unwind(&self, reader: &mut Reader, copy: &StackCopy, capture: &Capture) {
        let Some(&pc) = copy.user.first() else { return };
        let key = ProgramKey { pid: copy.pid, id: copy.program };
        let program = self.programs.at(key, copy.time, pc, || capture.local_id(copy.pid));
        let space = self.programs.space(program.as_deref(), copy.time);
        let user = unwind_copy(&mut reader.unwinder, copy, &space);
        let count = if user.is_cut { &self.counts.cut } else { &self.counts.whole };
        count.fetch_add(1, Relaxed);
        let python =
            program.as_ref().and_then(|it| self.runtimes.python_calls(copy, it, &self.programs));
        if let (Some(program), None) = (&program, &python) {
            self.runtimes.prepare(program, &self.programs, capture);
        }
        let stack =
            UnwoundStack { program: program.clone(), kernel: copy.kernel.into(), user, python };
        reader.keep((copy.time, copy.cpu), stack);
    }

    /// A sample that was not copied has only those callers that its frame pointers make certain.
    /// `local_pid` is asked for only if the process has to be read.
    pub fn stack(
        &self,
        sample: &StackSample,
        local_pid: impl FnOnce() -> Option<u32>,
    ) -> Arc<UnwoundStack> {
        let mut reader = lock(&self.reader);
        let found = reader.stacks.binary_search_by_key(&(sample.time, sample.cpu), |it| it.0);
        if let Ok(index) = found {
            return reader.stacks[index].1.clone();
        }
        let key = ProgramKey { pid: sample.pid, id: sample.program };
        let program =
            sample.user.first().and_then(|&pc| self.programs.at(key, sample.time, pc, local_pid));
        let space = self.programs.space(program.as_deref(), sample.time);
        let user = reader.unwinder.check_chain(&sample.user, &space);
        Arc::new(UnwoundStack {
            program: program.clone(),
            kernel: sample.kernel.clone(),
            user,
            python: None,
        })
    }
}

pub fn unwind_copy(
    unwinder: &mut Unwinder,
    copy: &StackCopy,
    space: &impl AddressSpace,
) -> UserStack {
    let StackCopy { stack_start, stack, code, .. } = *copy;
    match (Registers::from_pt_regs(Arch::NATIVE, copy.registers), copy.user) {
        (Some(registers), [_, chain @ ..]) => {
            unwinder.unwind(&Snapshot { registers, stack_start, stack, code, chain }, space)
        }
        _ => unwinder.check_chain(copy.user, space),
    }
}

impl Reader {
    fn keep(&mut self, key: (u64, u32), mut stack: UnwoundStack) {
        stack.user.addresses.shrink_to_fit();
        let mut bytes = 160 + 8 * (stack.kernel.len() + stack.user.addresses.len());
        bytes += stack.python.as_ref().map_or(0, PythonCalls::bytes);
        if let Some(program) = stack.program.as_ref().filter(|it| it.is_first_sample()) {
            bytes += program.bytes();
        }
        self.bytes += bytes;
        let place = self.stacks.partition_point(|known| known.0 < key);
        self.stacks.insert(place, (key, Arc::new(stack), bytes));
        self.forget_before(0);
    }

    /// And the oldest of the rest, if they take too much memory.
    fn forget_before(&mut self, time: u64) {
        while let Some(&((oldest, _), _, bytes)) = self.stacks.front()
            && (oldest < time || self.bytes > MAX_KEPT_BYTES)
        {
            self.stacks.pop_front();
            self.bytes -= bytes;
        }
    }
}
