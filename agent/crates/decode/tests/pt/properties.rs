//! However a trace is split, and on however many threads, the result is the same.

use std::num::NonZeroUsize;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use runlag_decode::pt::{Config, Decoder, Parser};
use runlag_decode::{Detail, Learnt, Options, Replay, Totals, Walker};

use crate::kit::{Heard, Listener, Scene, detail, packets};
use crate::machine::{Run, run};

fn scene(run: &Run) -> Scene {
    let config = Config { tsc_per_crystal: Some((0x100, 1)), ..Config::default() };
    Scene { config, ..Scene::new(&[&run.code]) }
}

fn damaged(trace: &str, damage: &[(Index, u8)]) -> Vec<u8> {
    let mut bytes = packets(trace);
    damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
    bytes
}

/// Feeds one decoder, and replays after each part as a live reader would.
fn feed<'a>(
    scene: &Scene,
    level: Detail,
    parts: impl Iterator<Item = &'a [u8]>,
) -> (Heard, Totals) {
    let (source, mut walker) = (Scene::source(0), Walker::new(&scene.sideband, level, false));
    walker.start(&source);
    let mut replay = Replay::new(&scene.sideband, &[source], 0..=u64::MAX);
    let (mut decoder, mut listener) =
        (Decoder::new(&scene.config, 0, 0), Listener(&scene.sideband, Heard::default()));
    for part in parts.map(Some).chain([None]) {
        match part {
            Some(part) => decoder.feed(part, &mut walker),
            None => decoder.finish(&mut walker),
        }
        replay.load(0, walker.take_batch());
        replay.play(0, u64::MAX, &mut listener);
    }
    replay.finish(&mut listener);
    (listener.1, replay.totals)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_decoded_run_is_the_true_one(seed: u64) {
        let run = run(seed, 4000);
        let decoded = scene(&run).decode(&[&run.trace]);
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
        let (scene, bytes) = (scene(&run), damaged(&run.trace, &damage));
        let parts = || {
            let mut rest = &bytes[..];
            sizes.iter().cycle().map_while(move |size| {
                rest.split_off(..rest.len().min(*size)).filter(|part| !part.is_empty())
            })
        };
        let whole = feed(&scene, Detail::Blocks, [&bytes[..]].into_iter());
        prop_assert_eq!(&feed(&scene, Detail::Profile, parts()).1, &whole.1);
        prop_assert_eq!(feed(&scene, Detail::Blocks, parts()), whole);
    }

    /// As in live decoding, where each round may fall to another thread.
    #[test]
    fn a_parked_walker_carries_on_with_what_another_has_learnt(
        seed: u64,
        size in 1..90_usize,
        damage in prop::collection::vec(any::<(Index, u8)>(), 0..3),
    ) {
        let run = run(seed, 2000);
        let (scene, bytes) = (scene(&run), damaged(&run.trace, &damage));
        let (source, sideband) = (Scene::source(0), &scene.sideband);
        let mut replay = Replay::new(sideband, std::slice::from_ref(&source), 0..=u64::MAX);
        let (mut decoder, mut listener) = (Decoder::new(&scene.config, 0, 0), Listener(sideband, Heard::default()));
        let (mut walker, mut other) = (Walker::knowing(sideband, Learnt::default()), Learnt::default());
        walker.start(&source);
        for part in bytes.chunks(size).map(Some).chain([None]) {
            match part {
                Some(part) => decoder.feed(part, &mut walker),
                None => decoder.finish(&mut walker),
            }
            replay.load(0, walker.take_batch());
            replay.play(0, u64::MAX, &mut listener);
            let (parked, learnt) = walker.park();
            walker = Walker::knowing(sideband, std::mem::replace(&mut other, learnt));
            parked.resume(&mut walker, &source);
        }
        replay.finish(&mut listener);
        prop_assert_eq!((listener.1, replay.totals), feed(&scene, Detail::Profile, bytes.chunks(size)));
    }

    #[test]
    fn a_stream_may_be_cut_at_any_sync_points(seed: u64, size in 1..2000_usize) {
        let run = run(seed, 4000);
        let (scene, traces) = (scene(&run), [packets(&run.trace)]);
        for level in [Detail::Quick, Detail::Profile, Detail::Blocks] {
            let [whole, cut] = [1 << 20, size].map(|size| scene.decode_with(&traces, &Options { piece_size: Some(size), ..detail(level) }));
            prop_assert_eq!((cut.totals, cut.functions), (whole.totals, whole.functions));
            prop_assert!(level == Detail::Profile || cut.heard == whole.heard);
        }
    }

    #[test]
    fn any_number_of_threads_gives_the_same(seed: u64, threads in 2..6_usize, damage in any::<[[(Index, u8); 3]; 3]>()) {
        let run = run(seed, 3000);
        let (scene, traces) = (scene(&run), damage.map(|damage| damaged(&run.trace, &damage)));
        for level in [Detail::Profile, Detail::Blocks] {
            let [one, many] = [1, threads].map(|threads| {
                let threads = NonZeroUsize::new(threads).unwrap();
                scene.decode_with(&traces, &Options { threads, piece_size: Some(200), ..detail(level) })
            });
            prop_assert_eq!((many.totals, many.functions, many.heard), (one.totals, one.functions, one.heard));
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
