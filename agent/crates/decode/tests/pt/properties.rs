//! However a trace is split, and on however many threads, the result is the same.

use std::num::NonZeroUsize;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use runlag_decode::pt::{Config, Decoder, Parser};
use runlag_decode::{CodeCache, Detail, Options, Replay, Totals, Walker};

use crate::harness::{Events, Fixture, Recorder, detail, packets};
use crate::machine::{Run, run};

fn fixture(run: &Run) -> Fixture {
    let config = Config { tsc_per_crystal: Some((0x100, 1)), ..Config::default() };
    Fixture { config, ..Fixture::new(&[&run.code]) }
}

fn damaged(trace: &str, damage: &[(Index, u8)]) -> Vec<u8> {
    let mut bytes = packets(trace);
    damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
    bytes
}

/// Pushes the parts to one decoder, and replays after each part as a live reader would.
fn push<'a>(
    fixture: &Fixture,
    level: Detail,
    parts: impl Iterator<Item = &'a [u8]>,
) -> (Events, Totals) {
    let (source, mut walker) = (Fixture::source(0), Walker::new(&fixture.sideband, level, false));
    walker.start(&source);
    let mut replay = Replay::new(&fixture.sideband, &[source], 0..=u64::MAX);
    let (mut decoder, mut recorder) =
        (Decoder::new(&fixture.config, 0, 0), Recorder(&fixture.sideband, Events::default()));
    for part in parts.map(Some).chain([None]) {
        match part {
            Some(part) => decoder.push(part, &mut walker),
            None => decoder.finish(&mut walker),
        }
        replay.load(0, walker.take_batch());
        replay.play(0, u64::MAX, &mut recorder);
    }
    replay.finish(&mut recorder);
    (recorder.1, replay.totals)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_decoded_run_is_the_true_one(seed: u64) {
        let run = run(seed, 4000);
        let decoded = fixture(&run).decode(&[&run.trace]);
        let entries = decoded.functions.into_iter().map(|(name, row)| (name, row.count)).collect();
        prop_assert_eq!((decoded.totals.instructions, decoded.totals.errors, entries), (run.instructions, 0, run.entries));
    }

    #[test]
    fn bytes_may_come_in_parts_of_any_size(
        seed: u64,
        sizes in prop::collection::vec(1..50_usize, 1..8),
        damage in prop::collection::vec(any::<(Index, u8)>(), 0..4),
    ) {
        let run = run(seed, 2000);
        let (fixture, bytes) = (fixture(&run), damaged(&run.trace, &damage));
        let parts = || {
            let mut rest = &bytes[..];
            sizes.iter().cycle().map_while(move |size| {
                rest.split_off(..rest.len().min(*size)).filter(|part| !part.is_empty())
            })
        };
        let whole = push(&fixture, Detail::Blocks, [&bytes[..]].into_iter());
        prop_assert_eq!(&push(&fixture, Detail::Profile, parts()).1, &whole.1);
        prop_assert_eq!(push(&fixture, Detail::Blocks, parts()), whole);
    }

    /// As in live decoding, where each round may fall to another thread.
    #[test]
    fn a_suspended_walker_resumes_with_the_cache_of_another(
        seed: u64,
        size in 1..90_usize,
        damage in prop::collection::vec(any::<(Index, u8)>(), 0..3),
    ) {
        let run = run(seed, 2000);
        let (fixture, bytes) = (fixture(&run), damaged(&run.trace, &damage));
        let (source, sideband) = (Fixture::source(0), &fixture.sideband);
        let mut replay = Replay::new(sideband, std::slice::from_ref(&source), 0..=u64::MAX);
        let (mut decoder, mut recorder) = (Decoder::new(&fixture.config, 0, 0), Recorder(sideband, Events::default()));
        let (mut walker, mut other) = (Walker::with_cache(sideband, CodeCache::default()), CodeCache::default());
        walker.start(&source);
        for part in bytes.chunks(size).map(Some).chain([None]) {
            match part {
                Some(part) => decoder.push(part, &mut walker),
                None => decoder.finish(&mut walker),
            }
            replay.load(0, walker.take_batch());
            replay.play(0, u64::MAX, &mut recorder);
            let (suspended, cache) = walker.suspend();
            walker = Walker::with_cache(sideband, std::mem::replace(&mut other, cache));
            suspended.resume(&mut walker, &source);
        }
        replay.finish(&mut recorder);
        prop_assert_eq!((recorder.1, replay.totals), push(&fixture, Detail::Profile, bytes.chunks(size)));
    }

    #[test]
    fn a_stream_may_be_cut_at_any_sync_points(seed: u64, size in 1..2000_usize) {
        let run = run(seed, 4000);
        let (fixture, traces) = (fixture(&run), [packets(&run.trace)]);
        for level in [Detail::Quick, Detail::Profile, Detail::Blocks] {
            let [whole, cut] = [1 << 20, size].map(|size| fixture.decode_with(&traces, &Options { piece_size: Some(size), ..detail(level) }));
            prop_assert_eq!((cut.totals, cut.functions), (whole.totals, whole.functions));
            prop_assert!(level == Detail::Profile || cut.events == whole.events);
        }
    }

    #[test]
    fn any_number_of_threads_gives_the_same(seed: u64, threads in 2..6_usize, damage in any::<[[(Index, u8); 3]; 3]>()) {
        let run = run(seed, 3000);
        let (fixture, traces) = (fixture(&run), damage.map(|damage| damaged(&run.trace, &damage)));
        for level in [Detail::Profile, Detail::Blocks] {
            let [one, many] = [1, threads].map(|threads| {
                let threads = NonZeroUsize::new(threads).unwrap();
                fixture.decode_with(&traces, &Options { threads, piece_size: Some(200), ..detail(level) })
            });
            prop_assert_eq!((many.totals, many.functions, many.events), (one.totals, one.functions, one.events));
        }
    }

    #[test]
    fn packets_are_the_same_in_bulk(seed: u64, damage in any::<[(Index, u8); 2]>()) {
        let bytes = damaged(&run(seed, 2000).trace, &damage);
        let (mut parser, mut at, mut one_by_one, mut in_bulk) = (Parser::default(), 0, Vec::new(), Vec::new());
        while let Ok((packet, len)) = parser.parse(&bytes[at..]) {
            one_by_one.push(packet);
            at += len;
        }
        prop_assert_eq!(Parser::default().for_each(&bytes, |packet| in_bulk.push(packet)), at);
        prop_assert_eq!(in_bulk, one_by_one);
    }
}
