//! The command that `record` runs. As in perf, it is told to end when recording does.

use std::ffi::OsString;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::path::shown;

pub struct Workload(Option<Child>);

fn failure(command: &Command) -> String {
    format!("cannot run {}", shown(command.get_program().as_ref()))
}

impl Workload {
    pub fn command(words: &[OsString]) -> Option<Command> {
        let (program, arguments) = words.split_first()?;
        let mut command = Command::new(program);
        command.args(arguments);
        Some(command)
    }

    pub fn start(mut command: Command) -> Result<Self> {
        Ok(Self(Some(command.spawn().with_context(|| failure(&command))?)))
    }

    /// Calls `prepare` with the process's id, before it runs the program.
    pub fn start_paused<T>(
        command: Command,
        prepare: impl FnOnce(u32) -> Result<T>,
    ) -> Result<(T, Self)> {
        let failure = failure(&command);
        let (prepared, child) = runlag_pmu::spawn_paused(command, prepare)?;
        Ok((prepared, Self(Some(child.context(failure)?))))
    }

    pub fn has_ended(&mut self) -> bool {
        let Some(end) = self.0.as_mut().and_then(|child| child.try_wait().transpose()) else {
            return false;
        };
        if let Some(status) = end.ok().filter(|status| !status.success()) {
            log::warn!("the command ended with {status}");
        }
        self.0 = None;
        true
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        if let Some(child) = &self.0 {
            let _ = kill_process(Pid::from_child(child), Signal::TERM);
        }
    }
}
