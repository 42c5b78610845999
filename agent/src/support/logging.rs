//! Messages, ours and the eBPF programs', on standard error.

use std::io::{self, Write};

use log::{Level, LevelFilter, Log, Metadata, Record};

struct StandardError;

pub fn start() {
    if log::set_logger(&StandardError).is_ok() {
        log::set_max_level(LevelFilter::Info);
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
            let _ =
                io::stderr().write_all(format!("runlag: {severity}{}\n", record.args()).as_bytes());
        }
    }

    fn flush(&self) {}
}
