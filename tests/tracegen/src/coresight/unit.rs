//! What every Arm trace unit does, whatever its packets: start, synchronise, stamp and stop.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;

use super::Settings;
use crate::recording::Seen;
use crate::run::Exit;
use crate::timeline::{Stretch, Timeline};

const SYNC_PERIOD: usize = 4096;
const RETURN_STACK_DEPTH: usize = 12;

/// One protocol's packets. Addresses of T32 code have bit 0 set.
pub trait Encoder {
    fn bytes(&mut self) -> &mut Vec<u8>;
    /// Writes what is pending.
    fn flush(&mut self);
    fn synchronise(&mut self);
    /// Gives the whole address and context.
    fn locate(&mut self, address: u64, tid: u32, is_after_gap: bool);
    /// Instructions that are not branches, and the address of the last.
    fn straight(&mut self, _instructions: u16, _last: u64) {}
    fn branch(&mut self, branch: Branch);
    fn exception(&mut self, returns_to: u64, is_call: bool);
    fn timestamp(&mut self, time: u64);
    fn overflow(&mut self);
}

#[derive(Clone, Copy)]
pub struct Branch {
    pub exit: Exit,
    pub is_taken: bool,
    /// The address of the next instruction in memory, and of the next one executed.
    pub end: u64,
    pub to: u64,
    pub time: u64,
}

impl Branch {
    pub fn is_indirect(&self) -> bool {
        matches!(self.exit, Exit::IndirectJump | Exit::IndirectCall | Exit::Return)
    }
}

#[derive(Default)]
pub struct ReturnStack(VecDeque<u64>);

impl ReturnStack {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Follows a branch, and tells whether it went to the address on top.
    pub fn predicts(&mut self, branch: &Branch) -> bool {
        if !branch.is_taken {
            return false;
        }
        if matches!(branch.exit, Exit::Call(_) | Exit::IndirectCall) {
            if self.0.len() == RETURN_STACK_DEPTH {
                self.0.pop_front();
            }
            self.0.push_back(branch.end);
            return false;
        }
        branch.is_indirect() && self.0.pop_back_if(|top| *top == branch.to).is_some()
    }
}

/// What one CPU's unit emits between being switched on and off.
#[derive(Default)]
pub struct Take {
    pub cpu: u32,
    /// The last stay that it covers.
    pub stay: usize,
    pub time: Range<u64>,
    pub bytes: Vec<u8>,
    /// The bytes leave the unit in bursts: the time and end of each.
    pub bursts: Vec<(u64, usize)>,
    /// The offset of each sync point, and the first piece after it.
    pub syncs: Vec<(usize, usize)>,
    pub pieces: Vec<Range<usize>>,
}

pub struct Unit<'a> {
    timeline: &'a Timeline,
    settings: Settings,
    encoder: Box<dyn Encoder>,
    random: Rng,
    next_timestamp: u64,
    pub take: Take,
}

impl<'a> Unit<'a> {
    pub fn new(timeline: &'a Timeline, settings: Settings, first: &Stretch) -> Self {
        let cpu = timeline.stays[first.stay].cpu;
        let take = Take { cpu, time: first.start..first.start, ..Take::default() };
        let random = Rng::with_seed(timeline.machine.seed ^ first.start);
        let encoder = settings.protocol(cpu).encoder(settings);
        Self { timeline, settings, encoder, random, next_timestamp: 0, take }
    }

    pub fn len(&mut self) -> usize {
        self.encoder.bytes().len()
    }

    pub fn trace(&mut self, stretch: &Stretch, seen: &mut [Seen]) {
        let timeline = self.timeline;
        let (mut index, end) = (stretch.pieces.start, stretch.pieces.end);
        if index == end {
            return;
        }
        self.locate(stretch, index, true);
        while index < end {
            let piece = &timeline.pieces[index];
            let (exit, to) = (timeline.exit(piece), timeline.after(stretch, index));
            seen[index] = Seen::Yes;
            index += 1;
            let is_branch = !matches!(exit, Exit::Plain | Exit::Far);
            let (block, straight) = (timeline.block(piece), piece.end - u16::from(is_branch));
            let thumb_bit = u64::from(block.is_thumb);
            if straight > piece.first {
                self.encoder
                    .straight(straight - piece.first, block.address(straight - 1) | thumb_bit);
            }
            if !is_branch {
                continue;
            }
            let is_taken = block.is_taken(to);
            let target = match timeline.pieces[..end].get(index) {
                Some(next) => Some(timeline.block(next)),
                None => timeline.run.blocks.iter().find(|block| block.start == to),
            };
            let to = to | u64::from(target.is_some_and(|block| block.is_thumb));
            let (follows, time) = (block.end() | thumb_bit, piece.time);
            self.encoder.branch(Branch { exit, is_taken, end: follows, to, time });
            self.pass_time(piece.time);
            let odds = self.settings.overflow_odds;
            if odds != 0 && self.random.u32(..odds) == 0 && index + 1 < end {
                self.encoder.overflow();
                index = self.random.usize(index + 1..end.min(index + 500));
                self.synchronise(index);
                self.locate(stretch, index, true);
            } else if index < end && self.is_sync_due() {
                self.locate(stretch, index, false);
            }
        }
        let last = &timeline.pieces[end - 1];
        let returns_to = stretch.interrupted_at.unwrap_or(timeline.block(last).end());
        self.encoder.exception(returns_to, stretch.interrupted_at.is_none());
        self.next_timestamp = 0;
        self.pass_time(last.time);
        self.take.pieces.push(stretch.pieces.clone());
        (self.take.stay, self.take.time.end) = (stretch.stay, last.time + 100);
    }

    fn is_sync_due(&mut self) -> bool {
        let len = self.len();
        self.take.syncs.last().is_none_or(|(offset, _)| len >= offset + SYNC_PERIOD)
    }

    fn synchronise(&mut self, index: usize) {
        self.encoder.flush();
        let offset = self.len();
        self.take.syncs.push((offset, index));
        self.encoder.synchronise();
    }

    fn locate(&mut self, stretch: &Stretch, index: usize, is_after_gap: bool) {
        if self.is_sync_due() {
            self.synchronise(index);
        }
        let (timeline, is_first) = (self.timeline, index == stretch.pieces.start);
        let tid = timeline.stays[stretch.stay].task.tid;
        let piece = &timeline.pieces[index];
        let address = timeline.start_of(piece) | u64::from(timeline.block(piece).is_thumb);
        self.encoder.locate(address, tid, is_after_gap);
        self.next_timestamp = 0;
        self.pass_time(if is_first { stretch.start } else { timeline.pieces[index - 1].time });
    }

    fn pass_time(&mut self, time: u64) {
        if let Some(period) = self.settings.timestamp_period.filter(|_| time >= self.next_timestamp)
        {
            self.encoder.timestamp(time);
            self.next_timestamp = time + period;
        }
        let len = self.len();
        if len >= self.take.bursts.last().map_or(0, |(_, end)| *end) + 11 + time as usize % 16 {
            self.take.bursts.push((time, len));
        }
    }

    pub fn finish(mut self) -> Take {
        self.encoder.flush();
        self.take.bytes = std::mem::take(self.encoder.bytes());
        self.take.bursts.push((self.take.time.end, self.take.bytes.len()));
        self.take
    }
}
