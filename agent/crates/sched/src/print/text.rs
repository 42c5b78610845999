//! The lines of `perf sched timehist`, space for space.

use super::put::Put;
use super::{Labels, Layout};
use crate::{Line, Row, Task};

pub(super) const TASK_WIDTH: usize = 30;
const PRIO_WIDTH: usize = 8;

pub(super) fn header(layout: &Layout, out: &mut Vec<u8>) {
    let rule = "-".repeat(TASK_WIDTH);
    let lines = [
        ["time", "cpu", "task name", "prio", "wait time", "sch delay", "run time", "pre-mig time"],
        ["", "", "[tid/pid]", "", "(msec)", "(msec)", "(msec)", "(msec)"],
        [15, 6, TASK_WIDTH, PRIO_WIDTH, 9, 9, 9, 9].map(|width| &rule[..width]),
    ];
    let rest = [("state", "  cgroup"), ("", ""), ("-----", "  ------")];
    for (line, (titles, (state, cgroup))) in lines.into_iter().zip(rest).enumerate() {
        let [time, cpu, task, prio, wait, delay, run, pre_migration] = titles;
        out.formatted(format_args!("{time:>15} {cpu:>6} "));
        if let Some(cpus) = layout.cpu_visual {
            let mark = |cpu: u32| [b"0123456789abcdef"[cpu as usize % 16], b' ', b'-'][line];
            out.text(" ").extend((0..=cpus).map(mark));
            out.text(" ");
        }
        out.formatted(format_args!(" {task:TASK_WIDTH$}"));
        if layout.prio {
            out.formatted(format_args!("  {prio:PRIO_WIDTH$}"));
        }
        out.formatted(format_args!("  {wait:>9}  {delay:>9}  {run:>9}"));
        if layout.pre_migration {
            out.formatted(format_args!("  {pre_migration:>9}"));
        }
        if layout.state {
            out.formatted(format_args!("  {state:5}"));
        }
        out.text(if layout.cgroup { cgroup } else { "" }).text("\n");
    }
}

#[inline]
pub(super) fn row(layout: &Layout, out: &mut Vec<u8>, row: &Row, labels: Labels) {
    let is_idle = row.task.is_idle();
    time_and_cpu(out, row.time, row.cpu);
    if let Some(cpus) = layout.cpu_visual {
        visual(out.text(" "), cpus, row.cpu, if is_idle { "i" } else { "s" }).text(" ");
    }
    out.text(" ").column(TASK_WIDTH, |out| {
        if is_idle { out.text("<idle>") } else { task(out, Some(&row.task)) }
    });
    out.text(" ");
    if layout.prio {
        out.text(" ").column(PRIO_WIDTH, |out| prio(out, row)).text(" ");
    }
    for time in [row.wait, row.delay, row.run] {
        duration(layout, out, time);
    }
    if layout.pre_migration {
        duration(layout, out, row.pre_migration);
    }
    if layout.state {
        out.prefix(&[b' ', b' ', b' ', b' ', b' ', row.state.0, b' '], 7);
    }
    if layout.cgroup {
        out.text(" ").text(labels.cgroup.unwrap_or("?"));
    }
    if layout.next {
        out.text(" ").column(TASK_WIDTH, |out| match &row.next {
            Some(next) if next.is_idle() && next.name.is_empty() => {
                out.text("next: swapper/").number(row.cpu).text("[0]")
            }
            Some(next) => {
                out.text("next: ").name(&next.name).text("[").aligned(next.tid.into(), 0).text("]")
            }
            None => out.text("next: ?"),
        });
    } else if layout.wakeups {
        out.spaces(2 + TASK_WIDTH);
    }
    if layout.stack && !is_idle {
        out.text("  ");
        for (depth, function) in labels.stack.iter().enumerate() {
            out.text(if depth == 0 { " " } else { " <- " }).text(function);
        }
    }
    out.text("\n");
}

pub(super) fn event(layout: &Layout, out: &mut Vec<u8>, line: &Line) {
    let by = |out: &mut Vec<u8>, by: Option<&Task>| {
        out.text(" ").column(TASK_WIDTH, |out| task(out, by)).spaces(35);
    };
    match line {
        Line::Row(_) => return,
        Line::Wakeup { time, cpu, wakeup } => {
            time_and_cpu(out, *time, *cpu);
            out.spaces(layout.cpu_visual.map_or(0, |cpus| cpus as usize + 3));
            by(out, wakeup.by.as_ref());
            task(out.text("awakened: "), Some(&wakeup.task));
        }
        Line::Migration { time, cpu, migration } => {
            time_and_cpu(out, *time, *cpu);
            if let Some(cpus) = layout.cpu_visual {
                visual(out.text("  "), cpus, *cpu, "m").text("  ");
            }
            by(out, migration.by.as_ref());
            task(out.text("migrated: "), Some(&migration.task));
            out.text(" cpu ").number(migration.from).text(" => ").number(migration.to);
        }
        Line::Lost { time, cpu, count } => {
            seconds(out, *time).text(" lost ").number(*count).text(" events on cpu ").number(*cpu);
        }
    }
    out.text("\n");
}

/// `name[tid]`, or `name[tid/pid]` for a thread. perf writes `:tid` for an unknown name.
#[inline]
pub(super) fn task<'a>(out: &'a mut Vec<u8>, task: Option<&Task>) -> &'a mut Vec<u8> {
    let Some(task) = task else { return out.text(":-1[-1]") };
    match (task.is_idle(), task.name.is_empty()) {
        (true, _) => return out.text("swapper"),
        (_, true) => out.text(":").number(task.tid),
        _ => out.name(&task.name),
    };
    out.text("[").aligned(task.tid.into(), 0);
    if let Some(pid) = task.pid.filter(|&pid| pid != task.tid) {
        out.text("/").aligned(pid.into(), 0);
    }
    out.text("]")
}

/// Scripts parse perf's layout, which has 0.000 for what is unknown.
#[inline(always)]
fn duration(layout: &Layout, out: &mut Vec<u8>, time: Option<u64>) {
    out.known_milliseconds(if layout.marks_unknown { time } else { time.or(Some(0)) }, 6);
}

#[inline]
fn seconds(out: &mut Vec<u8>, time: u64) -> &mut Vec<u8> {
    out.aligned(time / 1_000_000_000, 8).text(".").triple(time / 1_000_000).triple(time / 1000)
}

#[inline]
fn time_and_cpu(out: &mut Vec<u8>, time: u64, cpu: u32) {
    seconds(out, time).text(" [").aligned((cpu / 1000).into(), 0).triple(cpu.into()).text("] ");
}

/// perf draws one column more than there are CPUs.
fn visual<'a>(out: &'a mut Vec<u8>, cpus: u32, cpu: u32, mark: &str) -> &'a mut Vec<u8> {
    out.spaces(cpu as usize).text(mark).spaces(cpus.saturating_sub(cpu) as usize)
}

fn prio<'a>(out: &'a mut Vec<u8>, row: &Row) -> &'a mut Vec<u8> {
    match (row.prio_in, row.prio) {
        (Some(before), Some(now)) if before != now => out.number(before).text("->").number(now),
        (_, Some(now)) => out.number(now),
        (_, None) => out.text("?"),
    }
}
