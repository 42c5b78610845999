//! One CPU's or thread's tracing hardware: which packets each branch and event gives.

mod faults;

use std::collections::VecDeque;

use fastrand::Rng;

use super::packets::{Ip, NOMINAL_RATIO, Packets};
use super::snapshot::{Landmarks, Pause};
use super::{Returns, Settings};
use crate::recording::{Ring, Scope, Seen, Source};
use crate::run::{Arch, Exit, Mapping};
use crate::timeline::{Stretch, Timeline, kernel};

const RETURN_STACK_DEPTH: usize = 64;
/// A core with nothing to do for this long sleeps, and its clocks stop.
const SLEEP_AFTER: u64 = 20_000;

pub struct Tracer<'a> {
    timeline: &'a Timeline,
    settings: Settings,
    filter: Option<&'a Mapping>,
    random: Rng,
    packets: Packets,
    ring: Ring,
    landmarks: Landmarks,
    stay: Option<usize>,
    /// The SDM's PacketEn.
    is_enabled: bool,
    /// What the last MODE.Exec said, if it still counts.
    is_64_bit: Option<bool>,
    in_transaction: bool,
    returns: VecDeque<u64>,
    /// The offset from which a PSB is due.
    next_sync: usize,
    gap: Option<faults::Gap>,
}

impl<'a> Tracer<'a> {
    pub fn new(
        timeline: &'a Timeline,
        settings: Settings,
        source: Source,
        filter: Option<&'a Mapping>,
    ) -> Self {
        let (Source::Cpu(number) | Source::Thread(number)) = source;
        Self {
            timeline,
            settings,
            filter,
            random: Rng::with_seed(timeline.machine.seed << 16 | u64::from(number)),
            packets: Packets::new(settings),
            ring: Ring::new(source),
            landmarks: Landmarks::default(),
            stay: None,
            is_enabled: false,
            is_64_bit: None,
            in_transaction: false,
            returns: VecDeque::new(),
            next_sync: 0,
            gap: None,
        }
    }

    pub fn trace(&mut self, stretch: &Stretch, seen: &mut [Seen]) {
        if self.ring_stays_full(stretch) {
            return;
        }
        self.begin(stretch);
        for index in stretch.pieces.clone() {
            seen[index] = self.piece(stretch, index);
        }
        self.end(stretch);
    }

    pub fn finish(mut self, seen: &mut [Seen]) -> Ring {
        if self.gap.is_none() {
            // A CPU that traces its kernel is stopped in the idle loop.
            if self.is_enabled {
                self.packets.ip(Ip::Fup, Some(kernel::address(kernel::idle())));
                self.disable(None);
            }
            self.announce(0);
        }
        let start = self.ring.unbroken.last().map_or(0, |part| part.end);
        self.ring.unbroken.extend(Some(start..self.ring.head()).filter(|part| !part.is_empty()));
        match self.settings.snapshot_size {
            Some(size) => self.landmarks.take_snapshots(&mut self.ring, size, seen),
            None => self.ring.read_all(self.settings.watermark),
        }
        self.ring
    }

    /// Stops the event for a moment, so that the kernel reports the ring's new bytes.
    fn announce(&mut self, flags: u64) {
        self.packets.flush();
        self.ring.bytes.extend(&self.packets.bytes[self.ring.bytes.len()..]);
        let stay = self.stay.expect("something was traced");
        self.ring.announce(self.packets.time(), stay, flags);
    }

    fn begin(&mut self, stretch: &Stretch) {
        let stays = &self.timeline.stays;
        let is_new_stay = self.stay != Some(stretch.stay);
        let follows_task = self.settings.scope != Scope::SystemWide;
        if let Some(stay) = self.stay.filter(|_| is_new_stay && follows_task) {
            self.packets.advance(stays[stay].end);
            self.announce(0);
            self.packets.forget_last_ip();
            self.is_64_bit = None;
        }
        if is_new_stay && !self.settings.traces_kernel {
            self.returns.clear();
        }
        if self.next_sync == 0 {
            self.wake(stretch.start, stretch);
        } else if is_new_stay && follows_task {
            self.wake(stays[stretch.stay].start, stretch);
        } else if stretch.start > self.packets.time() + SLEEP_AFTER {
            self.wake(stretch.start, stretch);
        }
        self.stay = Some(stretch.stay);
        self.packets.advance(stretch.start);
        self.landmarks.stretches.push(stretch.pieces.clone());
    }

    fn wake(&mut self, time: u64, stretch: &Stretch) {
        self.packets.wake(time, self.random.u8(NOMINAL_RATIO - 4..NOMINAL_RATIO + 12));
        let pieces = &self.timeline.pieces[stretch.pieces.clone()];
        let first = pieces.first().map(|piece| self.timeline.start_of(piece));
        let first = first.or(stretch.interrupted_at).expect("only an interrupt leaves it empty");
        if self.is_enabled || !self.synchronise(stretch.pieces.start, first) {
            self.packets.clocks();
        }
    }

    /// Writes PSB+ if one is due before piece `index`, which starts at `address`.
    fn synchronise(&mut self, index: usize, address: u64) -> bool {
        if self.packets.bytes.len() < self.next_sync {
            return false;
        }
        let offset = self.packets.sync_start();
        self.next_sync = offset + (2048 << self.settings.psb_period);
        self.landmarks.syncs.push((offset, index));
        self.returns.clear();
        self.is_64_bit = None;
        self.packets.pad(self.random.usize(..4));
        if self.is_enabled || self.settings.has_early_fup {
            self.packets.transaction_mode(self.in_transaction, false);
            self.select_mode(address);
            self.packets.ip(Ip::Fup, Some(address));
        }
        self.packets.clocks();
        self.packets.sync_end();
        if !self.is_enabled && self.settings.has_early_fup {
            self.packets.forget_last_ip();
        }
        true
    }

    fn is_traced(&self, address: u64) -> bool {
        match self.filter {
            Some(filter) => (filter.start..filter.start + filter.len).contains(&address),
            None => address < kernel::BASE || self.settings.traces_kernel,
        }
    }

    fn select_mode(&mut self, address: u64) {
        let is_64_bit = address >= kernel::BASE || self.timeline.run.arch == Arch::X86_64;
        if self.is_64_bit.replace(is_64_bit) != Some(is_64_bit) {
            self.packets.execution_mode(is_64_bit);
        }
    }

    fn piece(&mut self, stretch: &Stretch, index: usize) -> Seen {
        let piece = &self.timeline.pieces[index];
        let start = self.timeline.start_of(piece);
        if let Some(seen) = self.in_gap(stretch, index) {
            return seen;
        }
        if !self.is_traced(start) {
            self.packets.advance(piece.time);
            return Seen::No;
        }
        self.enable(start);
        self.synchronise(index, start);
        self.maybe_transaction(start);
        if stretch.in_kernel && start == kernel::address(kernel::entry(kernel::LOADS_PAGE_TABLE)) {
            self.packets.paging(u64::from(self.timeline.stays[stretch.stay].task.pid) << 12);
        }
        self.packets.advance(piece.time);
        let (end, next) = (self.timeline.block(piece).end(), self.timeline.after(stretch, index));
        match self.timeline.exit(piece) {
            Exit::Plain | Exit::Repeat | Exit::Barrier => return Seen::Yes,
            Exit::Far => self.far_transfer(next),
            _ if !self.is_traced(next) => self.disable(Some(next)),
            Exit::Jump(_) => return Seen::Yes,
            // A call to the next instruction only reads its address, and has no return.
            Exit::Call(target) if target == end => return Seen::Yes,
            Exit::Call(_) => {
                self.call(end);
                return Seen::Yes;
            }
            Exit::Conditional(target) => self.packets.outcome(next == target),
            Exit::IndirectJump => self.packets.deferrable_target(next),
            Exit::IndirectCall => {
                self.call(end);
                self.packets.deferrable_target(next);
            }
            Exit::Return => self.return_to(next),
        }
        self.maybe_lose(stretch, index);
        Seen::Yes
    }

    fn enable(&mut self, address: u64) {
        if !self.is_enabled {
            self.is_enabled = true;
            self.select_mode(address);
            self.packets.ip(Ip::Enable, Some(address));
        }
    }

    fn disable(&mut self, address: Option<u64>) {
        self.is_enabled = false;
        self.packets.ip(Ip::Disable, address);
        if address.is_some() {
            self.returns.clear();
        }
    }

    fn call(&mut self, returns_to: u64) {
        if self.returns.len() == RETURN_STACK_DEPTH {
            self.returns.pop_front();
        }
        self.returns.push_back(returns_to);
    }

    fn return_to(&mut self, target: u64) {
        let is_expected = self.returns.pop_back() == Some(target);
        if is_expected && self.settings.returns != Returns::Uncompressed {
            return self.packets.outcome(true);
        }
        if self.settings.returns != Returns::CompressedPastMismatch {
            self.returns.clear();
        }
        self.packets.ip(Ip::Tip, Some(target));
    }

    fn far_transfer(&mut self, target: u64) {
        if self.is_traced(target) {
            self.select_mode(target);
            self.packets.ip(Ip::Tip, Some(target));
        } else {
            self.disable(None);
        }
    }

    fn end(&mut self, stretch: &Stretch) {
        if self.ends_in_gap(stretch) {
            return;
        }
        if let Some(address) = stretch.interrupted_at.filter(|address| self.is_traced(*address)) {
            self.enable(address);
            if std::mem::take(&mut self.in_transaction) {
                self.packets.transaction_mode(false, true);
            }
            self.packets.ip(Ip::Fup, Some(address));
            self.far_transfer(stretch.next);
        }
        if !self.is_enabled {
            let (offset, time) = (self.packets.bytes.len(), self.packets.time());
            self.landmarks.pauses.push(Pause { offset, time, piece: stretch.pieces.end });
        }
        if self.packets.bytes.len() - self.ring.head() >= self.settings.watermark {
            self.announce(0);
        }
    }
}
