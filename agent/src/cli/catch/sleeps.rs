//! Remembers the sleeps within open calls, and names those of the one that turns out slow.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use runlag_capture::calls::{self, Running};
use runlag_incident::{Sleep, TaskInfo, Waker};
use runlag_sched::Task;
use rustc_hash::{FxHashMap, FxHashSet};

use super::stacks::{SleepStacks, Stack};

/// Past these, sleeps still count towards their call's time asleep, but have no stack.
const MAX_SLEEPS: usize = 1 << 20;
const MAX_SITES: usize = 1 << 14;
const MAX_LISTED: usize = 8;

/// Where a thread slept, and who woke it from where.
#[derive(PartialEq, Eq, Hash)]
struct SleepSite {
    stack: Stack,
    waker: (u32, u32, [u8; 16], u32),
    waker_stack: Stack,
}

type TimedSleep = (Range<u64>, Rc<SleepSite>);

pub struct SleepLog {
    by_thread: FxHashMap<u64, VecDeque<TimedSleep>>,
    len: usize,
    sites: FxHashSet<Rc<SleepSite>>,
    pub stacks: SleepStacks,
}

impl SleepLog {
    pub fn new(pid: u32) -> Self {
        let (by_thread, len, sites) = Default::default();
        Self { by_thread, len, sites, stacks: SleepStacks::new(pid) }
    }

    pub fn add(&mut self, sleep: &calls::Sleep) {
        if self.len >= MAX_SLEEPS || self.sites.len() >= MAX_SITES {
            self.evict_short_sleeps();
        }
        let Running { tid, pid, comm, cpu } = sleep.waker;
        let site = SleepSite {
            stack: self.stacks.take(0, sleep.start, &sleep.kernel, &sleep.user),
            waker: (tid, pid, comm, cpu as u32),
            waker_stack: self.stacks.take(pid, sleep.end, &sleep.waker_kernel, &sleep.waker_user),
        };
        let site = self.sites.get(&site).cloned().unwrap_or_else(|| self.intern(site));
        let sleeps = self.by_thread.entry(sleep.tid).or_default();
        let over = sleeps.partition_point(|(span, _)| span.start < sleep.call_start);
        sleeps.drain(..over);
        sleeps.push_back((sleep.start..sleep.end, site));
        self.len = self.len + 1 - over;
    }

    fn intern(&mut self, site: SleepSite) -> Rc<SleepSite> {
        let site = Rc::new(site);
        self.sites.insert(site.clone());
        site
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
        let stacks = by_site.keys().flat_map(|site| [&site.stack, &site.waker_stack]);
        let names = self.stacks.names(stacks, thread.pid, call.start);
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
}

fn describe(
    site: &SleepSite,
    [[kernel, user], [waker_kernel, waker_user]]: &[[Vec<String>; 2]; 2],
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
