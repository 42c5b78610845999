//! The agent's thread that takes the kernel's notices.
//!
//! A blocker often ends a delay by exiting, so its mappings are read while it is still busy. That
//! cannot wait for the writer thread, which may be reading a symbol table or writing to a slow disk.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use runlag_capture::{NotableDelay, Notice};

use super::IncidentService;
use super::budgets::Budgets;

/// The writer thread gets a batch at least this often, be it empty.
pub const TICK: Duration = Duration::from_millis(500);
/// However many notices come, the thread wakes no more often than this.
pub const PAUSE: Duration = Duration::from_millis(20);
/// The batches that may wait for the writer thread. Further notices wait in the kernel.
pub const BACKLOG: usize = 256;

pub fn run(service: &IncidentService, writer: &SyncSender<Vec<NotableDelay>>) {
    let mut budget = Budgets::for_busy_processes(Instant::now());
    loop {
        let is_last = service.is_stopping.load(Relaxed);
        let notices = service.capture.notices(if is_last { Duration::ZERO } else { TICK });
        let pause = if notices.is_empty() { Duration::ZERO } else { PAUSE };
        let mut delays = Vec::new();
        for notice in notices {
            match notice {
                Notice::Delay(delay) => delays.push(delay),
                Notice::Busy { pid, address } => {
                    _ = budget.attempt(|| keep_files(service, pid, address))
                }
            }
        }
        if writer.send(delays).is_err() || is_last {
            return;
        }
        std::thread::sleep(pause);
    }
}

fn keep_files(service: &IncidentService, pid: u32, address: u64) {
    let programs = &service.sampler.programs;
    if let Some(local_pid) = service.capture.local_id(pid)
        && let Some(program) = programs.read(pid, local_pid)
    {
        programs.keep_open(&program, &[address]);
        service.sampler.runtimes.prepare(&program, programs, &service.capture);
    }
}
