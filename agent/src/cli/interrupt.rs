//! Lets a command finish what it is writing after Ctrl-C or SIGTERM.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// The signal takes its usual effect after `grace`, in case the command is stuck in a write.
    pub fn catch(grace: Duration) -> io::Result<Self> {
        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        let is_set = Arc::new(AtomicBool::new(false));
        let interrupt = Self(is_set.clone());
        std::thread::Builder::new().spawn(move || {
            if let Some(signal) = signals.forever().next() {
                is_set.store(true, Ordering::Relaxed);
                std::thread::sleep(grace);
                let _ = signal_hook::low_level::emulate_default_handler(signal);
            }
        })?;
        Ok(interrupt)
    }

    pub fn has_come(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Lets a signal end the command at once, without leaving a half-written file behind.
pub fn remove_on_signal(draft: std::path::PathBuf) -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let wait = move || {
        if let Some(signal) = signals.forever().next() {
            let _ = std::fs::remove_file(draft);
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    };
    std::thread::Builder::new().spawn(wait).map(drop)
}
