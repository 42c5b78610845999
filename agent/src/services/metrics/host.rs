//! The host-wide scheduler metrics.

use std::collections::BTreeMap;

use runlag_capture::{Capture, Distribution, TaskState, Totals};

use super::family::{Family, seconds};

pub fn families(capture: &Capture, totals: &Totals, bounds: &[u64]) -> Vec<Family> {
    let mut waits = BTreeMap::<_, Distribution>::new();
    for (state, wait) in &totals.wait {
        waits.entry(wait_label(*state)).or_default().add(wait);
    }
    let reach = capture.now().saturating_sub(capture.recorded_since());
    let longest = capture.longest_waits();
    vec![
        Family::new("runlag_sched_delay_seconds", "Time from runnable until running.").histogram(
            &[],
            bounds,
            &totals.delay,
        ),
        Family::new("runlag_run_seconds", "Length of one time slice on a CPU.").histogram(
            &[],
            bounds,
            &totals.run,
        ),
        waits.iter().fold(
            Family::new(
                "runlag_wait_seconds",
                "Time off a CPU between two time slices, delay included.",
            ),
            |family, (state, wait)| family.histogram(&[("state", state)], bounds, wait),
        ),
        Family::new("runlag_context_switches_total", "Switches, by why the task left the CPU.")
            .counter(&[("kind", "idle")], totals.idle_switches as f64)
            .counter(&[("kind", "involuntary")], totals.involuntary_switches as f64)
            .counter(&[("kind", "voluntary")], totals.voluntary_switches as f64),
        Family::new("runlag_migrations_total", "Moves of a task to another CPU.")
            .counter(&[], totals.migrations as f64),
        Family::new(
            "runlag_longest_pending_delay_seconds",
            "The longest delay that has not ended.",
        )
        .gauge(&[], seconds(longest.delay)),
        Family::new(
            "runlag_longest_starvation_seconds",
            "The longest delay that has not ended, without background tasks and throttled time.",
        )
        .gauge(&[], seconds(longest.starvation)),
        Family::new(
            "runlag_recorder_reach_seconds",
            "How far back the flight recorder goes on every CPU.",
        )
        .gauge(&[], seconds(reach)),
    ]
}

fn wait_label(state: TaskState) -> &'static str {
    match state {
        TaskState::Runnable | TaskState::Preempted => "runnable",
        TaskState::Sleeping => "sleeping",
        TaskState::Uninterruptible => "uninterruptible",
        TaskState::Idle => "idle",
        _ => "other",
    }
}
