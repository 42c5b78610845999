//! The arithmetic that the eBPF programs run, checked here where it can be observed.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use runlag_layout::{BUCKETS, Bounds, Readings, TimeCounter, split};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_duration_lands_in_the_first_bucket_that_holds_it(
        micros in prop::collection::btree_set(prop_oneof![0..1100u64, 0..20_000_000u64], 0..BUCKETS),
        anywhere in 0..1u64 << 62,
    ) {
        let given: Vec<_> = micros.iter().map(|micros| micros * 1000).collect();
        let bounds = Bounds::<BUCKETS>::new(&given);
        let edges = given.iter().flat_map(|&bound| [bound.saturating_sub(1), bound, bound + 1]);
        for value in edges.chain([anywhere, 1_023_000, 1_023_001]) {
            prop_assert_eq!(bounds.bucket(value), given.partition_point(|&bound| bound < value));
        }
    }

    #[test]
    fn causes_add_up_whatever_was_read(delay in 0..1u64 << 48, throttled: u64, [idle, kernel, own]: [u64; 3]) {
        prop_assert_eq!(split(delay, throttled, Readings { idle, kernel, own }).iter().sum::<u64>(), delay);
    }

    #[test]
    fn without_throttling_causes_are_the_times_that_passed(times: [u32; 4]) {
        let [own, other, kernel, idle] = times.map(u64::from);
        let causes = split(own + other + kernel + idle, 0, Readings { idle, kernel, own });
        prop_assert_eq!(causes, [own, other, kernel, 0, idle]);
    }

    #[test]
    fn a_time_counter_reads_the_same_running_and_stopped(boot in 0..1u64 << 58, spans: Vec<(u32, u32)>) {
        let (mut time_counter, mut now, mut total) = (TimeCounter::default(), boot, 0);
        for (pause, run) in spans {
            time_counter = time_counter.started(now + u64::from(pause));
            now += u64::from(pause) + u64::from(run);
            total += u64::from(run);
            prop_assert_eq!(time_counter.at(now), total);
            time_counter = time_counter.stopped(now);
            prop_assert_eq!(time_counter.at(now + 5), total);
        }
    }
}

#[test]
fn throttling_displaces_idle_time_before_a_neighbour() {
    assert_eq!(split(100, 80, Readings { idle: 80, kernel: 0, own: 0 }), [0, 20, 0, 80, 0]);
}
