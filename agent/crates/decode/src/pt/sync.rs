//! Sync points: the PSB packets from which a stream can be decoded afresh.

use memchr::memmem;

use super::packet::{PSB, Packet, Parser};

/// How many bytes after a PSB's start are searched for its PSBEND.
pub(super) const LONGEST_PREAMBLE: usize = 256;
/// perf pads each buffer with zeros to a multiple of this.
const ALIGNMENT: usize = 8;

/// The offset of the first PSB.
pub fn find_sync(bytes: &[u8]) -> Option<usize> {
    let mut at = memmem::find(bytes, &PSB)?;
    // The packet before may end in the same two bytes, up to four times.
    for _ in 0..4 {
        if bytes[at + PSB.len()..].starts_with(&PSB[..2]) {
            at += 2;
        }
    }
    Some(at)
}

/// The status packets that follow the PSB at the start of `bytes`, if all of them are there.
fn preamble(bytes: &[u8]) -> Option<Vec<Packet>> {
    let mut bytes = &bytes[..bytes.len().min(LONGEST_PREAMBLE)];
    let (mut parser, mut packets) = (Parser::default(), Vec::new());
    loop {
        let (packet, len) = parser.parse(bytes).ok()?;
        if packet == Packet::PsbEnd {
            return Some(packets);
        }
        packets.push(packet);
        bytes = &bytes[len..];
    }
}

/// The TSC packet of the PSB at the start of `bytes`.
pub(super) fn tsc_at(bytes: &[u8]) -> Option<u64> {
    preamble(bytes)?
        .into_iter()
        .find_map(|it| if let Packet::Tsc(tsc) = it { Some(tsc) } else { None })
}

/// If the snapshot `later` repeats the end of `earlier`, an offset in each for the same place.
pub fn overlap(earlier: &[u8], later: &[u8]) -> Option<(usize, usize)> {
    let last = memmem::rfind_iter(earlier, &PSB).find(|&at| preamble(&earlier[at..]).is_some())?;
    let tail = &earlier[last..];
    let zeros = tail.iter().rev().take(ALIGNMENT - 1).take_while(|byte| **byte == 0).count();
    // The two are joined at the PSB, so that `later` still has one to be compared by in its turn.
    Some((last, memmem::find(later, &tail[..tail.len() - zeros])?))
}
