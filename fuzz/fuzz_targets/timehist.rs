//! Any bytes as a scheduler recording, through every analysis and layout.

#![no_main]

use std::io::Cursor;

use runlag_perfdata::Reader;
use runlag_sched::latency::{Latency, SortKey};
use runlag_sched::print::{self, Labels, Layout};
use runlag_sched::{Filter, Line, Timehist, TimehistOptions, Window};
use runlag_schedfile::{Options, Recording, Result};

fn analyse(file: &[u8]) -> Result<()> {
    let options = Options { runtimes: true, stack_depth: Some(7), symfs: None };
    let mut recording = Recording::new(Reader::new(Cursor::new(file.to_vec()))?, options)?;
    let flag = |bit: u32| file.len() >> bit & 1 == 1;
    let window = Window { start: flag(0).then_some(1 << 32), stop: flag(1).then_some(1 << 40) };
    let (json, state, idle_only) = (flag(2), flag(3), flag(4));
    let layout = Layout { json, state, next: true, prio: true, ..Layout::default() };
    let (wakeups, migrations, summary, filter) = (true, true, true, Filter::default());
    let mut latency = Latency::new(window, filter.clone());
    let mut timehist =
        Timehist::new(TimehistOptions { window, filter, wakeups, migrations, idle_only, summary });
    let (mut events, mut out) = (Vec::new(), Vec::new());
    while let Ok(true) = recording.read(&mut events) {
        for event in &events {
            latency.process(event);
            timehist.process(event, |line| {
                layout.line(&mut out, &line, Labels::default());
                if let (Line::Row(row), Some(stacks)) = (line, recording.stacks()) {
                    stacks.lock().frames(row.stack);
                }
            });
        }
        out.clear();
    }
    layout.summary(&mut out, &timehist.summary(0), 0, &mut |_| Vec::new());
    let report = latency.report(flag(5), &[SortKey::Average]);
    print::latency_text(&mut out, &report);
    print::latency_json(&mut out, &report);
    assert!(str::from_utf8(&out).is_ok());
    Ok(())
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let _ = analyse(file);
});
