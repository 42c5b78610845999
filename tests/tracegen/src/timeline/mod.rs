//! A run placed on a simulated machine: which CPU executed what and when, with the interrupts,
//! context switches and sideband that go with it. Times are ticks of the time stamp counter.

pub mod kernel;
mod scheduler;

use std::ops::Range;

use crate::run::{Block, BlockId, Exit, Run};

/// 2.4 GHz, as `ns = TIME_ZERO + (ticks * TIME_MULT >> TIME_SHIFT)`.
pub const TIME_MULT: u64 = 894_784_853;
pub const TIME_SHIFT: u64 = 31;
/// Negative, as on a machine whose counter started before its kernel.
pub const TIME_ZERO: u64 = 12_345_678_901u64.wrapping_neg();
/// When a recording starts.
pub const START: u64 = 0x0000_0234_5678_9000;

pub fn nanoseconds(ticks: u64) -> u64 {
    TIME_ZERO.wrapping_add(((u128::from(ticks) * u128::from(TIME_MULT)) >> TIME_SHIFT) as u64)
}

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub cpus: u32,
    /// The mean number of ticks between one CPU's interrupts.
    pub interrupt_period: u64,
    /// Whether the kernel patches its own code now and then.
    pub pokes_text: bool,
    pub seed: u64,
}

pub struct Timeline {
    /// With the kernel's blocks added.
    pub run: Run,
    pub machine: Machine,
    pub pieces: Vec<Piece>,
    /// In time order on each CPU, and for each thread.
    pub stretches: Vec<Stretch>,
    pub stays: Vec<Stay>,
    pub events: Vec<Event>,
}

/// The instructions `first..end` of a block. An interrupt cuts a block in two.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub block: BlockId,
    pub first: u16,
    pub end: u16,
    /// When its last instruction retired.
    pub time: u64,
}

/// Unbroken execution by one task at one privilege level.
#[derive(Clone, Debug)]
pub struct Stretch {
    pub stay: usize,
    pub in_kernel: bool,
    pub start: u64,
    pub pieces: Range<usize>,
    /// The instruction that an interrupt kept from running.
    pub interrupted_at: Option<u64>,
    /// What the CPU executed next.
    pub next: u64,
}

/// One task's time on one CPU. Counters that follow the task are on from `start` to `end`.
#[derive(Clone, Copy, Debug)]
pub struct Stay {
    pub cpu: u32,
    pub task: Task,
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
}

impl Task {
    pub const IDLE: Self = Self { pid: 0, tid: 0 };
}

#[derive(Clone, Debug)]
pub struct Event {
    pub time: u64,
    pub cpu: u32,
    pub task: Task,
    pub kind: EventKind,
}

#[derive(Clone, Debug)]
pub enum EventKind {
    Exec { name: String },
    Map { mapping: usize },
    Fork { child: Task },
    Exit,
    SwitchOut { next: Task, preempted: bool },
    SwitchIn { previous: Task },
    TextPoke { address: u64, old: [u8; 5], new: [u8; 5] },
}

impl Timeline {
    pub fn block(&self, piece: &Piece) -> &Block {
        &self.run.blocks[piece.block as usize]
    }

    pub fn start_of(&self, piece: &Piece) -> u64 {
        self.block(piece).address(piece.first)
    }

    /// Where the last instruction of piece `index` led.
    pub fn after(&self, stretch: &Stretch, index: usize) -> u64 {
        if index + 1 < stretch.pieces.end {
            self.start_of(&self.pieces[index + 1])
        } else {
            stretch.interrupted_at.unwrap_or(stretch.next)
        }
    }

    /// How a piece ends, which is how its block does unless an interrupt came first.
    pub fn exit(&self, piece: &Piece) -> Exit {
        let block = self.block(piece);
        if piece.end == block.instructions() { block.exit } else { Exit::Plain }
    }
}
