//! Plays a run on the machine. The CPU whose clock is furthest behind always moves next.
//!
//! Threads keep their own order and start after their parent's call. What they tell each other
//! through memory and futexes is not kept in order, and a decoder cannot see it.

mod in_kernel;

use std::collections::HashMap;

use fastrand::Rng;

use super::kernel::{self, Step};
use super::{Event, EventKind, Machine, Piece, START, Stay, Stretch, Task, Timeline};
use crate::run::{BlockId, LegEnd, Run};

/// How often an idle CPU looks for work.
const IDLE_POLL: u64 = 5000;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unborn,
    ReadyAt(u64),
    Running,
    Done,
}

/// A thread of the run, or after those a CPU's idle task.
struct Player {
    task: Task,
    state: State,
    leg: usize,
    block: usize,
    instruction: u16,
    /// The kernel steps to return to.
    kernel_stack: Vec<usize>,
}

#[derive(Clone, Copy)]
enum Mode {
    User,
    /// Entering the kernel, at the end of a leg or else by an interrupt.
    Kernel(Option<LegEnd>),
    Idle,
}

struct Cpu {
    time: u64,
    next_interrupt: u64,
    player: usize,
    stay: usize,
    mode: Mode,
}

struct Scheduler {
    out: Timeline,
    random: Rng,
    cpus: Vec<Cpu>,
    players: Vec<Player>,
    /// The mappings that each process has been reported to have.
    mapped: HashMap<u32, Vec<usize>>,
    kernel: Vec<(Option<&'static str>, Step)>,
    /// The block of the first kernel step. After the last comes the probe when it is on.
    kernel_blocks: BlockId,
    probe_is_on: bool,
}

impl Timeline {
    pub fn new(mut run: Run, machine: Machine) -> Self {
        let (kernel, kernel_blocks) =
            (Vec::from_iter(kernel::steps()), run.blocks.len() as BlockId);
        run.blocks
            .extend(kernel.iter().enumerate().map(|(at, (_, step))| kernel::block(at, *step)));
        run.blocks.push(kernel::block(kernel::probe().0, Step::Call("probe_handler")));
        let player = |task, state, returns_to| {
            let kernel_stack = vec![returns_to];
            Player { task, state, leg: 0, block: 0, instruction: 0, kernel_stack }
        };
        let born_in = kernel::entry("ret_from_fork_asm");
        let tasks = run.threads.iter().map(|thread| Task { pid: thread.pid, tid: thread.tid });
        let mut players: Vec<_> = tasks.map(|task| player(task, State::Unborn, born_in)).collect();
        players[0].state = State::ReadyAt(START + 2 * IDLE_POLL);
        let (mut cpus, mut stays) = (vec![], vec![]);
        for cpu in 0..machine.cpus {
            let (time, stay) = (START + u64::from(cpu), stays.len());
            cpus.push(Cpu {
                time,
                next_interrupt: 0,
                player: players.len(),
                stay,
                mode: Mode::Idle,
            });
            stays.push(Stay { cpu, task: Task::IDLE, start: time, end: time });
            players.push(player(Task::IDLE, State::Running, kernel::entry("do_idle") + 1));
        }
        let out = Self { run, machine, pieces: vec![], stretches: vec![], stays, events: vec![] };
        let (random, mapped) = (Rng::with_seed(machine.seed), HashMap::new());
        Scheduler { out, random, cpus, players, mapped, kernel, kernel_blocks, probe_is_on: false }
            .play()
    }
}

impl Scheduler {
    fn play(mut self) -> Timeline {
        self.exec(0, 0);
        let is_busy = |cpu: &Cpu| !matches!(cpu.mode, Mode::Idle);
        while self.is_alive(0) || self.cpus.iter().any(is_busy) {
            let cpu = (0..self.cpus.len()).min_by_key(|&cpu| self.cpus[cpu].time).expect("a CPU");
            match self.cpus[cpu].mode {
                Mode::User => self.run_user(cpu),
                Mode::Kernel(cause) => self.enter_kernel(cpu, cause),
                Mode::Idle => match self.claim_ready(cpu) {
                    Some(next) => self.run_kernel(cpu, kernel::idle(), Some(next)),
                    None => self.cpus[cpu].time += IDLE_POLL,
                },
            }
        }
        for cpu in &self.cpus {
            self.out.stays[cpu.stay].end = cpu.time;
        }
        self.out
    }

    fn is_alive(&self, player: usize) -> bool {
        matches!(self.players[player].state, State::ReadyAt(_) | State::Running)
    }

    /// The main thread ends last, as it would by joining the others.
    fn must_wait(&self, player: usize) -> bool {
        let threads = &self.out.run.threads;
        player == 0
            && self.players[0].leg + 1 == threads[0].legs.len()
            && (1..threads.len()).any(|other| self.is_alive(other))
    }

    /// Takes the thread that has been ready for longest.
    fn claim_ready(&mut self, cpu: usize) -> Option<usize> {
        let ready = (0..self.players.len()).filter_map(|player| match self.players[player].state {
            State::ReadyAt(time) if time <= self.cpus[cpu].time => Some((time, player)),
            _ => None,
        });
        let (_, player) = ready.filter(|(_, player)| !self.must_wait(*player)).min()?;
        self.players[player].state = State::Running;
        Some(player)
    }

    /// Runs the CPU's thread until its leg ends or an interrupt comes.
    fn run_user(&mut self, cpu: usize) {
        let (cpu, out) = (&mut self.cpus[cpu], &mut self.out);
        let player = &mut self.players[cpu.player];
        let leg = &out.run.threads[cpu.player].legs[player.leg];
        let (start, first_piece) = (cpu.time, out.pieces.len());
        if cpu.next_interrupt <= start {
            cpu.next_interrupt = start + self.random.u64(1..2 * out.machine.interrupt_period);
        }
        let mut interrupted_at = None;
        while let (Some(&id), None) = (leg.blocks.get(player.block), interrupted_at) {
            let block = &out.run.blocks[id as usize];
            let (first, mut end) = (player.instruction, block.instructions());
            if cpu.time >= cpu.next_interrupt {
                end = self.random.u16(first..end);
                interrupted_at = Some(block.address(end));
                player.instruction = end;
            } else {
                (player.block, player.instruction) = (player.block + 1, 0);
            }
            if end > first {
                // Two instructions a tick, and a stall now and then.
                let stall = if self.random.u8(..) < 16 { 20 } else { 0 };
                cpu.time += u64::from(end - first).div_ceil(2) + stall;
                out.pieces.push(Piece { block: id, first, end, time: cpu.time });
            }
        }
        let cause = interrupted_at.is_none().then_some(leg.end);
        if cause.is_some() {
            (player.leg, player.block) = (player.leg + 1, 0);
        }
        if let Some(LegEnd::Interrupted(address)) = cause {
            interrupted_at = Some(address);
        }
        let (pieces, next) = (first_piece..out.pieces.len(), in_kernel::entry(cause));
        let (stay, next) = (cpu.stay, kernel::address(next));
        out.stretches.push(Stretch { stay, in_kernel: false, start, pieces, interrupted_at, next });
        cpu.mode = Mode::Kernel(cause);
    }

    fn report(&mut self, cpu: usize, player: usize, kind: EventKind) {
        self.cpus[cpu].time += 50;
        let (time, task) = (self.cpus[cpu].time, self.players[player].task);
        self.out.events.push(Event { time, cpu: cpu as u32, task, kind });
    }

    /// Reports that `player` starts the program whose code comes next.
    fn exec(&mut self, cpu: usize, player: usize) {
        let run = &self.out.run;
        let legs = &run.threads[player].legs[self.players[player].leg..];
        let name = (legs.iter().flat_map(|leg| &leg.blocks))
            .filter_map(|&id| run.mappings[run.blocks[id as usize].mapping?].path.file_name())
            .map(|name| name.to_string_lossy())
            .find(|name| !name.contains(".so"))
            .map_or_else(String::new, |name| name.chars().take(15).collect());
        self.report(cpu, player, EventKind::Exec { name });
        self.mapped.remove(&self.players[player].task.pid);
        self.map_next_leg(cpu, player);
    }

    /// Reports the mappings that the player's next leg is the first to use.
    fn map_next_leg(&mut self, cpu: usize, player: usize) {
        let run = &self.out.run;
        let Some(leg) = run.threads[player].legs.get(self.players[player].leg) else { return };
        let mapped = self.mapped.entry(self.players[player].task.pid).or_default();
        let mut added = vec![];
        for mapping in leg.blocks.iter().filter_map(|&id| run.blocks[id as usize].mapping) {
            if !mapped.contains(&mapping) {
                mapped.retain(|&old| !run.mappings[old].overlaps(&run.mappings[mapping]));
                mapped.push(mapping);
                added.push(mapping);
            }
        }
        for mapping in added {
            self.report(cpu, player, EventKind::Map { mapping });
        }
    }
}
