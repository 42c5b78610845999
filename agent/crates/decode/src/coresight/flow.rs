//! What decoding a piece takes in every protocol: split points, time, threads and accounts.
//!
//! **Split points.** After a sync packet, a decoder that starts there needs an address before it can
//! follow the code, while one that was already running can use the packets in between. So both
//! pieces read them. The flow changes hands where the later piece *settles*, or else [`OVERLAP`]
//! bytes after the sync.
//!
//! **Time.** A timestamp dates the instructions before it, and holds until the next. That would
//! put a thread that has just arrived, or code after a pause, too early: perhaps before the
//! thread left its last CPU. There, time is taken from the *next* timestamp.

use super::identity::Report;
use super::packets::{Packets, Parser};
use super::piece::{Start, UnitPiece};
use super::{ThreadIds, Timebase};
use crate::{Gap, Mode, Position, Taken, Walker};

pub const OVERLAP: usize = 4 << 10;
/// Twice the sync period that Linux sets, since every sync brings a timestamp.
const LOOK_AHEAD: usize = 8 << 10;
const LONGEST_PACKET: usize = 64;
/// What a piece needs of the next.
pub const TAIL: usize = OVERLAP + LOOK_AHEAD + 2 * LONGEST_PACKET;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The piece before still has the flow.
    Joining,
    Leading,
    Done,
}

pub struct Flow<'a, 'b, P> {
    pub walker: &'a mut Walker<'b>,
    pub packets: Packets<'a, P>,
    pub piece: &'a UnitPiece,
    phase: Phase,
    /// Where the last packet began, until its bytes are accounted for.
    unaccounted: Option<usize>,
    /// The offset of the last sync, until the decoder settles after it.
    sync: Option<usize>,
    has_time_since_sync: bool,
    has_context_since_sync: bool,
    /// Whether the trace says which thread runs. Linux leaves the ids out whenever it starts a
    /// unit while a container's task is on the CPU, whatever the event asks for.
    names_threads: bool,
    /// In a quick decode, the branch that the next address completes.
    unfinished: Option<Taken>,
    /// Runs ahead in search of a timestamp, and the one that it has just read.
    lookahead: (Packets<'a, P>, Option<u64>),
}

impl<'a, 'b, P: Parser> Flow<'a, 'b, P> {
    pub fn new(parser: P, piece: &'a UnitPiece, walker: &'a mut Walker<'b>) -> Self {
        let packets = Packets::new(parser, &piece.bytes);
        walker.tolerate(piece.setup.is_tolerant);
        if let Some(time) = piece.capture.time {
            walker.set_sideband_time(time);
            // Never shown, but it puts the buffers of all streams in order.
            if matches!(piece.setup.timebase, Timebase::None) {
                walker.set_time(time);
            }
        }
        if let Some(thread) = piece.capture.thread {
            walker.set_thread(thread);
        }
        // Sinks pad with zeros, or with ETE's Ignore packet.
        let before_sync = &piece.bytes[..packets.input.at];
        let is_padding = before_sync.iter().all(|byte| matches!(byte, 0 | 0x70));
        if piece.start == Start::Barrier || !is_padding {
            walker.gap(if piece.start == Start::Barrier { Gap::Lost } else { Gap::Unrecorded });
            walker.skip(before_sync.len() as u64);
        }
        let phase = if piece.start == Start::Split { Phase::Joining } else { Phase::Leading };
        Self {
            lookahead: (packets.clone(), None),
            walker,
            packets,
            piece,
            phase,
            unaccounted: None,
            sync: None,
            has_time_since_sync: false,
            has_context_since_sync: false,
            names_threads: piece.setup.identity.ids != ThreadIds::None,
            unfinished: None,
        }
    }

    /// The next packet and its offset. After a bad one, which is `None`, a sync follows.
    #[inline]
    pub fn next_packet(&mut self) -> Option<(usize, Option<P::Packet>)> {
        self.account();
        let at = self.packets.input.at;
        if self.phase == Phase::Joining && at >= OVERLAP {
            self.phase = Phase::Leading;
        }
        if self.phase == Phase::Done || at >= self.piece.own + OVERLAP {
            return None;
        }
        let (offset, packet) = self.packets.next()?;
        if self.is_leading() {
            self.unaccounted = Some(offset);
            self.walker.count_packets(1);
            if self.walker.logging() {
                let offset = self.piece.offset + offset as u64;
                match packet {
                    Ok(packet) => self.walker.log(format_args!("{offset:08x}: {packet}")),
                    Err(bad) => self.walker.log(format_args!("{offset:08x}: {bad}")),
                }
            }
        }
        Some((offset, packet.ok()))
    }

    /// Charges the last packet to whatever has lost the flow.
    #[inline]
    pub fn account(&mut self) {
        if let Some(offset) = self.unaccounted.take()
            && self.walker.is_lost()
        {
            self.walker.skip(self.packets.input.at.saturating_sub(offset) as u64);
        }
    }

    pub fn is_leading(&self) -> bool {
        self.phase == Phase::Leading
    }

    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    pub fn is_settling(&self) -> bool {
        self.sync.is_some()
    }

    /// Whether packets need no more than to be applied, up to the end of the piece's own bytes.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.is_leading() && self.sync.is_none() && !self.walker.logging() && !self.walker.quick()
    }

    pub fn gap(&mut self, gap: Gap) {
        if self.is_leading() {
            self.walker.gap(gap);
        }
    }

    /// Decoding could start with the packet at `offset`.
    pub fn sync(&mut self, offset: usize) {
        (self.sync, self.has_time_since_sync) = (Some(offset), false);
        self.has_context_since_sync = false;
        self.walker.pass_sync();
    }

    /// The next instruction is at `address`, and all is known that the last sync had to repeat.
    pub fn settle(&mut self, address: u64, mode: Mode) {
        let Some(sync) = self.sync.take() else { return self.arrive(address, mode) };
        if self.walker.position() == Position::Unknown {
            self.date_sync();
        }
        self.arrive(address, mode);
        if sync >= self.piece.own {
            self.phase = Phase::Done;
            return;
        }
        self.date_sync();
        self.walker.clear_returns();
        if self.phase == Phase::Joining {
            self.phase = Phase::Leading;
            if !self.walker.quick() {
                self.walker.resume(address, mode);
            }
        }
    }

    /// The next instruction is at `address`.
    #[inline]
    pub fn arrive(&mut self, address: u64, mode: Mode) {
        if self.walker.quick() {
            self.sample(address);
        } else if self.is_leading() {
            self.walker.reach(address, mode);
        }
    }

    #[inline(never)]
    fn sample(&mut self, address: u64) {
        let branch = self.unfinished.take();
        if self.is_leading() {
            if let Some(branch) = branch {
                self.walker.sample_branch(Taken { to: address, ..branch });
            }
            self.walker.sample(address);
        }
    }

    /// An exception comes before the next instruction, whose address is `from`, or else 0.
    pub fn exception(&mut self, from: u64, is_call: bool) {
        if self.walker.quick() {
            self.unfinished = (!is_call).then(|| Taken { from, ..Taken::default() });
        } else if is_call {
            self.walker.system_call();
        } else {
            self.walker.interrupt();
        }
    }

    /// Tracing was off for a while.
    pub fn restart(&mut self) {
        let last = self.unfinished.replace(Taken { begins_trace: true, ..Taken::default() });
        if let Some(last) = last.filter(|it| !it.begins_trace && self.is_leading()) {
            self.walker.sample_branch(Taken { ends_trace: true, ..last });
        }
        self.walker.end();
        self.walker.clear_returns();
        self.look_ahead();
    }

    #[inline]
    pub fn timestamp(&mut self, ticks: u64) {
        self.has_time_since_sync = true;
        if let Some(time) = self.piece.setup.timebase.convert(ticks) {
            self.walker.set_time(time);
        }
    }

    /// An ETMv4 context. The first after a sync has the ids, if the unit traces them.
    pub fn context(&mut self, report: Report) {
        let is_first = !std::mem::replace(&mut self.has_context_since_sync, true);
        let has_id = match self.piece.setup.identity.ids {
            ThreadIds::None => false,
            ThreadIds::ContextId | ThreadIds::ContextIdAboveAsid => report.context_id.is_some(),
            ThreadIds::Vmid => report.vmid.is_some(),
        };
        if is_first || has_id {
            self.names_threads = has_id;
        }
        self.identify(report);
    }

    pub fn identify(&mut self, report: Report) {
        let (piece, current, sideband) = (self.piece, self.walker.thread(), self.walker.sideband());
        let time = || match piece.setup.timebase {
            Timebase::Kernel(_) => self.next_time().unwrap_or(self.walker.time()),
            _ => piece.capture.time.unwrap_or(u64::MAX),
        };
        if let Some(thread) = piece.setup.identity.thread(report, current, sideband, time) {
            self.walker.set_thread(thread);
            if !self.is_settling() && current.is_some_and(|current| current.tid != thread.tid) {
                self.look_ahead();
            }
        }
    }

    fn date_sync(&mut self) {
        if self.has_time_since_sync { self.follow_switches() } else { self.look_ahead() }
    }

    fn look_ahead(&mut self) {
        if let Some(time) = self.next_time() {
            self.walker.set_time(time);
        }
        self.follow_switches();
    }

    /// Where the trace names no threads, switch records may.
    fn follow_switches(&mut self) {
        if !self.names_threads && matches!(self.piece.setup.timebase, Timebase::Kernel(_)) {
            self.walker.follow_cpu();
        }
    }

    fn next_time(&mut self) -> Option<u64> {
        if matches!(self.piece.setup.timebase, Timebase::None) {
            return None;
        }
        // Carrying on from its last search, the lookahead reads no byte twice.
        let here = self.packets.input.at;
        if self.lookahead.0.input.at <= here {
            self.lookahead = (self.packets.clone(), None);
        }
        let (lookahead, found) = &mut self.lookahead;
        while found.is_none() && lookahead.input.at < here + LOOK_AHEAD {
            *found = lookahead.next()?.1.ok().as_ref().and_then(P::timestamp);
        }
        self.piece.setup.timebase.convert(self.lookahead.1?)
    }

    pub fn finish(mut self) {
        self.account();
        if self.piece.ends_in_loss {
            self.walker.gap(Gap::Lost);
        } else if self.is_leading() {
            self.walker.end();
        }
    }
}
