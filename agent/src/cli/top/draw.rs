//! Lays the screen out.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, TableState};
use runlag_incident::LISTING_HEADER;
use runlag_text::escape;

use super::aggregator::Snapshot;
use super::app::{App, View};
use super::table::{brief, shortened};
use super::{heat, table};

pub fn screen(frame: &mut Frame, app: &mut App) {
    let [top, body, bottom] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(frame.area());
    frame.render_widget(headline(app), top);
    frame.render_widget(keys(app), bottom);
    app.page_lines = match app.views.last_mut() {
        Some(view) => draw_view(frame, view, body),
        None => draw_tables(frame, app, body),
    };
}

fn rule<'a>(title: impl Into<Line<'a>>) -> Block<'a> {
    let block = Block::new().borders(Borders::TOP).border_style(Style::new().dim());
    block.title(title).title_style(Style::new().not_dim())
}

fn headline(app: &App) -> Line<'static> {
    let Snapshot { all, seconds, is_from_agent, lost, .. } = &app.snapshot;
    let mut line = Line::from("runlag top ".bold());
    line += if app.held.is_some() {
        " PAUSED ".reversed()
    } else {
        Span::raw(if *is_from_agent { "(agent)" } else { "(standalone)" }).dim()
    };
    if *lost > 0 {
        line += format!("  {lost} events lost").red();
    }
    line += Span::raw(match (all.p50, all.p99, all.max) {
        (Some(p50), Some(p99), Some(max)) => {
            let (p50, p99, max) = (brief(p50), brief(p99), brief(max));
            format!("  {} delays in {seconds}s: p50 {p50}, p99 {p99}, max {max}", all.count)
        }
        _ if let Some(unmatched) = &app.unmatched => format!("  {unmatched}"),
        _ if *seconds == 0 => "  measuring".into(),
        _ => format!("  no delays in {seconds}s"),
    });
    line
}

fn keys(app: &App) -> Line<'static> {
    if app.is_typing {
        let typed = escape(app.filter.as_bytes());
        return Line::from(vec!["Filter: ".bold(), format!("{typed}█").into()]);
    }
    let keys: &[_] = match app.views.last() {
        Some(View::Incidents { .. }) => &[("Enter", "explain"), ("Esc", "back"), ("q", "quit")],
        Some(_) => &[("↑↓", "scroll"), ("Esc", "back"), ("q", "quit")],
        None => &[
            ("Tab", "view"),
            ("Enter", "explain"),
            ("i", "incidents"),
            ("s", "sort"),
            ("/", "filter"),
            ("p", "pause"),
            ("?", "help"),
            ("q", "quit"),
        ],
    };
    keys.iter().flat_map(|&(key, action)| [key.bold(), format!(" {action}  ").dim()]).collect()
}

/// Gives the number of rows that fit.
fn draw_tables(frame: &mut Frame, app: &App, area: Rect) -> usize {
    let heat = match area.height {
        ..18 => Vec::new(),
        height => heat::lines(&app.snapshot.heat, area.width, if height < 40 { 2 } else { 1 }),
    };
    let (heat_height, details_height) = (heat.len() as u16, if area.height < 12 { 0 } else { 4 });
    let heights = [Length(heat_height), Fill(1), Length(details_height)];
    let [heat_area, table_area, details_area] = Layout::vertical(heights).areas(area);
    frame.render_widget(Paragraph::new(heat), heat_area);

    let (rows, index) = app.rows();
    let mut block = rule(table_title(app, rows.len(), area.width));
    if let Some((task, delay)) = &app.snapshot.waiting {
        let alarm = format!(" {task} still waits after {} ", brief(*delay));
        block = block.title(Line::from(alarm.red().bold()).right_aligned());
    }
    let fitting = usize::from(table_area.height.saturating_sub(2)).max(1);
    let first = index / fitting * fitting;
    let table = table::table(app, &rows[first..rows.len().min(first + fitting)], area.width);
    let mut state = TableState::new().with_selected(index - first);
    frame.render_stateful_widget(table.block(block), table_area, &mut state);

    let details = rows.get(index).map(|row| table::details(row, app.shows_tasks, area.width));
    frame.render_widget(Paragraph::new(details.unwrap_or_default()).block(rule("")), details_area);
    fitting
}

fn table_title(app: &App, rows: usize, width: u16) -> String {
    let kind = if app.shows_tasks { "task" } else { "cgroup" };
    let mut title = format!("{rows} {kind}{} ", if rows == 1 { "" } else { "s" });
    if let Some(group) = &app.within {
        title += &format!("in {} ", shortened(group, usize::from(width / 3)));
    }
    if !app.filter.is_empty() {
        title += &format!("matching \"{}\" ", escape(app.filter.as_bytes()));
    }
    if app.shows_tasks && app.snapshot.omitted_tasks > 0 {
        title += &format!("({} more left out) ", app.snapshot.omitted_tasks);
    }
    title
}

fn draw_view(frame: &mut Frame, view: &mut View, area: Rect) -> usize {
    let fitting = usize::from(area.height.saturating_sub(1)).max(2);
    let lines: Vec<Line> = match view {
        View::Asking(_) => vec!["Looking…".into()],
        View::Incidents { incidents, cursor } => {
            let first = *cursor / (fitting - 1) * (fitting - 1);
            let listed = incidents.iter().enumerate().skip(first).take(fitting - 1);
            let line = |(index, incident): (usize, &runlag_incident::Incident)| {
                let line = Line::from(incident.listing());
                if index == *cursor { line.reversed() } else { line }
            };
            [Line::from(LISTING_HEADER).bold()].into_iter().chain(listed.map(line)).collect()
        }
        View::Text { text, scroll } => {
            let lines: Vec<_> = text.lines().flat_map(|it| wrap(it, area.width.into())).collect();
            *scroll = lines.len().saturating_sub(fitting).min(*scroll);
            lines.into_iter().skip(*scroll).take(fitting).map(Line::from).collect()
        }
    };
    frame.render_widget(Paragraph::new(lines).block(rule("")), area);
    fitting
}

/// Breaks at spaces where it can, and keeps the line's indentation.
fn wrap(mut text: &str, width: usize) -> Vec<String> {
    let depth = text.len() - text.trim_start_matches(' ').len();
    let hanging = " ".repeat(if depth == 0 { 0 } else { (depth + 2).min(width / 3) });
    let mut lines = Vec::new();
    loop {
        let indent = if lines.is_empty() { "" } else { &hanging };
        let mut used = indent.len();
        let overflow = text.char_indices().find(|&(at, letter)| {
            used += Span::raw(&text[at..at + letter.len_utf8()]).width();
            used > width && at > 0
        });
        let Some((limit, _)) = overflow else {
            lines.push(format!("{indent}{text}"));
            return lines;
        };
        let cut = text[..limit].rfind(' ').filter(|&at| at > limit / 3).unwrap_or(limit);
        lines.push(format!("{indent}{}", &text[..cut]));
        text = text[cut..].trim_start_matches(' ');
    }
}
