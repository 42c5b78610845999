//! perf's text layouts, and JSON with one object per line.
//!
//! Everything appends to a buffer, which the caller writes out in large pieces.

mod json;
mod latency;
mod put;
mod summary;
mod text;

pub use latency::{latency_json, latency_text};
pub use put::Put;

use crate::summary::Summary;
use crate::{Line, Row};

/// How rows are printed. In JSON each chosen column adds its fields; `state` is always there.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub json: bool,
    pub state: bool,
    pub next: bool,
    pub prio: bool,
    pub pre_migration: bool,
    /// Leaves room for what wakeup lines say.
    pub wakeups: bool,
    /// Marks each row's CPU, in one column for each of this many.
    pub cpu_visual: Option<u32>,
    /// Rows are live: they end with their cgroup.
    pub cgroup: bool,
    /// Text has `-` for an unknown time, where perf has 0.000. Summaries always do.
    pub marks_unknown: bool,
    /// Rows end with their call chain.
    pub stack: bool,
}

/// What a row's numbers stand for, already escaped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Labels<'a> {
    pub cgroup: Option<&'a str>,
    /// Innermost function first.
    pub stack: &'a [String],
}

impl Layout {
    /// The column titles. JSON has none.
    pub fn header(&self, out: &mut Vec<u8>) {
        if !self.json {
            text::header(self, out);
        }
    }

    #[inline]
    pub fn row(&self, out: &mut Vec<u8>, row: &Row, labels: Labels) {
        if self.json {
            json::row(self, out, row, labels)
        } else {
            text::row(self, out, row, labels)
        }
    }

    /// `labels` matter only to a row.
    #[inline]
    pub fn line(&self, out: &mut Vec<u8>, line: &Line, labels: Labels) {
        match line {
            Line::Row(row) => self.row(out, row, labels),
            _ if self.json => json::event(out, line),
            _ => text::event(self, out, line),
        }
    }

    /// `cpus` is how many were online. `stack` gives the functions of a call chain.
    pub fn summary(
        &self,
        out: &mut Vec<u8>,
        summary: &Summary,
        cpus: u32,
        stack: &mut dyn FnMut(u32) -> Vec<String>,
    ) {
        if self.json {
            summary::json(out, summary, stack);
        } else {
            summary::text(self, out, summary, cpus, stack);
        }
    }
}
