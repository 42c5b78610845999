//! `timehist` and `latency` on files.

mod against_perf;
mod beyond_perf;
mod comparison;
pub mod files;
pub mod guests;
mod partial;

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

/// `runlag WORDS -i FILE`.
fn command(words: &str, file: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_runlag"));
    command.args(words.split_whitespace()).arg("-i").arg(file);
    command
}

/// The exit status, standard output and standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (status.code().unwrap(), text(stdout), text(stderr))
}

/// The output of a run that must succeed.
fn runlag(words: &str, file: &Path) -> String {
    let (status, output, messages) = outcome(&mut command(words, file));
    assert_eq!(status, 0, "runlag {words}: {messages}");
    output
}

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub fn rows(file: &Path) -> Vec<Value> {
    objects(&runlag("timehist --json", file))
}
