//! Takes bytes in pieces of any size, keeps in step with the packets, and tracks time.

use std::borrow::Cow;

use super::config::Config;
use super::describe::Described;
use super::packet::{Fault, LONGEST, PSB, Packet, Parser};
use super::state::{Binding, Flow};
use super::sync::find_sync;
use super::timer::Timer;
use crate::{Gap, Position, Walker};

/// Enough to complete any packet, or to be sure where a PSB starts.
const LOOKAHEAD: usize = 2 * LONGEST;
/// How far the host's TSC may be from the times that are expected of it.
const TSC_SLACK_NS: u64 = 10_000_000;

/// Decodes one stream, from its first sync point on.
pub struct Decoder<'a> {
    pub(super) config: Cow<'a, Config>,
    pub(super) parser: Parser,
    pub(super) timer: Timer,
    pub(super) flow: Flow,
    /// Of the next byte to be decoded.
    pub(super) offset: u64,
    /// The offset behind the last CYC packet.
    pub(super) cyc_end: u64,
    /// The walker's count at the last timing packet.
    pub(super) instructions_at_tick: u64,
    is_in_sync: bool,
    /// Whether the last TSC packet was a virtual machine's.
    has_guest_tsc: bool,
    /// The start of a packet whose end has yet to come.
    carried: Vec<u8>,
}

impl<'a> Decoder<'a> {
    /// The first byte is at `offset` in its stream. `reference` is the TSC at about the time of the
    /// trace, or 0.
    pub fn new(config: &'a Config, offset: u64, reference: u64) -> Self {
        Self::with(Cow::Borrowed(config), offset, reference)
    }

    /// The same, for a decoder that may have to own its configuration.
    pub fn with(config: Cow<'a, Config>, offset: u64, reference: u64) -> Self {
        Self {
            timer: Timer::new(&config, reference),
            config,
            parser: Parser::default(),
            flow: Flow::default(),
            offset,
            cyc_end: u64::MAX,
            instructions_at_tick: 0,
            is_in_sync: false,
            has_guest_tsc: false,
            carried: Vec::new(),
        }
    }

    /// Takes newer filters and times. The rest of `config` must be as before.
    pub fn update(&mut self, config: Config) {
        self.config = Cow::Owned(config);
    }

    pub fn push(&mut self, mut bytes: &[u8], walker: &mut Walker) {
        while !self.carried.is_empty() && !bytes.is_empty() {
            let mut joined = std::mem::take(&mut self.carried);
            let (carried, added) = (joined.len(), bytes.len().min(LOOKAHEAD));
            joined.extend_from_slice(&bytes[..added]);
            let used = self.decode(&joined, false, walker);
            if used < carried {
                joined.drain(..used);
                self.carried = joined;
            }
            bytes = &bytes[used.checked_sub(carried).unwrap_or(added)..];
        }
        let used = self.decode(bytes, false, walker);
        self.carried.extend_from_slice(&bytes[used..]);
    }

    /// The stream ends here, possibly in mid-packet.
    pub fn finish(&mut self, walker: &mut Walker) {
        let carried = std::mem::take(&mut self.carried);
        let used = self.decode(&carried, true, walker);
        self.offset += (carried.len() - used) as u64;
        self.is_in_sync = false;
        walker.catch_up();
    }

    /// The stream goes on with `next`, from a PSB that another decoder starts at. Runs up to there.
    pub fn hand_over(&mut self, next: &[u8], walker: &mut Walker) {
        let mut joined = std::mem::take(&mut self.carried);
        let own = joined.len();
        joined.extend_from_slice(next);
        let mut at = 0;
        while let Ok((packet, len)) = self.parser.parse(&joined[at..]) {
            let is_status = self.flow.binding == Binding::Sync || at == own;
            if at < own && at + len > own && self.is_in_sync {
                self.lose_sync(walker);
            }
            if !self.is_in_sync || at >= own && !(is_status && packet.can_be_status()) {
                break;
            }
            self.apply(packet, len, at < own, walker);
            at += len;
        }
        walker.catch_up();
    }

    /// Decodes whole packets, and says how many bytes they took.
    fn decode(&mut self, bytes: &[u8], is_last: bool, walker: &mut Walker) -> usize {
        let mut at = 0;
        while at < bytes.len() {
            if !self.is_in_sync {
                let skipped = self.seek(&bytes[at..], is_last);
                walker.skip(skipped as u64);
                self.offset += skipped as u64;
                at += skipped;
                if !self.is_in_sync {
                    break;
                }
            }
            if self.can_decode_fast(walker) {
                at += self.decode_common(&bytes[at..], walker);
            }
            match self.parser.parse(&bytes[at..]) {
                Ok((packet, len)) => {
                    self.apply(packet, len, true, walker);
                    at += len;
                }
                Err(Fault::Incomplete) => break,
                Err(Fault::Invalid) => self.lose_sync(walker),
            }
        }
        at
    }

    /// Looks for a PSB, and says how many bytes cannot be part of one.
    fn seek(&mut self, bytes: &[u8], is_last: bool) -> usize {
        match find_sync(bytes) {
            Some(at) if is_last || at + PSB.len() + 2 <= bytes.len() => {
                self.is_in_sync = true;
                at
            }
            _ if is_last => bytes.len(),
            _ => bytes.len().saturating_sub(LOOKAHEAD),
        }
    }

    #[cold]
    fn lose_sync(&mut self, walker: &mut Walker) {
        if walker.logging() {
            walker.log(format_args!("{:08x} BAD", self.offset));
        }
        walker.gap(Gap::BadPacket);
        (self.is_in_sync, self.parser, self.flow) = (false, Parser::default(), Flow::default());
        self.timer.interrupt();
    }

    /// `is_own` is false for a packet that another decoder will count.
    fn apply(&mut self, packet: Packet, len: usize, is_own: bool, walker: &mut Walker) {
        let (offset, before) = (self.offset, walker.position());
        self.offset += len as u64;
        if is_own {
            walker.count_packets(1);
            if walker.logging() && packet != Packet::Pad {
                walker.log(format_args!("{offset:08x} {}", Described(packet, self.flow.last_ip)));
            }
        }
        match packet {
            Packet::Pad => {
                if self.cyc_end == offset {
                    self.cyc_end = offset.wrapping_add(1);
                }
            }
            Packet::Tsc(tsc) if !self.is_in_guest() => self.take_tsc(tsc, walker),
            Packet::Tma { .. } if self.has_guest_tsc => {}
            Packet::Tma { crystal, fast } if !self.is_in_guest() => self.timer.tma(crystal, fast),
            Packet::Mtc(mtc) => {
                let is_counted = self.cyc_end == offset;
                self.tick(walker, |timer| timer.mtc(mtc, is_counted));
            }
            Packet::Cyc(cycles) => {
                self.cyc_end = self.offset;
                self.tick(walker, |timer| timer.cyc(cycles));
            }
            Packet::Cbr(ratio) => self.timer.cbr(ratio),
            _ if self.take_ptwrite(packet, walker) => {}
            _ if walker.quick() => self.decode_quick(packet, is_own, walker),
            _ => self.follow(packet, walker),
        }
        let is_wasted = walker.is_lost()
            && match packet {
                Packet::Tnt(_) => before == Position::Unknown,
                Packet::Tip(_) => before != Position::Pending,
                _ => self.flow.is_enabled,
            };
        if is_own
            && is_wasted
            && self.flow.binding != Binding::Sync
            && self.flow.resume_at.is_none()
        {
            walker.skip(len as u64);
        }
    }

    fn take_tsc(&mut self, tsc: u64, walker: &mut Walker) {
        self.has_guest_tsc = self.config.times.as_ref().is_some_and(|times| {
            let (time, earliest) =
                (self.timer.time_of(tsc), self.timer.last_tsc_time().max(*times.start()));
            time < earliest.saturating_sub(TSC_SLACK_NS)
                || time > times.end().saturating_add(TSC_SLACK_NS)
        });
        if !self.has_guest_tsc {
            self.tick(walker, |timer| timer.tsc(tsc));
        } else if self.timer.time() == 0 {
            // With no time there is no telling whose code follows, so this is no place to start.
            (self.is_in_sync, self.parser, self.flow) = (false, Parser::default(), Flow::default());
        }
    }

    #[inline(always)]
    pub(super) fn tick(&mut self, walker: &mut Walker, update: impl FnOnce(&mut Timer)) {
        update(&mut self.timer);
        self.instructions_at_tick = walker.instructions();
        // A flow that has yet to be resumed starts at the time when its address was given.
        if self.flow.resume_at.is_none() {
            walker.set_time_of_next_decision(self.timer.time());
        }
    }
}

impl Packet {
    /// Whether the packet may be part of PSB+.
    pub(super) fn can_be_status(self) -> bool {
        use Packet::*;
        matches!(self, Psb | PsbEnd | Pad | Tsc(_) | Tma { .. } | Mtc(_) | Cyc(_) | Cbr(_) | Mnt(_))
            || matches!(self, Fup(_) | ModeExec { .. } | ModeTsx { .. } | Pip { .. } | Vmcs(_))
    }
}
