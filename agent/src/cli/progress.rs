//! A progress bar on standard error, for files that take a while.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const SHOWN_AFTER: Duration = Duration::from_millis(100);
/// A pause this long before the bar appears means a pager, whose screen the bar would spoil.
const PAGER_PAUSE: Duration = Duration::from_millis(250);

pub enum Progress {
    Off,
    Waiting { since: Instant, updated: Instant },
    Shown(ProgressBar),
}

impl Progress {
    /// Rows that scroll past on a terminal are progress enough.
    pub fn new(prints_rows: bool) -> Self {
        let now = Instant::now();
        if io::stderr().is_terminal() && !(prints_rows && io::stdout().is_terminal()) {
            Self::Waiting { since: now, updated: now }
        } else {
            Self::Off
        }
    }

    pub fn update(&mut self, (done, total): (u64, Option<u64>)) {
        match self {
            Self::Off => {}
            Self::Shown(bar) => bar.set_position(done),
            Self::Waiting { updated, .. } if updated.elapsed() > PAGER_PAUSE => *self = Self::Off,
            Self::Waiting { since, updated } => {
                *updated = Instant::now();
                if let Some(total) = total
                    && since.elapsed() >= SHOWN_AFTER
                {
                    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}");
                    let bar = ProgressBar::new(total).with_finish(ProgressFinish::AndClear);
                    bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
                    bar.set_position(done);
                    *self = Self::Shown(bar);
                }
            }
        }
    }
}
