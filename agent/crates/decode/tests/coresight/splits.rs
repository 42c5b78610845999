//! However a stream is cut, and by however many threads it is decoded, the result is the same.

use std::num::NonZeroUsize;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};
use runlag_decode::coresight::{Protocol, etm3};
use runlag_decode::{Detail, Options};

use crate::harness::*;

const DEPTH: u32 = 12;

/// Runs [`PROGRAM`] at random, and traces it with the liberties that hardware takes.
struct Core {
    random: TestRng,
    is_speculative: bool,
    trace: Vec<u8>,
    ranges: Vec<(u16, u16)>,
    at: u16,
    returns: Vec<u16>,
    uncommitted: u8,
    time: u32,
    /// How many more atoms may pass before the last sync gets its address.
    owed_address: Option<u32>,
}

impl Core {
    fn chance(&mut self, one_in: u32) -> bool {
        self.random.next_u32().is_multiple_of(one_in)
    }

    fn element(&mut self, packet: &[u8]) {
        self.trace.extend(packet);
        self.uncommitted += u8::from(self.is_speculative);
    }

    fn commit(&mut self) {
        if self.uncommitted > 0 {
            self.trace.extend([0x2d, std::mem::take(&mut self.uncommitted)]);
        }
    }

    fn block(&mut self) {
        let (end, taken) = match self.at {
            0x1000 => (0x1008, Some(0x1020)),
            0x1008 => (0x1010, self.chance(2).then_some(0x1000)),
            0x1010 => (0x101c, Some(if self.chance(2) { 0x101c } else { 0x1000 })),
            0x101c => (0x1020, Some(0x1000)),
            _ => (0x102c, Some(0x1008)),
        };
        match self.ranges.last_mut() {
            Some((_, last_end)) if *last_end == self.at => *last_end = end,
            _ => self.ranges.push((self.at, end)),
        }
        self.at = taken.unwrap_or(end);
        self.element(if taken.is_some() { E } else { N });
        let is_predicted = end == 0x102c && self.returns.pop().is_some();
        self.returns.extend((end == 0x1008).then_some(end));
        if self.owed_address == Some(0) {
            self.trace.extend(enter(self.at));
            self.returns.clear();
        } else if matches!(end, 0x101c | 0x102c) && !is_predicted {
            self.trace.extend(to(self.at));
        }
        self.owed_address = self.owed_address.and_then(|atoms| atoms.checked_sub(1));
    }

    fn distraction(&mut self) {
        if self.is_speculative && self.chance(8) {
            self.trace.extend([E, &to(0x9000), N, &[0x2e, 2]].concat());
        }
        if self.uncommitted > 6 || self.chance(4) {
            self.commit();
        }
        if self.chance(20) {
            self.time += 10;
            self.trace.extend(timestamp(self.time));
        }
        if self.owed_address.is_none() && self.chance(200) {
            self.trace.extend([&SYNC[..13], &[0x04, self.uncommitted]].concat());
            self.owed_address = Some(self.random.next_u32() % 4);
        }
    }
}

fn run_core(seed: u8, is_speculative: bool) -> (Vec<u8>, String) {
    let mut core = Core {
        random: TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]),
        is_speculative,
        trace: [SYNC, &enter(0x1000)].concat(),
        ranges: Vec::new(),
        at: 0x1000,
        returns: Vec::new(),
        uncommitted: 0,
        time: 0,
        owed_address: None,
    };
    while core.trace.len() < 40_000 {
        core.block();
        core.distraction();
    }
    core.commit();
    let ranges = core.ranges.iter().map(|(start, end)| format!("{start:x}-{end:x}"));
    (core.trace, Vec::from_iter(ranges).join(" "))
}

fn cut(detail: Detail, piece_size: usize, threads: usize) -> Options {
    let threads = NonZeroUsize::new(threads).unwrap();
    Options { detail, piece_size: Some(piece_size), threads, ..Options::default() }
}

/// Noise, with syncs and addresses that lead into the program.
fn noise() -> impl Strategy<Value = Vec<u8>> {
    let part = prop_oneof![
        prop::collection::vec(any::<u8>(), 1..4),
        prop::collection::vec(0xc0..=0xffu8, 1..8),
        (0x1000..0x1030u16).prop_map(|address| to(address).to_vec()),
        (0x1000..0x1030u16).prop_map(|address| [SYNC, &enter(address)].concat()),
        any::<u8>().prop_map(|low| [&SYNC[..12], &[0x08, low & 0x21, 0x10, 0, 0, 0]].concat()),
    ];
    prop::collection::vec(part, 0..100).prop_map(|parts| parts.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_cut_gives_the_truth(seed: u8, speculates: bool, size in 1..6000usize, threads in 1..4usize) {
        let (trace, truth) = run_core(seed, speculates);
        let protocol = ete(RETURN_STACK, if speculates { DEPTH } else { 0 });
        let memory = memory(&PROGRAM);
        let decode = |options| run(&memory, vec![stream(protocol, false, &trace)], &options);
        let (whole, expected) = decode(cut(Detail::Blocks, usize::MAX, 1));
        prop_assert!(whole.text() == truth);
        let (pieces, summary) = decode(cut(Detail::Blocks, size, threads));
        prop_assert!(pieces.lines == whole.lines);
        prop_assert_eq!(&summary.totals, &expected.totals);
        prop_assert_eq!(&decode(cut(Detail::Profile, size, threads)).1.totals.instructions, &expected.totals.instructions);
        let packets = |size| dump(stream(protocol, false, &trace), size);
        prop_assert!(packets(size) == packets(usize::MAX));
        prop_assert_eq!(packets(size).len() as u64, summary.totals.packets);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// `flow_of` compares the fast paths with the slow.
    #[test]
    fn noise_decodes_alike_in_any_detail(trace in noise(), is_tolerant: bool, kind in 0..4usize) {
        let old = |idr| etm3::Config::new(etm3::Registers { control: 3 << 28, ccer: 0, idr }).unwrap();
        let protocols = [ete(RETURN_STACK, 0), ete(0, 3), Protocol::Etm3(old(0x250)), Protocol::Etm3(old(0x310))];
        flow_of(&PROGRAM, protocols[kind], is_tolerant, &[&trace]);
    }
}
