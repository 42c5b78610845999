//! `timehist`'s lines as JSON.

use super::put::Put;
use super::{Labels, Layout};
use crate::{Line, Row, State, Task};

#[inline]
pub(super) fn row(layout: &Layout, out: &mut Vec<u8>, row: &Row, labels: Labels) {
    start(out, row.time, row.cpu);
    task_fields(out.text(","), &row.task);
    optional(out.text(r#","wait_ns":"#), row.wait);
    optional(out.text(r#","delay_ns":"#), row.delay);
    optional(out.text(r#","run_ns":"#), row.run);
    match row.state {
        State(letter) if letter.is_ascii_alphabetic() => {
            out.text(r#","state":"#).prefix(&[b'"', letter, b'"'], 3)
        }
        _ => out.text(r#","state":null"#),
    };
    if layout.pre_migration {
        optional(out.text(r#","pre_migration_ns":"#), row.pre_migration);
    }
    if layout.prio {
        out.text(r#","prio":"#).json(&row.prio).text(r#","prio_in":"#).json(&row.prio_in);
    }
    if layout.next {
        task(out.text(r#","next":"#), row.next.as_ref());
    }
    if layout.cgroup {
        out.text(r#","cgroup":"#).json(&labels.cgroup);
    }
    if layout.stack {
        out.text(r#","stack":"#).json(&Some(labels.stack).filter(|stack| !stack.is_empty()));
    }
    out.text("}\n");
}

pub(super) fn event(out: &mut Vec<u8>, line: &Line) {
    match line {
        Line::Row(_) => return,
        Line::Wakeup { time, cpu, wakeup } => {
            task(start(out, *time, *cpu).text(r#","awakened":"#), Some(&wakeup.task));
            task(out.text(r#","by":"#), wakeup.by.as_ref());
        }
        Line::Migration { time, cpu, migration } => {
            task(start(out, *time, *cpu).text(r#","migrated":"#), Some(&migration.task));
            task(out.text(r#","by":"#), migration.by.as_ref());
            out.text(r#","from_cpu":"#).number(migration.from);
            out.text(r#","to_cpu":"#).number(migration.to);
        }
        Line::Lost { time, cpu, count } => {
            start(out, *time, *cpu).text(r#","lost":"#).number(*count);
        }
    }
    out.text("}\n");
}

#[inline]
fn start(out: &mut Vec<u8>, time: u64, cpu: u32) -> &mut Vec<u8> {
    out.text(r#"{"time_ns":"#).number(time).text(r#","cpu":"#).aligned(cpu.into(), 0)
}

fn task<'a>(out: &'a mut Vec<u8>, task: Option<&Task>) -> &'a mut Vec<u8> {
    let Some(task) = task else { return out.text("null") };
    task_fields(out.text("{"), task);
    out.text("}")
}

#[inline]
fn task_fields(out: &mut Vec<u8>, task: &Task) {
    out.text(r#""tid":"#).aligned(task.tid.into(), 0);
    optional(out.text(r#","pid":"#), task.pid.map(u64::from));
    out.text(r#","comm":"#);
    match &task.name {
        _ if task.is_idle() => out.text(r#""<idle>""#),
        name if name.is_empty() => out.text("null"),
        name if name.is_plain() => out.text("\"").name(name).text("\""),
        name => out.json(&name.text()),
    };
}

#[inline]
fn optional(out: &mut Vec<u8>, number: Option<u64>) {
    match number {
        Some(number @ ..100_000_000) => out.aligned(number, 0),
        Some(number) => out.number(number),
        None => out.text("null"),
    };
}
