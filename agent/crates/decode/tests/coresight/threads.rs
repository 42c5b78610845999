//! Whose trace it is, where Linux says less than the event asked for.

use std::sync::Arc;

use runlag_decode::coresight::{
    Buffer, Capture, Identity, Setup, ThreadIds, Timebase, Unit, UnitStream,
};
use runlag_decode::{Call, Context, Detail, Options, Sideband, Sink, Source, Stream, Thread};

use crate::harness::*;

const TRACE_ON: &[u8] = &[0x04];
const ONE: Thread = Thread { pid: 1, tid: 1 };
const OTHER: Thread = Thread { pid: 2, tid: 2 };

fn on_cpu_0(ids: ThreadIds, packets: &[&[u8]]) -> Vec<Box<dyn Stream>> {
    let trace = packets.concat();
    let buffer = Arc::new(Buffer::new(Arc::new(trace.clone()), 0..trace.len() as u64, None));
    let unit = Unit { trace_id: 1, protocol: ete(0, 0) };
    let capture = Capture { buffer, unit, thread: None, time: None, is_truncated: false };
    let (identity, timebase) =
        (Identity { ids, processes: None }, Timebase::Kernel(Arc::new(|it| it)));
    let setup = Setup { identity, timebase, is_tolerant: false };
    let source = Source { cpu: Some(0), ..Source::default() };
    vec![Box::new(UnitStream::new(source, setup, &Arc::default(), [capture].into_iter()))]
}

fn switch(sideband: &mut Sideband, time: u64, from: Thread, to: Thread) {
    sideband.switch_out(Some(0), time, from, Some(to));
    // As a cgroup's event does.
    sideband.start_trace(Some(0), time + 1, from);
    sideband.switch_in(Some(0), time + 2, to);
}

#[test]
fn switch_records_name_the_threads_while_the_unit_does_not() {
    let mut sideband = memory(&PROGRAM);
    switch(&mut sideband, 100, ONE, OTHER);
    switch(&mut sideband, 200, OTHER, ONE);
    for (ids, flag) in [(ThreadIds::ContextId, 0x80), (ThreadIds::Vmid, 0x40)] {
        let named = [&enter(0x1000)[..5], &[0x30 | flag, 9, 0, 0, 0]].concat();
        let run_at = |time, entry: &[u8]| [TRACE_ON, entry, &timestamp(time), E].concat();
        let unnamed = |time| run_at(time, &enter(0x1000));
        let packets: &[&[u8]] = &[
            SYNC,
            &run_at(50, &named),
            // An id that has not changed is left out.
            &unnamed(60),
            SYNC,
            &unnamed(150),
            &unnamed(250),
            SYNC,
            &run_at(260, &named),
        ];
        let (flow, _) = run(&sideband, on_cpu_0(ids, packets), &in_full());
        let tids = flow.lines.iter().map(|(context, _)| context.thread.map(|it| it.tid));
        assert_eq!(Vec::from_iter(tids), [9, 9, 2, 1, 9].map(Some), "{ids:?}");
    }
}

#[test]
fn a_start_of_tracing_does_not_bring_back_the_thread_that_is_leaving() {
    struct OffCpu(Vec<u64>);
    impl Sink for OffCpu {
        fn exit(&mut self, _: &Context, call: &Call) {
            self.0.push(call.off_cpu);
        }
    }
    let mut sideband = memory(&PROGRAM);
    switch(&mut sideband, 100, ONE, OTHER);
    switch(&mut sideband, 898, OTHER, ONE);
    let packets: &[&[u8]] = &[
        SYNC,
        &enter(0x1000),
        &timestamp(50),
        E,
        // An interrupt in the callee.
        &[0x06, 0x1d],
        &to(0x1024),
        TRACE_ON,
        &enter(0x1024),
        &timestamp(950),
        E,
        &to(0x1008),
        N,
    ];
    let (mut off_cpu, options) =
        (OffCpu(Vec::new()), Options { detail: Detail::Calls, ..in_full() });
    runlag_decode::decode(&sideband, on_cpu_0(ThreadIds::None, packets), &options, &mut off_cpu)
        .unwrap();
    assert_eq!(off_cpu.0.first(), Some(&800));
}
