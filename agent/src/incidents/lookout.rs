//! The agent's thread that takes the kernel's notices.
//!
//! A hog often ends a delay by exiting, so its mappings are read while it is still busy. That cannot
//! wait for the investigator, which may be reading a symbol table or writing to a slow disk.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use runlag_capture::{NotableDelay, Notice};

use super::Desk;
use super::quota::Budgets;

/// The investigator gets a batch at least this often, be it empty.
pub const TICK: Duration = Duration::from_millis(500);
/// However many notices come, the thread wakes no more often than this.
pub const PAUSE: Duration = Duration::from_millis(20);
/// The batches that may wait for the investigator. Further notices wait in the kernel.
pub const BACKLOG: usize = 256;

pub fn run(desk: &Desk, investigator: &SyncSender<Vec<NotableDelay>>) {
    let mut budget = Budgets::for_hogs(Instant::now());
    loop {
        let is_last = desk.is_stopping.load(Relaxed);
        let notices = desk.capture.notices(if is_last { Duration::ZERO } else { TICK });
        let pause = if notices.is_empty() { Duration::ZERO } else { PAUSE };
        let mut delays = Vec::new();
        for notice in notices {
            match notice {
                Notice::Delay(delay) => delays.push(delay),
                Notice::Busy { pid, address } => {
                    _ = budget.attempt(|| keep_files(desk, pid, address))
                }
            }
        }
        if investigator.send(delays).is_err() || is_last {
            return;
        }
        std::thread::sleep(pause);
    }
}

fn keep_files(desk: &Desk, pid: u32, address: u64) {
    if let Some(local_pid) = desk.capture.local_id(pid)
        && let Some(program) = desk.programs.read(pid, local_pid)
    {
        desk.programs.keep_open(&program, &[address]);
    }
}
