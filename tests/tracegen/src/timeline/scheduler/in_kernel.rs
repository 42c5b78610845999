//! What happens between leaving user space and returning to it.

use super::{Mode, Scheduler, State};
use crate::run::{BlockId, LegEnd};
use crate::timeline::kernel::{self, Condition, Step};
use crate::timeline::{EventKind, Piece, Stay, Stretch};

/// The least time that a task stays off the CPUs once it has left one.
const SHORTEST_WAIT: u64 = 8000;
/// Longer than any trace clock's resolution, so that a record never seems to precede its cause.
const SYSCALL_WORK: u64 = 2000;

/// The step at which the kernel is entered.
pub fn entry(cause: Option<LegEnd>) -> usize {
    kernel::entry(match cause {
        None | Some(LegEnd::Interrupted(_)) => "asm_sysvec_apic_timer_interrupt",
        Some(_) => "entry_SYSCALL_64",
    })
}

impl Scheduler {
    pub(super) fn enter_kernel(&mut self, cpu: usize, cause: Option<LegEnd>) {
        let player = self.cpus[cpu].player;
        if let Some(cause) = cause {
            self.cpus[cpu].time += SYSCALL_WORK;
            self.end_leg(cpu, player, cause);
        }
        let must_leave = !self.is_alive(player) || self.must_wait(player);
        let leaves = must_leave || self.random.u8(..if cause.is_some() { 8 } else { 2 }) == 0;
        let idle = self.out.run.threads.len() + cpu;
        let next = leaves.then(|| self.claim_ready(cpu).unwrap_or(idle));
        self.run_kernel(cpu, entry(cause), next);
    }

    fn end_leg(&mut self, cpu: usize, player: usize, cause: LegEnd) {
        match cause {
            LegEnd::Spawn(child) if !self.out.run.threads[child].legs.is_empty() => {
                let (parent, task) = (self.players[player].task, self.players[child].task);
                self.report(cpu, player, EventKind::Fork { child: task });
                self.mapped.insert(task.pid, self.mapped[&parent.pid].clone());
                self.map_next_leg(cpu, child);
                self.players[child].state = State::ReadyAt(self.cpus[cpu].time + SHORTEST_WAIT);
            }
            LegEnd::Exec => self.exec(cpu, player),
            _ => {}
        }
        self.map_next_leg(cpu, player);
        if self.players[player].leg == self.out.run.threads[player].legs.len() {
            self.players[player].state = State::Done;
            self.report(cpu, player, EventKind::Exit);
        }
    }

    /// Runs the kernel from step `at` until it returns to user space or idles, by way of a switch
    /// to `next` if there is one.
    pub(super) fn run_kernel(&mut self, cpu: usize, mut at: usize, mut next: Option<usize>) {
        let previous = self.cpus[cpu].player;
        let mut opened = (self.cpus[cpu].time, self.out.pieces.len());
        loop {
            let (function, step) = self.kernel[at];
            match (function, next) {
                (_, None) if at == kernel::idle() => {
                    self.cpus[cpu].mode = Mode::Idle;
                    return self.close_stretch(cpu, opened, kernel::address(at));
                }
                (Some("__perf_event_task_sched_out"), Some(next)) => self.switch_out(cpu, next),
                (Some("__switch_to"), Some(player)) => {
                    self.close_stretch(cpu, opened, kernel::address(at));
                    opened = (self.cpus[cpu].time, self.out.pieces.len());
                    self.switch_to(cpu, player);
                    next = None;
                }
                (Some("__perf_event_task_sched_in"), _) => {
                    let (previous, player) = (self.players[previous].task, self.cpus[cpu].player);
                    self.out.stays[self.cpus[cpu].stay].start = self.cpus[cpu].time;
                    self.report(cpu, player, EventKind::SwitchIn { previous });
                }
                (Some("text_poke"), _) if self.out.machine.pokes_text => self.toggle_probe(cpu),
                _ => {}
            }
            let Some(following) = self.execute(cpu, at, step, next.is_some()) else { break };
            at = following;
        }
        let thread = self.cpus[cpu].player;
        let player = &self.players[thread];
        let block = self.out.run.threads[thread].legs[player.leg].blocks[player.block];
        let address = self.out.run.blocks[block as usize].address(player.instruction);
        self.cpus[cpu].mode = Mode::User;
        self.close_stretch(cpu, opened, address);
    }

    /// Executes one step and returns the next, unless that is in user space.
    fn execute(&mut self, cpu: usize, at: usize, step: Step, switching: bool) -> Option<usize> {
        let (index, step) = match step {
            Step::Probe(function) if self.probe_is_on => (self.kernel.len(), Step::Call(function)),
            _ => (at, step),
        };
        self.cpus[cpu].time += self.random.u64(300..500);
        let block = self.kernel_blocks + index as BlockId;
        let end = self.out.run.blocks[block as usize].instructions();
        self.out.pieces.push(Piece { block, first: 0, end, time: self.cpus[cpu].time });
        let stack = &mut self.players[self.cpus[cpu].player].kernel_stack;
        match step {
            Step::Call(function) => {
                stack.push(at + 1);
                Some(kernel::entry(function))
            }
            Step::Jump(function) => Some(kernel::entry(function)),
            Step::OnlyIf(Condition::Switching) if !switching => Some(at + 2),
            Step::OnlyIf(Condition::FirstCpu) if cpu != 0 => Some(at + 2),
            Step::OnlyIf(_) | Step::Probe(_) => Some(at + 1),
            Step::Return => stack.pop(),
            Step::Sysret | Step::Iret => None,
        }
    }

    fn close_stretch(&mut self, cpu: usize, (start, first): (u64, usize), next: u64) {
        let (stay, pieces) = (self.cpus[cpu].stay, first..self.out.pieces.len());
        let stretch = Stretch { stay, in_kernel: true, start, pieces, interrupted_at: None, next };
        self.out.stretches.push(stretch);
    }

    fn switch_out(&mut self, cpu: usize, next: usize) {
        let (player, next) = (self.cpus[cpu].player, self.players[next].task);
        let preempted = matches!(self.cpus[cpu].mode, Mode::Kernel(None));
        self.report(cpu, player, EventKind::SwitchOut { next, preempted });
        self.out.stays[self.cpus[cpu].stay].end = self.cpus[cpu].time + 50;
    }

    fn switch_to(&mut self, cpu: usize, next: usize) {
        let (previous, time) = (self.cpus[cpu].player, self.cpus[cpu].time);
        if previous < self.out.run.threads.len() && self.is_alive(previous) {
            let wait = self.random.u64(SHORTEST_WAIT..5 * SHORTEST_WAIT);
            self.players[previous].state = State::ReadyAt(time + wait);
        }
        (self.cpus[cpu].player, self.cpus[cpu].stay) = (next, self.out.stays.len());
        let task = self.players[next].task;
        self.out.stays.push(Stay { cpu: cpu as u32, task, start: time, end: time });
    }

    fn toggle_probe(&mut self, cpu: usize) {
        let (step, states) = kernel::probe();
        let [old, new] = [self.probe_is_on, !self.probe_is_on].map(|on| states[usize::from(on)]);
        self.probe_is_on = !self.probe_is_on;
        let address = kernel::address(step + 1) - 5;
        self.report(cpu, self.cpus[cpu].player, EventKind::TextPoke { address, old, new });
    }
}
