use std::sync::atomic::Ordering;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use runlag_layout::{self as layout, Record, Stamp, State, Subject};

use super::*;
use crate::mapped::Mapped;

const CPUS: usize = 3;
const LENGTH: usize = 64;
const LATER: u64 = u64::MAX;

fn rings() -> Rings {
    Rings::new(Mapped::anonymous(CPUS), Mapped::anonymous(CPUS * LENGTH), LENGTH as u32)
}

/// Writes a switch as the kernel side does, from the task numbered as its position to the next.
fn write(rings: &Rings, cpu: usize, time: u64) {
    let position = rings.cpus.word(cpu, 0).load(Ordering::Relaxed) >> 1;
    let tid = position as u32;
    let next = layout::Arrival { tid: tid + 1, prio: 121, delay: 7, ..layout::Arrival::UNMEASURED };
    let body =
        Body::Switch { state: State::Sleeping as u8, cgroup_id: 1, interrupted_share: 0, next };
    let record =
        Record::pack(position, time, Subject { tid, pid: 1, prio: 121, comm: [0; 2] }, body);
    for (at, word) in record.0.into_iter().enumerate() {
        let index = cpu * LENGTH + position as usize % LENGTH;
        rings.records.word(index, at * 8).store(word, Ordering::Relaxed);
    }
    rings.cpus.word(cpu, 0).store((position + 1) << 1, Ordering::Release);
}

#[test]
fn an_unfinished_hook_holds_back_later_events_of_other_cpus() {
    let rings = rings();
    let mut stream = Stream::new(&rings, 0);
    write(&rings, 0, 10);
    rings.cpus.word(0, 0).fetch_or(1, Ordering::Relaxed);
    write(&rings, 1, 30);
    let mut times = Vec::new();
    assert_eq!(stream.read(LATER, LATER, 9, |event| times.push(event.time())), Some(10));
    write(&rings, 0, 20);
    stream.read(LATER, LATER, 9, |event| times.push(event.time()));
    assert_eq!(times, [10, 20, 30]);
}

#[test]
fn a_stream_from_the_middle_knows_the_slice_in_progress() {
    let rings = rings();
    (1..=200).for_each(|time| write(&rings, 0, time * 10));
    let mut events = Vec::new();
    Stream::new(&rings, 1985).read(LATER, 1995, 9, |event| events.push(event));
    let [Event::Switch(switch)] = events[..] else { panic!("{events:?}") };
    assert_eq!((switch.time, switch.slice.unwrap().since), (1990, 1980));
}

#[test]
fn a_loss_is_reported_even_if_all_that_survives_is_past_the_end() {
    let rings = rings();
    let mut stream = Stream::new(&rings, 0);
    (1..=200).for_each(|time| write(&rings, 2, time));
    let mut events = Vec::new();
    assert_eq!(stream.read(LATER, 50, 9, |event| events.push(event)), Some(50));
    assert!(matches!(events[..], [Event::Lost { time: 50, cpu: 2, count: 50.. }]), "{events:?}");
}

fn subjects() -> impl Strategy<Value = Subject> {
    (0..1u32 << 22, 0..1u32 << 22, any::<u8>(), any::<[u64; 2]>()).prop_map(
        |(tid, pid, prio, comm)| Subject { tid, pid, prio, comm: [comm[0], comm[1] >> 8] },
    )
}

fn bodies() -> impl Strategy<Value = Body> {
    let wakers = prop_oneof![
        Just(0),
        (0..1u32 << 22, 0..8192u32).prop_map(|(tid, cpu)| layout::waker(tid, cpu))
    ];
    let arrivals = (
        0..1u32 << 22,
        any::<u8>(),
        any::<u64>(),
        0..=layout::UNKNOWN,
        wakers,
        (0..1024u16, 0..128u8, 0..128u8),
    )
        .prop_map(
            |(tid, prio, left, delay, waker, (throttled_share, interrupt_share, steal_share))| {
                layout::Arrival {
                    tid,
                    prio,
                    left: Stamp(left),
                    delay,
                    waker,
                    throttled_share,
                    interrupt_share,
                    steal_share,
                }
            },
        );
    prop_oneof![
        (0..16u8, any::<u32>(), 0..16u8, arrivals).prop_map(
            |(state, cgroup_id, interrupted_share, next)| Body::Switch {
                state,
                cgroup_id,
                interrupted_share,
                next
            }
        ),
        any::<(u16, u16, u32)>().prop_map(|(from, to, by_tid)| Body::Migration {
            from,
            to,
            by_tid
        }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn records_round_trip_and_torn_ones_are_refused(
        (position, time) in (0..1u64 << 50, 0..1u64 << 59),
        old in (subjects(), bodies()),
        new in (subjects(), bodies()),
        arrived in any::<[bool; 8]>(),
    ) {
        let wrapped = position + LENGTH as u64;
        let first = Record::pack(position, time, old.0, old.1);
        let second = Record::pack(wrapped, time.wrapping_add(1000), new.0, new.1);
        prop_assert_eq!(first.unpack(), (time, old.0, old.1));
        prop_assert!(first.is_whole(position) && !first.is_whole(wrapped));
        let torn = Record(std::array::from_fn(|at| if arrived[at] { second.0[at] } else { first.0[at] }));
        prop_assert_eq!(torn.is_whole(position), torn.0 == first.0);
        prop_assert_eq!(torn.is_whole(wrapped), torn.0 == second.0);
    }

    #[test]
    fn every_record_is_delivered_in_order_or_counted_as_lost(
        steps in prop::collection::vec((0..CPUS, 0..150usize, 0..100usize), 1..30)
    ) {
        let rings = rings();
        let mut stream = Stream::new(&rings, 0);
        let (mut events, mut time) = (Vec::new(), 0);
        for (cpu, writes, limit) in steps {
            for _ in 0..writes {
                time += 1;
                write(&rings, cpu, time);
            }
            stream.read(LATER, LATER, limit, |event| events.push(event));
        }
        while stream.read(LATER, LATER, 50, |event| events.push(event)).is_none() {}

        prop_assert!(events.is_sorted_by_key(Event::time));
        let mut positions = [0; CPUS];
        let mut is_after_gap = [true; CPUS];
        for event in events {
            match event {
                Event::Lost { cpu, count, .. } => {
                    positions[cpu as usize] += count;
                    is_after_gap[cpu as usize] = true;
                }
                Event::Switch(switch) => {
                    let cpu = switch.cpu as usize;
                    prop_assert_eq!(u64::from(switch.task.tid), positions[cpu]);
                    let arrived = switch.slice.map(|slice| slice.arrival.tid);
                    prop_assert_eq!(arrived, (!is_after_gap[cpu]).then_some(switch.task.tid));
                    positions[cpu] += 1;
                    is_after_gap[cpu] = false;
                }
                Event::Migration(_) => prop_assert!(false),
            }
        }
        prop_assert_eq!(positions.iter().sum::<u64>(), time);
    }
}
