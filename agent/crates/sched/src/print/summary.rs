//! The summaries of `perf sched timehist`, as its text and as JSON.

use std::collections::BTreeMap;

use serde_json::json;

use super::Layout;
use super::put::Put;
use super::text::{self, TASK_WIDTH};
use crate::summary::{CpuSummary, Summary, TaskSummary};

const UNKNOWN_IDLE: &str = "for an unknown time: no switch was recorded on it\n";

type Stacks<'a> = &'a mut dyn FnMut(u32) -> Vec<String>;

pub(super) fn text(layout: &Layout, out: &mut Vec<u8>, all: &Summary, cpus: u32, stack: Stacks) {
    let (title, columns) = match (all.idle_only, layout.state) {
        (true, _) => (
            "Idle-time",
            "sched-out    idle-time   min-idle    avg-idle    max-idle  stddev  migrations",
        ),
        (_, true) => {
            ("Wait-time", " sched-in     run-time      sleep      iowait     preempt       delay")
        }
        _ => (
            "Runtime",
            " sched-in     run-time    min-run     avg-run     max-run  stddev  migrations",
        ),
    };
    let shows_waits = layout.state && !all.idle_only;
    out.formatted(format_args!("\n{title} summary\n{:>TASK_WIDTH$}  parent  {columns}\n", "comm"));
    out.spaces(TASK_WIDTH + 12).text("(count)       (msec)     (msec)      (msec)      (msec)");
    out.spaces(7).text(if shows_waits { "(msec)\n" } else { "%\n" }).text(&"-".repeat(117));
    out.text(if all.tasks.is_empty() { "\n<no still running tasks>\n" } else { "\n" });
    for task in &all.tasks {
        task_line(out, task, shows_waits);
    }
    if all.is_partial {
        return;
    }

    out.text("\nIdle stats:\n");
    for CpuSummary { cpu, idle, was_busy, .. } in &all.cpus {
        out.formatted(format_args!("    CPU {cpu:2} idle "));
        if idle.count == 0 && !was_busy {
            out.text(if all.silent_cpus_are_idle { "entire time window\n" } else { UNKNOWN_IDLE });
            continue;
        }
        if idle.count > 0 && idle.known_total().is_none() {
            out.text("for an unknown time: the start of its idle time was not recorded\n");
            continue;
        }
        let percent = 100.0 * idle.total as f64 / all.span.max(1) as f64;
        out.text("for ").milliseconds(idle.total, 6);
        out.formatted(format_args!(" msec  ({percent:6.2}%)\n"));
    }
    if all.idle_only && layout.stack {
        out.text("\nIdle stats by callchain:\n");
        all.cpus.iter().for_each(|cpu| idle_stack_lines(out, cpu, stack));
    }
    let (switches, run) = totals(all);
    out.text("\n    Total number of unique tasks: ").number(all.tasks.len());
    out.text("\nTotal number of context switches: ").number(switches);
    out.text("\n           Total run time (msec): ").milliseconds(run, 2);
    out.text("\n    Total scheduling time (msec): ").milliseconds(all.span, 2);
    out.text(" (x ").number(cpus).text(")\n");
}

fn task_line(out: &mut Vec<u8>, TaskSummary { task, parent, sums }: &TaskSummary, waits: bool) {
    let mut name = Vec::new();
    text::task(&mut name, Some(task));
    out.spaces(TASK_WIDTH.saturating_sub(name.len())).append(&mut name);
    let runs = sums.runs;
    out.formatted(format_args!("   {:5}  {:9} ", parent.map_or(-1, i64::from), runs.count));
    out.known_milliseconds(runs.known_total(), 8);
    if waits {
        for wait in [sums.sleep, sums.iowait, sums.preempted] {
            out.milliseconds(wait, 6).text(" ");
        }
        out.known_milliseconds(sums.delay, 6).text("\n");
    } else {
        for run in [runs.min, runs.mean(), runs.max] {
            out.known_milliseconds(run, 6).text(" ");
        }
        // As in perf, a single time slice has no spread.
        match runs.mean().map(|_| runs.relative_error().unwrap_or(0.0)) {
            Some(error) => out.formatted(format_args!(" {error:5.2}")),
            None => out.text("     -"),
        };
        out.formatted(format_args!("   {:5}\n", sums.migrations));
    }
}

fn idle_stack_lines(out: &mut Vec<u8>, cpu: &CpuSummary, stack: Stacks) {
    out.formatted(format_args!("  CPU {:2}:", cpu.cpu)).milliseconds(cpu.idle.total, 6);
    out.text(" msec\n  Idle time (msec)     Count  Callchains\n  ----------------  --------  ");
    out.text(&"-".repeat(50)).text("\n");
    for (functions, (total, count)) in idle_stacks(cpu, stack) {
        out.text("  ").milliseconds(total, 12);
        out.formatted(format_args!(" {count:8}  {}\n", functions.join(" <- ")));
    }
    out.text("\n");
}

/// The idle time and count of each list of functions, longest first.
fn idle_stacks(cpu: &CpuSummary, stack: Stacks) -> Vec<(Vec<String>, (u64, u64))> {
    let mut merged: BTreeMap<_, (u64, u64)> = BTreeMap::new();
    for (number, runs) in &cpu.idle_by_stack {
        let (total, count) = merged.entry(stack(*number)).or_default();
        (*total, *count) = (total.saturating_add(runs.total), *count + runs.count);
    }
    let mut stacks: Vec<_> = merged.into_iter().collect();
    stacks.sort_by_key(|(_, (total, _))| !total);
    stacks
}

/// The number of switches, and the tasks' run time.
fn totals(all: &Summary) -> (u64, u64) {
    let runs = || all.tasks.iter().map(|task| task.sums.runs);
    let idle = all.cpus.iter().map(|cpu| cpu.idle);
    let switches = runs().chain(idle).map(|runs| runs.count).sum();
    (switches, runs().map(|runs| runs.total).fold(0, u64::saturating_add))
}

pub(super) fn json(out: &mut Vec<u8>, all: &Summary, stack: Stacks) {
    for TaskSummary { task, parent, sums } in &all.tasks {
        let runs = &sums.runs;
        let line = json!({
            "summary": if all.idle_only { "idle_after_task" } else { "task" },
            "tid": task.tid, "pid": task.pid, "comm": task.name.text(), "parent": parent,
            "count": runs.count, "unknown_runs": runs.unknown,
            "run_ns": runs.known_total(), "min_run_ns": runs.min,
            "avg_run_ns": runs.mean(), "max_run_ns": runs.max,
            "stddev_percent": runs.relative_error(), "migrations": sums.migrations,
            "sleep_ns": sums.sleep, "iowait_ns": sums.iowait, "preempt_ns": sums.preempted,
            "delay_ns": sums.delay,
        });
        out.json(&line).text("\n");
    }
    if all.is_partial {
        return;
    }
    for summary @ CpuSummary { cpu, idle, was_busy, .. } in &all.cpus {
        let known = (idle.max.is_some() || idle.count == 0 && *was_busy).then_some(idle.total);
        let line = json!({ "summary": "cpu", "cpu": cpu, "idle_ns": known, "count": idle.count });
        out.json(&line).text("\n");
        for (functions, (total, count)) in idle_stacks(summary, stack) {
            let line = json!({
                "summary": "idle_after_stack",
                "cpu": cpu, "idle_ns": total, "count": count, "stack": functions,
            });
            out.json(&line).text("\n");
        }
    }
    let (switches, run) = totals(all);
    let line = json!({
        "summary": "total",
        "tasks": all.tasks.len(), "switches": switches, "run_ns": run, "span_ns": all.span,
    });
    out.json(&line).text("\n");
}
