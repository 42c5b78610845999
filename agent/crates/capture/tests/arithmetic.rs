//! The arithmetic that the eBPF programs run, checked here where it can be observed.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use runlag_layout::{
    BUCKETS, Bounds, CpuClocks, Interruptions, Readings, TimeCounter, deduct, split,
};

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
    fn causes_add_up_whatever_was_read(delay in 0..1u64 << 48, throttled: u64, [idle, kernel, own]: [u64; 3], [interrupt, steal]: [u64; 2]) {
        let mut causes = split(delay, throttled, Readings { idle, kernel, own });
        prop_assert_eq!(causes.iter().sum::<u64>(), delay);
        deduct(&mut causes, delay, Interruptions { interrupt: interrupt >> 17, steal: steal >> 17 });
        prop_assert_eq!(causes.iter().sum::<u64>(), delay);
    }

    #[test]
    fn without_throttling_causes_are_the_times_that_passed(times: [u32; 4]) {
        let [own, other, kernel, idle] = times.map(u64::from);
        let causes = split(own + other + kernel + idle, 0, Readings { idle, kernel, own });
        prop_assert_eq!(causes, [own, other, kernel, 0, idle, 0, 0]);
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
    assert_eq!(split(100, 80, Readings { idle: 80, kernel: 0, own: 0 }), [0, 20, 0, 80, 0, 0, 0]);
}

#[test]
fn interruptions_come_out_of_every_cause_but_throttling() {
    let mut causes = split(1600, 800, Readings { idle: 800, kernel: 0, own: 200 });
    deduct(&mut causes, 1600, Interruptions { interrupt: 400, steal: 200 });
    assert_eq!(causes, [125, 375, 0, 800, 0, 200, 100]);
}

/// Of a delay of 1,000 coarse units, whose clocks were `stale` at its start, and have wrapped since.
fn during(stale: u32, taken: u32, is_interrupt_exact: bool, waking: u64) -> [u64; 2] {
    let start = CpuClocks { updated: u32::MAX, interrupt: u32::MAX, steal: u32::MAX };
    let end = CpuClocks { updated: stale + 999, interrupt: taken - 1, steal: taken - 1 };
    let found = end.minus(start).during(1000 << 10, is_interrupt_exact, waking << 10);
    [found.interrupt >> 10, found.steal >> 10]
}

#[test]
fn what_was_taken_before_a_delay_is_not_its_cause() {
    assert_eq!(during(0, 600, false, 0), [600, 600]);
    assert_eq!(during(500, 600, false, 0), [400, 100]);
    assert_eq!(during(3000, 600, false, 0), [150, 0]);
    assert_eq!(during(3000, 600, true, 0), [600, 0]);
}

#[test]
fn steal_explains_a_slow_wake_up_however_long_the_cpu_was_idle() {
    assert_eq!(during(1 << 30, 600, true, 1000)[1], 600);
    assert_eq!(during(1 << 30, 600, true, 200)[1], 200);
}
