//! Runs the eBPF programs that look at one task or one CPU on request.

use std::mem::offset_of;

use aya::Ebpf;
use aya::programs::{RawTracePoint, RawTracePointRunOptions, TestRun};
use runlag_layout::{Inspection, TaskReport, TaskSlot};
use rustc_hash::FxHashSet;

use crate::Error;
use crate::error::During;
use crate::mapped::Mapped;
use crate::programs::program;

/// An exit can cut a walk of the kernel's lists short. Each walk adds to what the last one found.
const WALKS: usize = 3;

pub(crate) struct Inspector<'a> {
    programs: &'a mut Ebpf,
    inspection: &'a Mapped<Inspection>,
}

impl<'a> Inspector<'a> {
    pub fn new(programs: &'a mut Ebpf, inspection: &'a Mapped<Inspection>) -> Self {
        Self { programs, inspection }
    }

    /// The task of a slot, with its delay since `ready` unless that is 0.
    pub fn inspect(&mut self, slot: &TaskSlot, ready: u64) -> Result<TaskReport, Error> {
        self.inspection.set_part(0, offset_of!(Inspection, slot), slot);
        self.inspection.set_part(0, offset_of!(Inspection, ready), &ready);
        self.run("inspect_task", None)?;
        Ok(self.inspection.part(0, offset_of!(Inspection, report)))
    }

    /// Has a CPU look which task it is running, in case the hooks did not see that task come.
    pub fn resync(&mut self, cpu: u32) {
        if let Err(error) = self.run("resync_cpu", Some(cpu)) {
            log::debug!("CPU {cpu}: {error}");
        }
    }

    /// Every task on the host that is waiting for a CPU.
    pub fn waiting_tasks(&mut self) -> Result<Vec<TaskReport>, Error> {
        let mut waiting = Vec::new();
        for _ in 0..WALKS {
            if self.walk(&mut waiting)? {
                break;
            }
        }
        Ok(waiting)
    }

    /// Follows the ring of processes from our own. True if it came back to that.
    fn walk(&mut self, waiting: &mut Vec<TaskReport>) -> Result<bool, Error> {
        let mut at = |address| self.inspect(&TaskSlot { address, ..TaskSlot::default() }, 0);
        let mut seen = FxHashSet::default();
        let mut process = at(0)?;
        let first = process.address;
        while !seen.contains(&process.address) {
            let mut thread = process;
            while seen.insert(thread.address) && thread.delay.pid == process.delay.pid {
                if thread.is_waiting != 0 && thread.delay.tid != 0 {
                    waiting.push(thread);
                }
                if thread.next_thread != 0 {
                    thread = at(thread.next_thread)?;
                }
            }
            process = at(process.next_process)?;
        }
        Ok(process.address == first)
    }

    fn run(&mut self, name: &str, cpu: Option<u32>) -> Result<(), Error> {
        let options = RawTracePointRunOptions { cpu, ..RawTracePointRunOptions::new() };
        program::<RawTracePoint>(self.programs, name)?
            .test_run(options)
            .during("look at a task")?;
        Ok(())
    }
}
