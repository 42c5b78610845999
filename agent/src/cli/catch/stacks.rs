//! Unwinds and names the stacks of sleeps and of their wakers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use runlag_capture::{StackCopy, host, until_zero};
use runlag_symbols::{Unwinder, UserStack};
use rustc_hash::FxHashMap;

use crate::services::incidents::{Processes, Program, UnwoundStack, labels, unwind_copy};

const MAX_FILES: usize = 32;
const MAX_PROCESSES: usize = 256;
/// Of the copies whose sleeps have not ended.
const MAX_WAITING: usize = 1 << 16;
const MAPPINGS_MAX_AGE: Duration = Duration::from_millis(200);
/// Stands for the target's pid.
const TARGET: u32 = 0;

#[derive(PartialEq, Eq, Hash)]
pub struct Stack {
    pid: u32,
    kernel: Vec<u64>,
    user: UserStack,
}

pub struct SleepStacks {
    target: u32,
    /// Whether our pids are the host's, so that wakers can be found.
    sees_host: bool,
    processes: Processes,
    /// What each process ran when it was last read, and when that was.
    programs: FxHashMap<u32, (Option<Arc<Program>>, Instant)>,
    unwinder: Unwinder,
    /// By time and instruction pointer.
    waiting: FxHashMap<(u64, u64), UserStack>,
}

impl SleepStacks {
    pub fn new(target: u32) -> Self {
        let (programs, unwinder, waiting) = Default::default();
        let sees_host = host::pid_namespace() == host::HOST_PID_NAMESPACE;
        let processes = Processes::new(Arc::default());
        let mut stacks = Self { target, sees_host, processes, programs, unwinder, waiting };
        // The process may end with the slow call, so its files are opened now.
        if let Some(program) = stacks.program(TARGET, 0) {
            let starts = program.process.files().take(MAX_FILES).map(|file| file.span.start);
            stacks.processes.sampler.programs.keep_open(&program, &Vec::from_iter(starts));
        }
        stacks
    }

    /// One that has exited keeps what it had.
    fn program(&mut self, pid: u32, pc: u64) -> Option<Arc<Program>> {
        if pid != TARGET && !self.sees_host {
            return None;
        }
        if self.programs.len() >= MAX_PROCESSES && !self.programs.contains_key(&pid) {
            self.programs.retain(|&pid, _| pid == TARGET);
        }
        let local_pid = if pid == TARGET { self.target } else { pid };
        let read = || self.processes.sampler.programs.read(local_pid, local_pid);
        let (program, read_at) =
            self.programs.entry(pid).or_insert_with(|| (read(), Instant::now()));
        let is_known = program.as_ref().is_some_and(|it| it.process.mapping_at(pc).is_some());
        if read_at.elapsed() > MAPPINGS_MAX_AGE / if is_known { 1 } else { 10 } {
            (*program, *read_at) = (read().or(program.take()), Instant::now());
        }
        program.clone()
    }

    pub fn add(&mut self, copy: &StackCopy) {
        let Some(&pc) = copy.user.first() else { return };
        if self.waiting.len() == MAX_WAITING {
            self.waiting.clear();
        }
        let program = self.program(copy.pid, pc);
        let space = self.processes.sampler.programs.space(program.as_deref(), copy.time);
        self.waiting.insert((copy.time, pc), unwind_copy(&mut self.unwinder, copy, &space));
    }

    /// From its copy if that has come, and otherwise from its frame pointers. `pid` is 0 for the sleeper.
    pub fn take(&mut self, pid: u32, time: u64, kernel: &[u64], user: &[u64]) -> Stack {
        let user = until_zero(user);
        let unwind = |&pc: &u64| {
            self.waiting.remove(&(time, pc)).unwrap_or_else(|| {
                let program = self.program(pid, pc);
                let space = self.processes.sampler.programs.space(program.as_deref(), time);
                self.unwinder.check_chain(user, &space)
            })
        };
        let user = user.first().map(unwind).unwrap_or_default();
        Stack { pid, kernel: until_zero(kernel).into(), user }
    }

    /// Each one's functions in the kernel and outside it. `host_pid` is the target's.
    pub fn names<'a>(
        &mut self,
        stacks: impl Iterator<Item = &'a Stack>,
        host_pid: u32,
        since: u64,
    ) -> Vec<[Vec<String>; 2]> {
        let mut unwound = Vec::new();
        for Stack { pid, kernel, user } in stacks {
            let pid = if *pid == host_pid { TARGET } else { *pid };
            let program = user.addresses.first().and_then(|&pc| self.program(pid, pc));
            unwound.push(UnwoundStack {
                program,
                kernel: kernel.clone(),
                user: user.clone(),
                python: None,
            });
        }
        let named = self.processes.symbolize(&Vec::from_iter(unwound.iter().map(|it| (it, since))));
        let halves = named.iter().map(|it| it.frames.split_at(it.kernel_frames));
        let mut names = Vec::from_iter(halves.map(|(kernel, user)| [labels(kernel), labels(user)]));
        for [_, user] in &mut names {
            user.retain(|name| name != "[uprobes]");
        }
        names
    }
}
