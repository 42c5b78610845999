//! Remembers the sleeps within open calls, and names those of the one that turns out slow.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use runlag_capture::calls::Running;
use runlag_capture::{calls, host};
use runlag_incident::{Sleep, TaskInfo, Waker};
use runlag_sched::Task;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::services::incidents::{Processes, ProgramKey, RawStack, labels};

/// Past these, sleeps still count towards their call's time asleep, but have no stack.
const MAX_SLEEPS: usize = 1 << 20;
const MAX_SITES: usize = 1 << 14;
const MAX_FILES: usize = 32;
const MAX_LISTED: usize = 8;
const MAPPINGS_MAX_AGE: Duration = Duration::from_millis(200);

/// Where a thread slept, and who woke it from where.
#[derive(PartialEq, Eq, Hash)]
struct SleepSite {
    stack: (Vec<u64>, Vec<u64>),
    waker: (u32, u32, [u8; 16], u32),
    waker_stack: (Vec<u64>, Vec<u64>),
}

type TimedSleep = (Range<u64>, Rc<SleepSite>);

pub struct SleepLog {
    pid: u32,
    by_thread: FxHashMap<u64, VecDeque<TimedSleep>>,
    len: usize,
    sites: FxHashSet<Rc<SleepSite>>,
    processes: Processes,
    /// What the process ran when it was last read.
    program: Option<ProgramKey>,
    mappings_read_at: Instant,
}

impl SleepLog {
    pub fn new(pid: u32) -> Self {
        let (by_thread, len, sites) = Default::default();
        let processes = Processes::new();
        let program = processes.programs.read(pid, pid).map(|program| {
            let starts = program.process.files().take(MAX_FILES).map(|file| file.span.start);
            processes.programs.keep_open(&program, &starts.collect::<Vec<_>>());
            program.key
        });
        Self { pid, by_thread, len, sites, processes, program, mappings_read_at: Instant::now() }
    }

    pub fn add(&mut self, sleep: &calls::Sleep) {
        if self.len >= MAX_SLEEPS || self.sites.len() >= MAX_SITES {
            self.evict_short_sleeps();
        }
        let frames = |frames: &[u64]| frames.iter().copied().take_while(|&it| it != 0).collect();
        let Running { tid, pid, comm, cpu } = sleep.waker;
        let site = SleepSite {
            stack: (frames(&sleep.kernel), frames(&sleep.user)),
            waker: (tid, pid, comm, cpu as u32),
            waker_stack: (frames(&sleep.waker_kernel), frames(&sleep.waker_user)),
        };
        let site = self.sites.get(&site).cloned().unwrap_or_else(|| self.intern(site));
        let sleeps = self.by_thread.entry(sleep.tid).or_default();
        let over = sleeps.partition_point(|(span, _)| span.start < sleep.call_start);
        sleeps.drain(..over);
        sleeps.push_back((sleep.start..sleep.end, site));
        self.len = self.len + 1 - over;
    }

    /// The process may end with the slow call, so its files are opened now.
    fn intern(&mut self, site: SleepSite) -> Rc<SleepSite> {
        if self.mappings_read_at.elapsed() > MAPPINGS_MAX_AGE {
            self.read_target();
            self.mappings_read_at = Instant::now();
        }
        if let Some(program) = self.program.and_then(|key| self.processes.programs.get(key)) {
            self.processes.programs.keep_open(&program, &site.stack.1);
        }
        let site = Rc::new(site);
        self.sites.insert(site.clone());
        site
    }

    fn read_target(&mut self) {
        if let Some(program) = self.processes.programs.read(self.pid, self.pid) {
            self.program = Some(program.key);
        }
    }

    /// Forgets the shorter sleeps, until half of the room is free.
    fn evict_short_sleeps(&mut self) {
        let mut min_ns = 1000_u64;
        loop {
            self.sites.retain(|site| Rc::strong_count(site) > 1);
            if self.len <= MAX_SLEEPS / 2 && self.sites.len() <= MAX_SITES / 2 {
                return;
            }
            min_ns = min_ns.saturating_mul(4);
            self.by_thread.retain(|_, sleeps| {
                sleeps.retain(|(span, _)| span.end - span.start > min_ns);
                !sleeps.is_empty()
            });
            self.len = self.by_thread.values().map(VecDeque::len).sum();
        }
    }

    /// A thread's sleeps during a call, summed by stack and waker.
    pub fn longest(&mut self, thread: &Running, call: Range<u64>) -> Vec<Sleep> {
        let mut by_site = FxHashMap::<_, (u64, u64)>::default();
        let sleeps = self.by_thread.remove(&thread.tid.into()).unwrap_or_default();
        for (span, site) in sleeps.into_iter().filter(|(span, _)| call.contains(&span.start)) {
            let (count, time) = by_site.entry(site).or_default();
            (*count, *time) = (*count + 1, *time + (span.end - span.start));
        }
        let sites: Vec<_> = by_site.keys().map(Rc::as_ref).collect();
        let names = self.names(&sites, thread.pid, call.start);
        let mut summed = FxHashMap::<_, Sleep>::default();
        for ((site, &(count, time)), names) in by_site.iter().zip(names.as_chunks().0) {
            let sleep = describe(site, names);
            let waker = sleep.waker.as_ref().map(|waker| waker.task.tid);
            let sum = summed.entry((sleep.frames.clone(), waker, sleep.interrupt.clone()));
            let sum = sum.or_insert(sleep);
            (sum.count, sum.asleep_ns) = (sum.count + count, sum.asleep_ns + time);
        }
        let mut summed: Vec<_> = summed.into_values().collect();
        summed.sort_by_key(|sleep| std::cmp::Reverse(sleep.asleep_ns));
        summed.truncate(MAX_LISTED);
        summed
    }

    /// Four stacks for each site: the sleeper's in the kernel and outside it, and then the waker's.
    fn names(&mut self, sites: &[&SleepSite], host_pid: u32, since: u64) -> Vec<Vec<String>> {
        self.read_target();
        let is_visible = host::pid_namespace() == host::HOST_PID_NAMESPACE;
        let mut programs = FxHashMap::from_iter([(host_pid, self.program)]);
        let mut stacks = Vec::new();
        for site in sites {
            let pid = site.waker.1;
            if is_visible && !programs.contains_key(&pid) {
                programs.insert(pid, self.processes.programs.read(pid, pid).map(|it| it.key));
            }
            let waker = programs.get(&pid).copied().flatten();
            for (program, (kernel, user)) in
                [(self.program, &site.stack), (waker, &site.waker_stack)]
            {
                stacks.push(RawStack { program, time: since, kernel, user: &[] });
                stacks.push(RawStack { program, time: since, kernel: &[], user });
            }
        }
        let mut names: Vec<_> =
            self.processes.symbolize(&stacks).iter().map(|it| labels(it)).collect();
        for stack in &mut names {
            stack.retain(|name| name != "[uprobes]");
        }
        names
    }
}

fn describe(
    site: &SleepSite,
    [kernel, user, waker_kernel, waker_user]: &[Vec<String>; 4],
) -> Sleep {
    let mut sleep =
        Sleep { frames: [outside_scheduler(kernel), user].concat(), ..Sleep::default() };
    let (tid, pid, comm, cpu) = site.waker;
    let kernel = outside_scheduler(waker_kernel);
    // The task that an interrupt came upon has nothing to do with the wakeup.
    let interrupt = kernel.iter().position(|name| is_interrupt(name));
    if tid == 0 || interrupt.is_some() {
        let is_timer = kernel.iter().any(|name| name.contains("timer"));
        sleep.interrupt = Some(if is_timer { "a timer" } else { "an interrupt" }.into());
        sleep.waker_frames = kernel[..interrupt.map_or(kernel.len(), |at| at + 1)].into();
    } else {
        sleep.waker =
            Some(Waker { task: TaskInfo::new(&Task::new(tid, Some(pid), &comm), None), cpu });
        sleep.waker_frames = [kernel, waker_user].concat();
    }
    sleep
}

/// Without the frames that every switch, wakeup or system call has.
fn outside_scheduler(frames: &[String]) -> &[String] {
    let starts = |name: &str, prefixes: &[&str]| prefixes.iter().any(|it| name.starts_with(it));
    let hook = ["bpf_", "__bpf_", "__traceiter", "__schedule", "try_to_wake_up", "[kernel]"];
    let entry = ["entry_SYSCALL", "do_syscall_", "x64_sys_call", "el0", "do_el0", "invoke_syscall"];
    let first = frames.iter().take_while(|name| *name == "schedule" || starts(name, &hook)).count();
    let outer = frames[first..].iter().rev().take_while(|name| starts(name, &entry)).count();
    &frames[first..frames.len() - outer]
}

fn is_interrupt(function: &str) -> bool {
    let marks =
        ["sysvec_", "common_interrupt", "softirq", "handle_irq_event", "hrtimer_run_queues"];
    marks.iter().any(|mark| function.contains(mark))
}
