//! What is on the screen, and what the keys do to it.

use std::cmp::Reverse;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use runlag_api::query::Wanted;
use runlag_incident::Incident;

use super::aggregator::{HISTORY, Key, Row, Snapshot};
use super::source::Question;

const MAX_FILTER_BYTES: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Name,
    Total,
    Count,
    P50,
    P99,
    Max,
}

const ORDERS: [Order; 6] =
    [Order::Name, Order::Total, Order::Count, Order::P50, Order::P99, Order::Max];

/// What covers the tables.
pub enum View {
    /// Waits for the answer to the latest question.
    Asking(Wanted),
    Incidents {
        incidents: Vec<Incident>,
        cursor: usize,
    },
    Text {
        text: String,
        scroll: usize,
    },
}

pub struct App {
    pub snapshot: Snapshot,
    /// While paused, the newest snapshot if one has come.
    pub held: Option<Option<Snapshot>>,
    /// Why the selection matched nothing at the start. It is shown while there are no delays.
    pub unmatched: Option<String>,
    pub shows_tasks: bool,
    /// The cgroup that the tasks are limited to.
    pub within: Option<Arc<str>>,
    pub order: Order,
    pub filter: String,
    pub is_typing: bool,
    /// Follows its row as the order changes. Until it is moved, it stays on the first.
    cursor: Option<Key>,
    pub views: Vec<View>,
    /// The lines that a page key moves by.
    pub page_lines: usize,
    ask: Sender<Question>,
    asked: u64,
}

impl App {
    pub fn new(snapshot: Snapshot, ask: Sender<Question>) -> Self {
        Self {
            snapshot,
            held: None,
            unmatched: None,
            shows_tasks: false,
            within: None,
            order: Order::Total,
            filter: String::new(),
            is_typing: false,
            cursor: None,
            views: Vec::new(),
            page_lines: 1,
            ask,
            asked: 0,
        }
    }

    pub fn update(&mut self, snapshot: Snapshot) {
        match &mut self.held {
            Some(held) => *held = Some(snapshot),
            None => self.snapshot = snapshot,
        }
    }

    pub fn answer(&mut self, number: u64, incidents: anyhow::Result<Vec<Incident>>) {
        let Some(view @ &mut View::Asking(wanted)) = self.views.last_mut() else { return };
        let text = |text| View::Text { text, scroll: 0 };
        *view = match (wanted, incidents) {
            _ if number != self.asked => return,
            (_, Err(error)) => text(format!("No answer: {error:#}.")),
            (Wanted::Worst, Ok(incidents)) => text(incidents.first().map_or_else(
                || format!("This row has no recorded delay in the last {HISTORY} seconds."),
                Incident::to_string,
            )),
            (_, Ok(incidents)) if incidents.is_empty() => text("There are no incidents.".into()),
            (_, Ok(incidents)) => {
                View::Incidents { incidents: incidents.into_iter().rev().collect(), cursor: 0 }
            }
        };
    }

    /// The rows that are listed, and the index of the selected one.
    pub fn rows(&self) -> (Vec<&Row>, usize) {
        let wanted = self.filter.to_lowercase();
        let has_text = |text: &str| wanted.is_empty() || text.to_lowercase().contains(&wanted);
        let is_listed = |row: &&Row| {
            matches!(row.key, Key::Task(_)) == self.shows_tasks
                && self.within.as_ref().is_none_or(|group| *group == row.group)
                && (has_text(&row.name) || has_text(&row.group) || has_text(&row.label))
        };
        let mut rows: Vec<_> = self.snapshot.rows.iter().filter(is_listed).collect();
        rows.sort_unstable_by_key(|&row| {
            let figure = match self.order {
                Order::Name => None,
                Order::Total => Some(row.total),
                Order::Count => Some(row.count),
                Order::P50 => row.p50,
                Order::P99 => row.p99,
                Order::Max => row.max,
            };
            (Reverse(figure), &row.name)
        });
        let index = rows.iter().position(|row| Some(&row.key) == self.cursor.as_ref());
        (rows, index.unwrap_or(0))
    }

    /// Breaks to quit.
    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        match key.code {
            _ if key.kind == KeyEventKind::Release => {}
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return ControlFlow::Break(());
            }
            KeyCode::Char(_) if key.modifiers.contains(KeyModifiers::CONTROL) => {}
            code if self.is_typing => self.type_filter(code),
            KeyCode::Char('q') => return ControlFlow::Break(()),
            code if self.views.is_empty() => self.press_in_table(code),
            code => self.press_in_view(code),
        }
        ControlFlow::Continue(())
    }

    fn type_filter(&mut self, code: KeyCode) {
        match code {
            KeyCode::Char(typed) if self.filter.len() < MAX_FILTER_BYTES => self.filter.push(typed),
            KeyCode::Backspace => _ = self.filter.pop(),
            KeyCode::Enter => self.is_typing = false,
            KeyCode::Esc => (self.is_typing, self.filter) = (false, String::new()),
            _ => {}
        }
    }

    fn press_in_table(&mut self, code: KeyCode) {
        let (rows, index) = self.rows();
        let selected = rows.get(index).map(|row| row.key.clone());
        if let Some(index) = moved(code, index, self.page_lines) {
            self.cursor = rows.get(index).or(rows.last()).map(|row| row.key.clone());
            return;
        }
        match (code, selected) {
            (KeyCode::Tab | KeyCode::BackTab, _) => {
                (self.shows_tasks, self.within, self.cursor) = (!self.shows_tasks, None, None);
            }
            (KeyCode::Right | KeyCode::Char('l'), Some(Key::Cgroup(group))) => {
                (self.shows_tasks, self.within) = (true, Some(group));
            }
            (KeyCode::Esc, _) if !self.filter.is_empty() => self.filter.clear(),
            (KeyCode::Esc | KeyCode::Left | KeyCode::Char('h'), _) if self.shows_tasks => {
                (self.shows_tasks, self.cursor) = (false, self.within.take().map(Key::Cgroup));
            }
            (KeyCode::Char('s' | '>'), _) => self.shift_order(1),
            (KeyCode::Char('<'), _) => self.shift_order(ORDERS.len() - 1),
            (KeyCode::Char('/'), _) => self.is_typing = true,
            (KeyCode::Char(' ' | 'p'), _) => match self.held.take() {
                Some(Some(newest)) => self.update(newest),
                Some(None) => {}
                None => self.held = Some(None),
            },
            (KeyCode::Enter, key @ Some(_)) => self.send_question(Wanted::Worst, key),
            (KeyCode::Char('i'), key) => self.send_question(Wanted::Incidents, key),
            (KeyCode::Char('I'), _) => self.send_question(Wanted::Incidents, None),
            (KeyCode::Char('?') | KeyCode::F(1), _) => self.open(include_str!("help.txt").into()),
            _ => {}
        }
    }

    fn press_in_view(&mut self, code: KeyCode) {
        let lines = self.page_lines;
        match (code, self.views.last_mut()) {
            (KeyCode::Esc | KeyCode::Left | KeyCode::Char('h'), _) => _ = self.views.pop(),
            (KeyCode::Enter | KeyCode::Right, Some(View::Incidents { incidents, cursor })) => {
                let text = incidents[*cursor].to_string();
                self.open(text);
            }
            (_, Some(View::Incidents { incidents, cursor })) => {
                *cursor = moved(code, *cursor, lines).unwrap_or(*cursor).min(incidents.len() - 1);
            }
            (_, Some(View::Text { scroll, .. })) => {
                *scroll = moved(code, *scroll, lines).unwrap_or(*scroll);
            }
            _ => {}
        }
    }

    fn shift_order(&mut self, by: usize) {
        let index = ORDERS.iter().position(|&order| order == self.order).unwrap_or(0);
        self.order = ORDERS[(index + by) % ORDERS.len()];
    }

    fn open(&mut self, text: String) {
        self.views.push(View::Text { text, scroll: 0 });
    }

    fn send_question(&mut self, wanted: Wanted, key: Option<Key>) {
        self.asked += 1;
        self.views.push(View::Asking(wanted));
        // If the source has ended, its reason is on its way.
        let _ = self.ask.send(Question { number: self.asked, wanted, key });
    }
}

/// Where a key takes a cursor, which may be past the end.
fn moved(code: KeyCode, from: usize, page_lines: usize) -> Option<usize> {
    Some(match code {
        KeyCode::Up | KeyCode::Char('k') => from.saturating_sub(1),
        KeyCode::Down | KeyCode::Char('j') => from.saturating_add(1),
        KeyCode::PageUp => from.saturating_sub(page_lines),
        KeyCode::PageDown => from.saturating_add(page_lines),
        KeyCode::Home | KeyCode::Char('g') => 0,
        KeyCode::End | KeyCode::Char('G') => usize::MAX,
        _ => return None,
    })
}
