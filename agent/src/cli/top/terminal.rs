//! The threads of `runlag top`, and its hold on the terminal.
//!
//! ```text
//! events ─▶ sums ─▶ Snapshot ─▶ App ─▶ draw
//!   ▲   (source's thread)       │   (main thread)
//!   └───────── Question ────────┘
//! ```

use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use runlag_api::Selection;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use super::app::App;
use super::message::Message;
use super::{draw, source};
use crate::cli::source::Source;

pub fn run(
    source: Source,
    selection: Selection,
    duration: Option<Duration>,
    unmatched: Option<String>,
) -> Result<()> {
    let (sender, messages) = mpsc::channel();
    let (ask, questions) = mpsc::channel();
    let (from_source, from_signals) = (sender.clone(), sender.clone());
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    thread::Builder::new()
        .spawn(move || signals.forever().next().map(|_| from_signals.send(Message::End(Ok(())))))?;
    thread::Builder::new().spawn(move || {
        let watch = || source::run(&source, selection, duration, &from_source, &questions);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(watch));
        let outcome = outcome.unwrap_or_else(|_| {
            Err(anyhow::anyhow!("the thread that reads events has panicked; this is a bug"))
        });
        from_source.send(Message::End(outcome)).ok()
    })?;
    // A failure to start is told without touching the terminal.
    let mut app = match messages.recv()? {
        Message::Snapshot(first) => App::new(*first, ask),
        Message::End(outcome) => return outcome,
        _ => unreachable!("nothing has been asked or typed"),
    };
    app.unmatched = unmatched;

    let mut screen = Screen::take()?;
    thread::Builder::new().spawn(move || {
        let next = || event::read().context("cannot read from the terminal");
        while sender.send(next().map_or_else(|e| Message::End(Err(e)), Message::Terminal)).is_ok() {
        }
    })?;
    show(&mut screen.0, app, &messages)
}

fn show(terminal: &mut DefaultTerminal, mut app: App, messages: &Receiver<Message>) -> Result<()> {
    loop {
        terminal.draw(|frame| draw::screen(frame, &mut app))?;
        for message in [messages.recv()?].into_iter().chain(messages.try_iter()) {
            match message {
                Message::Snapshot(snapshot) => app.update(*snapshot),
                Message::Answer(number, incidents) => app.answer(number, incidents),
                Message::Terminal(Event::Key(key)) if app.press(key).is_break() => return Ok(()),
                Message::Terminal(_) => {}
                Message::End(outcome) => return outcome,
            }
        }
    }
}

/// Gives the terminal back when dropped. Messages would spoil the screen, so they are off meanwhile.
struct Screen(std::mem::ManuallyDrop<DefaultTerminal>, log::LevelFilter);

impl Screen {
    fn take() -> Result<Self> {
        let terminal = ratatui::try_init().inspect_err(|_| _ = ratatui::try_restore());
        let terminal = terminal.context("cannot use the terminal")?;
        let level = log::max_level();
        log::set_max_level(log::LevelFilter::Off);
        // Its own `drop` panics if the terminal has hung up.
        Ok(Self(std::mem::ManuallyDrop::new(terminal), level))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = (ratatui::try_restore(), self.0.show_cursor());
        log::set_max_level(self.1);
    }
}
