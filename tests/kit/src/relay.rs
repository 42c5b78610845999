//! Thousands of threads in hundreds of cgroups that wake one another in a ring, on one CPU.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use anyhow::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::thread::futex;

use crate::cgroup::Cgroup;
use crate::workload::{Process, named};

pub struct Relay {
    /// One per thread, and a last one for whoever starts a round.
    wakeups: &'static [AtomicU32],
    _teams: Vec<(Process, Cgroup)>,
}

impl Relay {
    pub fn start(parent: &Cgroup, cgroups: usize, threads_each: usize) -> Result<Self> {
        let count = cgroups * threads_each + 1;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new, zeroed mapping of that many words, which is never unmapped.
        let wakeups: &[AtomicU32] = unsafe {
            let memory = mmap_anonymous(std::ptr::null_mut(), count * 4, access, MapFlags::SHARED)?;
            std::slice::from_raw_parts(memory.cast(), count)
        };
        let team = |number: usize| {
            let home = parent.child(format!("team-{number}"))?;
            let mut team = named("runner").on(1).within(&home).spawn(|| {
                // Neighbours in the ring are in different cgroups.
                for index in (number..count - 1).step_by(cgroups) {
                    let run = move || loop {
                        receive(&wakeups[index]);
                        pass(&wakeups[index + 1]);
                    };
                    std::thread::Builder::new().stack_size(32 << 10).spawn(run).expect("no thread");
                }
            })?;
            team.wait_for_work()?;
            Ok((team, home))
        };
        Ok(Self { wakeups, _teams: (0..cgroups).map(team).collect::<Result<_>>()? })
    }

    /// Nanoseconds per wakeup and switch, in each round after one to warm up.
    pub fn rounds(&self, count: usize) -> Result<Vec<f64>> {
        let round = |_| {
            let start = Instant::now();
            pass(&self.wakeups[0]);
            receive(&self.wakeups[self.wakeups.len() - 1]);
            start.elapsed().as_nanos() as f64 / self.wakeups.len() as f64
        };
        Ok((0..=count).map(round).skip(1).collect())
    }
}

fn pass(wakeup: &AtomicU32) {
    wakeup.store(1, Ordering::Release);
    let _ = futex::wake(wakeup, futex::Flags::empty(), 1);
}

fn receive(wakeup: &AtomicU32) {
    while wakeup.swap(0, Ordering::Acquire) == 0 {
        let _ = futex::wait(wakeup, futex::Flags::empty(), 0, None);
    }
}
