//! A random scheduler that knows the true wait, delay and run of each time slice.

use proptest::prelude::*;
use runlag_sched::{Event, Kind, Migration, Row, State, Switch, Task, Wakeup};

pub const CPUS: u32 = 3;
const TASKS: u32 = 6;

#[derive(Debug, Default)]
pub struct Schedule {
    pub events: Vec<Event>,
    /// What a reader of all events can know.
    pub rows: Vec<Row>,
}

#[derive(Clone, Copy, Default)]
struct Life {
    is_running: bool,
    left: Option<u64>,
    ready: Option<u64>,
}

pub fn task(tid: u32) -> Task {
    Task::new(tid, Some(tid.next_multiple_of(2)), format!("task-{tid}").as_bytes())
}

pub fn schedules() -> impl Strategy<Value = Schedule> {
    let step = (1..5_000_000_u64, 0..CPUS, 0..=TASKS, 0..8_u8);
    prop::collection::vec(step, 20..400).prop_map(|steps| simulate(&steps))
}

fn simulate(steps: &[(u64, u32, u32, u8)]) -> Schedule {
    let mut schedule = Schedule::default();
    let mut lives = [Life::default(); (TASKS + 1 + CPUS) as usize];
    let life_of = |tid: u32, cpu: u32| if tid == 0 { TASKS + 1 + cpu } else { tid } as usize;
    // Each CPU's row in the making, and when it began.
    let mut slices = [(Row::default(), None::<u64>); CPUS as usize];
    let mut time = 1_000_000_000;
    for &(pause, cpu, tid, choice) in steps {
        time += pause;
        let (slice, since) = slices[cpu as usize];
        let (prev, life) = (task(slice.task.tid), lives[life_of(tid, cpu)]);
        let kind = if tid == prev.tid || life.is_running {
            continue;
        } else if tid != 0 && life.ready.is_none() {
            lives[tid as usize].ready = Some(time);
            Kind::Wakeup(Wakeup {
                task: task(tid),
                by: Some(prev),
                is_new: life.left.is_none(),
                target_cpu: None,
            })
        } else if tid != 0 && choice == 0 {
            Kind::Migration(Migration { task: task(tid), by: Some(prev), from: 0, to: cpu })
        } else {
            let states = [State::RUNNABLE, State::SLEEPING, State::UNINTERRUPTIBLE];
            let state = states[if prev.is_idle() { 0 } else { choice as usize % 3 }];
            let ago = |then: Option<u64>| then.map(|then| time - then);
            schedule.rows.push(Row { time, cpu, task: prev, run: ago(since), ..slice });
            let ready = (state == State::RUNNABLE).then_some(time);
            lives[life_of(prev.tid, cpu)] = Life { is_running: false, left: Some(time), ready };
            lives[life_of(tid, cpu)] = Life { is_running: true, ..Life::default() };
            let (next, wait, delay) = (task(tid), ago(life.left), ago(life.ready));
            slices[cpu as usize] = (Row { task: next, wait, delay, ..Row::default() }, Some(time));
            let prio = Some(120);
            Kind::Switch(Switch {
                prev,
                next,
                state,
                prev_prio: prio,
                next_prio: prio,
                ..Switch::default()
            })
        };
        schedule.events.push(Event { time, cpu, kind });
    }
    schedule
}
