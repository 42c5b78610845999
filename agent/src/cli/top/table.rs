//! The table of cgroups or tasks, and the lines about its selected row.

use std::sync::Arc;

use ratatui::layout::Constraint::{self, Fill, Length};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{self, Table};
use runlag_capture::Cause;

use super::aggregator::{HISTORY, Key, Row};
use super::app::{App, Order};
use super::heat::colour_of;
use super::occupancy::WaitReason;

/// A column's word for a cause, and a sentence's.
fn words(cause: Cause) -> (&'static str, &'static str) {
    match cause {
        Cause::OwnCgroup => ("own", "own cgroup"),
        Cause::OtherCgroup => ("other", "other cgroups"),
        Cause::KernelThread => ("kernel", "kernel threads"),
        Cause::Throttled => ("quota", "throttled"),
        Cause::IdleCpu => ("idle", "idle CPU"),
        Cause::Interrupt => ("irq", "interrupts"),
        Cause::Steal => ("steal", "steal"),
    }
}

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const FIGURE_WIDTH: u16 = 6;

#[derive(Clone, Copy)]
enum Column {
    Sortable(Order),
    Cgroup,
    Cause,
    Behind,
    History,
}

/// A duration in at most five characters, up to hours.
pub fn brief(time: u64) -> String {
    let (value, unit) = match time {
        ..999_500 => (time as f64 / 1e3, "us"),
        999_500..999_500_000 => (time as f64 / 1e6, "ms"),
        _ => (time as f64 / 1e9, "s"),
    };
    format!("{value:.*}{unit}", usize::from(value < 9.95))
}

fn brief_count(count: u64) -> String {
    match count {
        ..100_000 => count.to_string(),
        100_000..10_000_000 => format!("{}k", count / 1000),
        _ => format!("{}M", count / 1_000_000),
    }
}

fn columns(shows_tasks: bool, width: u16) -> Vec<(Column, u16)> {
    let figures = [Order::Total, Order::Count, Order::P50, Order::P99, Order::Max];
    let figures = figures.into_iter().filter(|&it| width >= 72 || it != Order::P50);
    let mut columns: Vec<_> = figures.map(|it| (Column::Sortable(it), FIGURE_WIDTH)).collect();
    let behind = |least_width| (20 + width.saturating_sub(least_width) / 3).min(48);
    let extras = match shows_tasks {
        true => [
            (Column::Behind, if width < 100 { 15 } else { behind(120) }, 64),
            (Column::Cgroup, 24, 120),
        ],
        false => [(Column::Cause, 11, 60), (Column::Behind, behind(100), 100)],
    };
    columns.extend(extras.iter().filter(|it| width >= it.2).map(|it| (it.0, it.1)));
    if width >= 80 {
        columns.push((Column::History, (8 + (width - 80) / 4).min(HISTORY as u16)));
    }
    let taken: u16 = columns.iter().map(|(_, width)| width + 1).sum();
    columns.insert(0, (Column::Sortable(Order::Name), width.saturating_sub(taken)));
    columns
}

pub fn table<'a>(app: &App, rows: &[&Row], width: u16) -> Table<'a> {
    let columns = columns(app.shows_tasks, width);
    let header = columns.iter().map(|&(column, _)| title(app, column));
    let row = |row: &&Row| {
        widgets::Row::new(columns.iter().map(|&(column, width)| cell(row, column, width.into())))
    };
    let widths: Vec<Constraint> =
        [Fill(1)].into_iter().chain(columns[1..].iter().map(|&(_, width)| Length(width))).collect();
    Table::new(rows.iter().map(row), widths)
        .header(widgets::Row::new(header).bold())
        .row_highlight_style(Style::new().on_dark_gray().bold())
}

fn title(app: &App, column: Column) -> Line<'static> {
    let order = match column {
        Column::Sortable(order) => order,
        Column::Cgroup => return "CGROUP".into(),
        Column::Cause => return "CAUSE".into(),
        Column::Behind => return "BEHIND".into(),
        Column::History => return Line::from("HISTORY").right_aligned(),
    };
    let name = match order {
        Order::Name if app.shows_tasks => "TASK",
        Order::Name => "CGROUP",
        Order::Total => "DELAY",
        Order::Count => "COUNT",
        Order::P50 => "P50",
        Order::P99 => "P99",
        Order::Max => "MAX",
    };
    let line = Line::from(format!("{}{name}", if order == app.order { "▾" } else { "" }));
    if order == Order::Name { line } else { line.right_aligned() }
}

fn cell(row: &Row, column: Column, width: usize) -> Line<'static> {
    let time = |time: Option<u64>| match time {
        Some(time @ 1_000_000..) => Line::from(brief(time).fg(colour_of(time))).right_aligned(),
        _ => Line::from(time.map_or("-".into(), brief)).right_aligned(),
    };
    let first = |shares: Vec<(String, u64)>| match shares.first() {
        Some((name, percent)) => {
            let name: String = name.chars().take(width - 5).collect();
            format!("{percent:>3}% {name}").into()
        }
        None => "   -".into(),
    };
    match column {
        Column::Sortable(Order::Name) => match (&row.key, row.name.rsplit_once('[')) {
            // The pid is the first to go.
            (Key::Task(tid), Some((name, _))) if Span::raw(&row.name).width() > width => {
                let tid = format!("[{tid}]");
                (shortened(name, width.saturating_sub(tid.len())) + &tid).into()
            }
            _ => shortened(&row.name, width).into(),
        },
        Column::Sortable(Order::Total) => Line::from(brief(row.total)).right_aligned(),
        Column::Sortable(Order::Count) => Line::from(brief_count(row.count)).right_aligned(),
        Column::Sortable(Order::P50) => time(row.p50),
        Column::Sortable(Order::P99) => time(row.p99),
        Column::Sortable(Order::Max) => time(row.max),
        Column::Cgroup => shortened(&row.label, width).into(),
        Column::Cause => first(causes(row, |(word, _)| word)),
        Column::Behind => first(reasons(row, width - 5)),
        Column::History => Line::from(sparkline(&row.history, width).cyan()),
    }
}

/// Cuts the middle out, as both ends of a path or a task's name tell it from others.
pub fn shortened(name: &str, width: usize) -> String {
    let width_of = |text: &str| Span::raw(text).width();
    if width_of(name) <= width {
        return name.into();
    }
    let cuts = || name.char_indices().map(|(at, _)| at);
    let head_width = if name.starts_with('/') { width / 4 } else { width / 2 };
    let head = cuts().take_while(|&at| width_of(&name[..at]) <= head_width).last().unwrap_or(0);
    let room = width.saturating_sub(width_of(&name[..head]) + 1);
    let tail = cuts().rev().take_while(|&at| width_of(&name[at..]) <= room).last();
    format!("{}…{}", &name[..head], &name[tail.unwrap_or(name.len())..])
}

fn sparkline(history: &[u64], width: usize) -> String {
    let peak = history.iter().take(width).max().map_or(1, |&peak| peak.max(1));
    let bar = |age: usize| match history.get(age) {
        None | Some(0) => ' ',
        Some(&total) => BARS[((total - 1) * BARS.len() as u64 / peak) as usize],
    };
    (0..width).rev().map(bar).collect()
}

/// Those of a percent or more, largest first.
fn shares(parts: impl Iterator<Item = (String, u64)>, whole: u64) -> Vec<(String, u64)> {
    let percent = |part: u64| (100.0 * part as f64 / whole.max(1) as f64).round() as u64;
    let mut shares: Vec<_> = parts.map(|(name, part)| (name, percent(part))).collect();
    shares.retain(|&(_, percent)| percent > 0);
    shares.sort_by_key(|&(_, percent)| std::cmp::Reverse(percent));
    shares
}

fn causes(row: &Row, name: fn((&'static str, &'static str)) -> &'static str) -> Vec<(String, u64)> {
    shares(
        Cause::ALL.into_iter().map(|it| name(words(it)).into()).zip(row.causes.0),
        row.causes.total(),
    )
}

/// A cgroup is shortened, or left out, to keep each within `width`.
fn reasons(row: &Row, width: usize) -> Vec<(String, u64)> {
    let name = |reason: &WaitReason<Arc<str>>| match reason {
        WaitReason::Tasks(name, cgroup) => {
            let start = format!("{} in ", name.text());
            match width.saturating_sub(Span::raw(&start).width()) {
                room if room < cgroup.len().min(6) => name.text().into_owned(),
                room => start + &shortened(cgroup, room),
            }
        }
        WaitReason::Quota => "(quota)".into(),
        WaitReason::IdleCpu => "(idle CPU)".into(),
        WaitReason::Interrupts => "(interrupts)".into(),
        WaitReason::Steal => "(steal)".into(),
        WaitReason::Unknown => "(unknown)".into(),
    };
    shares(row.reasons.iter().map(|(reason, time)| (name(reason), *time)), row.total)
}

pub fn details(row: &Row, is_task: bool, width: u16) -> Vec<Line<'static>> {
    let room = usize::from(width).saturating_sub(8);
    let listed = |shares: Vec<(String, u64)>| {
        let mut text = String::new();
        for (name, percent) in shares {
            let part = format!("{}{name} {percent}%", if text.is_empty() { "" } else { ", " });
            if Span::raw(&text).width() + Span::raw(&part).width() > room {
                break;
            }
            text += &part;
        }
        text
    };
    let line =
        |label: &str, text: String| Line::from(vec![format!("{label:<8}").dim(), text.into()]);
    let cgroup = line("Cgroup", shortened(&row.group, room));
    let behind = line("Behind", listed(reasons(row, room * 2 / 3)));
    match is_task {
        true => vec![line("Task", row.name.clone()), cgroup, behind],
        false => vec![cgroup, line("Causes", listed(causes(row, |(_, words)| words))), behind],
    }
}
