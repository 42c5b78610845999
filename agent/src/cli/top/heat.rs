//! The heat map: how many delays of each length ended in each second.

use std::collections::VecDeque;

use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};

/// The lower edges, two to a decade.
const EDGES: [(u64, &str); 14] = [
    (0, "0"),
    (3_000, "3us"),
    (10_000, "10us"),
    (30_000, "30us"),
    (100_000, "100us"),
    (300_000, "300us"),
    (1_000_000, "1ms"),
    (3_000_000, "3ms"),
    (10_000_000, "10ms"),
    (30_000_000, "30ms"),
    (100_000_000, "100ms"),
    (300_000_000, "300ms"),
    (1_000_000_000, "1s"),
    (3_000_000_000, "3s"),
];
/// For 1, 10, 100 and 1,000 delays or more. They read the same without colour.
pub const SHADES: [&str; 4] = ["░", "▒", "▓", "█"];
const LABEL_WIDTH: usize = 7;

pub type Bands = [u64; EDGES.len()];

pub fn band_of(delay: u64) -> usize {
    EDGES.partition_point(|&(edge, _)| edge <= delay) - 1
}

/// From calm to alarming.
pub fn colour_of(delay: u64) -> Color {
    match delay {
        ..100_000 => Color::Blue,
        100_000..1_000_000 => Color::Cyan,
        1_000_000..10_000_000 => Color::Green,
        10_000_000..100_000_000 => Color::Yellow,
        _ => Color::Red,
    }
}

/// The longest delays on top and the newest second on the right, in lines of `step` bands.
pub fn lines(seconds: &VecDeque<Bands>, width: u16, step: usize) -> Vec<Line<'static>> {
    let columns = usize::from(width).saturating_sub(LABEL_WIDTH);
    let line = |band: usize| {
        let cell = |age: usize| {
            let count: u64 = seconds.get(age).map_or(0, |it| it[band..band + step].iter().sum());
            count.checked_ilog10().map_or(" ", |log| SHADES[(log as usize).min(SHADES.len() - 1)])
        };
        let (edge, label) = EDGES[band];
        let cells: String = (0..columns).rev().map(cell).collect();
        let cells = Span::styled(cells, Style::new().fg(colour_of(edge)));
        Line::from(vec![format!("{label:>5} │").dim(), cells])
    };
    (0..EDGES.len()).step_by(step).rev().map(line).collect()
}
