//! Messages, ours and the eBPF programs', on standard error.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::line_queue::LineQueue;

const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

static QUEUE: OnceLock<Arc<LineQueue>> = OnceLock::new();

struct StandardError;

pub fn start() {
    if log::set_logger(&StandardError).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// From now on no message waits for standard error. They are held until [`start_writer`], because
/// no thread may start before the agent has given up its privileges.
pub fn queue_messages() {
    QUEUE.get_or_init(Arc::default);
}

/// Does nothing unless messages are queued, or if it has been called before.
pub fn start_writer() -> io::Result<()> {
    static IS_STARTED: AtomicBool = AtomicBool::new(false);
    let Some(queue) = QUEUE.get() else { return Ok(()) };
    if IS_STARTED.swap(true, Relaxed) {
        return Ok(());
    }
    let mut file = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    queue.spawn_writer("runlag-log", move |line| file.write_all(line))
}

/// How many messages were dropped, if they are queued.
pub fn dropped_messages() -> Option<u64> {
    QUEUE.get().map(|queue| queue.counts().dropped)
}

/// Writes a message, whatever the log's level.
pub fn write(message: impl std::fmt::Display) {
    let line = format!("runlag: {message}\n").into_bytes();
    match QUEUE.get() {
        Some(queue) => queue.push(line),
        None => drop(io::stderr().write_all(&line)),
    }
}

/// Gives queued messages a moment to be written, before the process ends.
pub fn flush() {
    if let (Some(queue), Ok(())) = (QUEUE.get(), start_writer()) {
        queue.flush(FLUSH_PATIENCE);
    }
}

impl Log for StandardError {
    /// Libraries' failures reach the user as our own errors, once.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("runlag") || log::max_level() >= LevelFilter::Debug
    }

    fn log(&self, record: &Record) {
        let severity = match record.level() {
            Level::Error => "error: ",
            Level::Warn => "warning: ",
            _ => "",
        };
        if self.enabled(record.metadata()) {
            write(format_args!("{severity}{}", record.args()));
        }
    }

    fn flush(&self) {
        flush();
    }
}
