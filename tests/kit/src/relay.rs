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
    /// One per thread, and a last one for whoever starts a lap.
    batons: &'static [AtomicU32],
    _teams: Vec<(Process, Cgroup)>,
}

impl Relay {
    pub fn start(parent: &Cgroup, cgroups: usize, threads_each: usize) -> Result<Self> {
        let count = cgroups * threads_each + 1;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new, zeroed mapping of that many words, which is never unmapped.
        let batons: &[AtomicU32] = unsafe {
            let memory = mmap_anonymous(std::ptr::null_mut(), count * 4, access, MapFlags::SHARED)?;
            std::slice::from_raw_parts(memory.cast(), count)
        };
        let team = |number: usize| {
            let home = parent.child(format!("team-{number}"))?;
            let mut team = named("runner").on(1).within(&home).spawn(|| {
                // Neighbours in the ring are in different cgroups.
                for place in (number..count - 1).step_by(cgroups) {
                    let run = move || loop {
                        receive(&batons[place]);
                        pass(&batons[place + 1]);
                    };
                    std::thread::Builder::new().stack_size(32 << 10).spawn(run).expect("no thread");
                }
            })?;
            team.wait_for_work()?;
            Ok((team, home))
        };
        Ok(Self { batons, _teams: (0..cgroups).map(team).collect::<Result<_>>()? })
    }

    /// Nanoseconds per wakeup and switch, in each lap after one to warm up.
    pub fn laps(&self, count: usize) -> Result<Vec<f64>> {
        let lap = |_| {
            let start = Instant::now();
            pass(&self.batons[0]);
            receive(&self.batons[self.batons.len() - 1]);
            start.elapsed().as_nanos() as f64 / self.batons.len() as f64
        };
        Ok((0..=count).map(lap).skip(1).collect())
    }
}

fn pass(baton: &AtomicU32) {
    baton.store(1, Ordering::Release);
    let _ = futex::wake(baton, futex::Flags::empty(), 1);
}

fn receive(baton: &AtomicU32) {
    while baton.swap(0, Ordering::Acquire) == 0 {
        let _ = futex::wait(baton, futex::Flags::empty(), 0, None);
    }
}
