//! Tests that cannot run here say so.

use std::io::{self, Write};

/// Reports the calling test as skipped. In CI, where everything must run, it fails the test.
pub fn report(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "no test may be skipped in CI: {reason}");
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("test");
    // The test harness would swallow `eprintln!`.
    let _ = writeln!(io::stderr(), "{test}: SKIPPED, {reason}");
}
