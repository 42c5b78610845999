//! The deformatter, against a formatter that takes every liberty.

use proptest::prelude::*;
use runlag_decode::coresight::{BytesById, Deformatter, Framing};

const FULL_SYNC: &[u8] = b"\xff\xff\xff\x7f";

/// Frames for bytes with their ids, padded with the id 0.
pub fn format(bytes: impl IntoIterator<Item = (u8, u8)>) -> Vec<u8> {
    let (mut frames, mut current) = (Vec::new(), None);
    let mut bytes = bytes.into_iter().peekable();
    while bytes.peek().is_some() {
        let mut extra = 0;
        for pair in 0..8 {
            let (id, byte) = bytes.peek().copied().unwrap_or((0, 0));
            if current != Some(id) {
                frames.push(id << 1 | 1);
                frames.extend((pair < 7).then(|| bytes.next().map_or(0, |_| byte)));
                current = Some(id);
                continue;
            }
            bytes.next();
            let next = bytes.peek().map_or(0, |&(id, _)| id);
            if next == id || pair == 7 {
                extra |= (byte & 1) << pair;
                frames.push(byte & !1);
                frames.extend((pair < 7).then(|| bytes.next().map_or(0, |(_, byte)| byte)));
            } else {
                // The change takes effect after the byte behind it.
                extra |= 1 << pair;
                frames.extend([next << 1 | 1, byte]);
                current = Some(next);
            }
        }
        frames.push(extra);
    }
    frames
}

fn unframe(framing: Framing, frames: &[u8], piece_size: usize) -> BytesById {
    let (mut deformatter, mut by_id) = (Deformatter::new(framing), BytesById::default());
    frames.chunks(piece_size).for_each(|piece| deformatter.push(piece, &mut by_id));
    by_id
}

fn mixed_bytes() -> impl Strategy<Value = Vec<(u8, u8)>> {
    let run = (1..4u8, prop::collection::vec(any::<u8>(), 1..40));
    let with_id = |(id, bytes): (u8, Vec<u8>)| bytes.into_iter().map(move |byte| (id, byte));
    let runs = prop::collection::vec(run, 0..60);
    runs.prop_map(move |runs| runs.into_iter().flat_map(with_id).collect())
}

fn check(by_id: &BytesById, bytes: &[(u8, u8)]) {
    for id in 1..4 {
        let own = bytes.iter().filter(|(of, _)| *of == id).map(|&(_, byte)| byte);
        assert_eq!(by_id.0[usize::from(id)].bytes, Vec::from_iter(own));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn memory_in_pieces_of_any_size(bytes in mixed_bytes(), size in 1..100usize) {
        check(&unframe(Framing::Memory, &format(bytes.clone()), size), &bytes);
    }

    #[test]
    fn a_port_with_syncs_anywhere(bytes in mixed_bytes(), size in 1..100usize, every in 1..30usize) {
        let mut port = [b"\x21junk", FULL_SYNC].concat();
        for (number, pair) in format(bytes.clone()).chunks(2).enumerate() {
            if number % every == 0 {
                port.extend(if number % 8 == 0 { FULL_SYNC } else { &FULL_SYNC[2..] });
            }
            port.extend(pair);
        }
        check(&unframe(Framing::of(&port), &port, size), &bytes);
        let probe: Vec<u8> = port.chunks(504).flat_map(|block| {
            [block, if block.len() == 504 { b"trailer!" } else { &[] }].concat()
        }).collect();
        check(&unframe(Framing::Dstream, &probe, size), &bytes);
    }
}

#[test]
fn a_barrier_forgets_the_id_and_is_noted_once() {
    let frames = [format([(1, 7)]), FULL_SYNC.repeat(8), vec![2; 16], format([(1, 8)])].concat();
    let by_id = unframe(Framing::of(&frames), &frames, 16);
    assert_eq!((&by_id.0[1].bytes, &by_id.0[1].barriers), (&vec![7, 8], &vec![1]));
}
