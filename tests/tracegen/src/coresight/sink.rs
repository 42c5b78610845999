//! How trace gets from the units into perf's rings.

use std::collections::BTreeMap;

use super::unit::Take;
use super::{Settings, Sink, frames};
use crate::recording::{AUX_OVERWRITE, AUX_TRUNCATED, Ring, Seen};
use crate::timeline::Timeline;

const AUX_UNFORMATTED: u64 = 0x100;
/// TRBE starts each record at a multiple of this, after Ignore packets.
const TRBE_ALIGNMENT: usize = 64;
const IGNORE: u8 = 0x70;

pub fn collect(
    timeline: &Timeline,
    settings: &Settings,
    takes: Vec<Take>,
    seen: &mut [Seen],
) -> Vec<Ring> {
    let mut rings = BTreeMap::new();
    for session in sessions(settings, takes) {
        let last = session.iter().max_by_key(|take| take.time.end).expect("a session has a take");
        let source = settings.scope.source(&timeline.stays[last.stay]);
        let ring = rings.entry(source).or_insert_with(|| Ring::new(source));
        let start = ring.bytes.len();
        let flags = if settings.sink == Sink::Trbe {
            ring.bytes.extend(&last.bytes);
            ring.bytes.resize(ring.bytes.len().next_multiple_of(TRBE_ALIGNMENT), IGNORE);
            AUX_UNFORMATTED
        } else {
            let has_wrapped = format(settings, &session, &mut ring.bytes, seen);
            if has_wrapped && !settings.is_snapshot { AUX_TRUNCATED } else { 0 }
        };
        let overwrite = if settings.is_snapshot { AUX_OVERWRITE } else { 0 };
        ring.announce(last.time.end, last.stay, flags | overwrite);
        ring.unbroken.push(start..ring.bytes.len());
    }
    rings.values_mut().for_each(|ring| ring.read_all(settings.watermark));
    rings.into_values().collect()
}

/// The takes of each AUX record. A shared sink is drained only when its last user stops.
fn sessions(settings: &Settings, mut takes: Vec<Take>) -> Vec<Vec<Take>> {
    takes.sort_by_key(|take| take.time.start);
    let (mut sessions, mut busy_until) = (Vec::<Vec<Take>>::new(), 0);
    for take in takes {
        let joins = settings.sink == Sink::Shared && take.time.start < busy_until;
        busy_until = busy_until.max(take.time.end);
        match sessions.last_mut().filter(|_| joins) {
            Some(session) => session.push(take),
            None => sessions.push(vec![take]),
        }
    }
    sessions
}

/// Appends a session's frames, or the last of them if the sink wrapped, and tells whether it did.
fn format(settings: &Settings, session: &[Take], out: &mut Vec<u8>, seen: &mut [Seen]) -> bool {
    let mut bursts = vec![];
    for (number, take) in session.iter().enumerate() {
        let mut start = 0;
        bursts.extend(
            take.bursts
                .iter()
                .map(|&(time, end)| (time, number, std::mem::replace(&mut start, end)..end)),
        );
    }
    bursts.sort_by_key(|(time, ..)| *time);
    let total: usize = session.iter().map(|take| take.bytes.len()).sum();
    let mut excess = total.saturating_sub(settings.sink_size);
    let has_wrapped = excess > 0;
    let (mut data, mut overwritten) = (vec![], vec![0; session.len()]);
    for (_, number, bytes) in bursts {
        let (take, lost) = (&session[number], excess.min(bytes.len()));
        (excess, overwritten[number]) = (excess - lost, overwritten[number] + lost);
        let id = settings.trace_id(take.cpu);
        data.extend(take.bytes[bytes][lost..].iter().map(|byte| (id, *byte)));
    }
    for (take, overwritten) in session.iter().zip(overwritten) {
        let sync = take.syncs.iter().find(|(offset, _)| *offset >= overwritten);
        let first = sync.map_or(usize::MAX, |(_, piece)| *piece);
        let before = take.pieces.iter().cloned().flatten().take_while(|piece| *piece < first);
        before.for_each(|piece| seen[piece] = Seen::No);
    }
    if has_wrapped {
        out.extend(frames::BARRIER.as_flattened());
    }
    frames::format(&data, out);
    has_wrapped
}
