//! Collects the results of test programs, so that a run ends with the names of the failed tests.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

#[derive(Default)]
pub struct Report {
    passed: usize,
    /// Each names a test, or a step that failed outside any test, and where it ran.
    failures: Vec<String>,
    started: BTreeSet<String>,
}

impl Report {
    /// `output` is what one or more test programs printed in `place`.
    pub fn add(&mut self, place: &str, output: &str, has_succeeded: bool) {
        let (mut failed, mut unfinished, mut is_in_list) = (Vec::new(), None, false);
        for line in output.lines() {
            if let Some(counts) = line.strip_prefix("test result: ") {
                let passed = counts.split(' ').nth(1).and_then(|count| count.parse().ok());
                self.passed += passed.unwrap_or(0);
                unfinished = None;
            } else if let Some((name, _)) =
                line.strip_prefix("test ").and_then(|rest| rest.split_once(" ... "))
            {
                self.started.insert(name.into());
                unfinished = Some(name);
            }
            match line.strip_prefix("    ") {
                Some(name) if is_in_list => failed.push(name.to_owned()),
                _ => is_in_list = line == "failures:",
            }
        }
        if !has_succeeded && failed.is_empty() {
            failed.push(match unfinished {
                Some(name) => format!("the program hung or crashed, last seen at {name}"),
                None => "a step outside the tests".into(),
            });
        }
        let described =
            failed.iter().map(|name| format!("{name} ({place}){}", reason(output, name)));
        self.failures.extend(described);
    }

    /// Counts an error that kept tests from running.
    pub fn add_error(&mut self, place: &str, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.failures.push(format!("{error:#} ({place})"));
        }
    }

    /// Counts as failed each of these tests that was never started.
    pub fn require<'a>(&mut self, tests: impl IntoIterator<Item = &'a str>) {
        let missing = tests.into_iter().filter(|name| !self.started.contains(*name));
        self.failures.extend(missing.map(|name| format!("{name} (ran nowhere)")));
    }

    pub fn merge(&mut self, other: Self) {
        self.passed += other.passed;
        self.failures.extend(other.failures);
        self.started.extend(other.started);
    }

    pub fn finish(self) -> Result<()> {
        println!("\n{} passed, {} failed", self.passed, self.failures.len());
        ensure!(self.failures.is_empty(), "these failed:\n  {}", self.failures.join("\n  "));
        Ok(())
    }
}

/// The start of a failed test's error or panic, on one line: CI keeps only the end of a long log.
fn reason(output: &str, name: &str) -> String {
    let Some((_, rest)) = output.split_once(&format!("---- {name} stdout ----\n")) else {
        return String::new();
    };
    let lines = rest.lines().take_while(|line| !line.starts_with("---- ") && *line != "failures:");
    let lines =
        lines.skip_while(|line| !line.starts_with("Error: ") && !line.contains(" panicked "));
    let words = Vec::from_iter(lines.flat_map(str::split_whitespace));
    format!(": {:.600}", words.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE_FAILED: &str = "\
test a::good ... ok
test a::bad ... FAILED

failures:

---- a::bad stdout ----
    an indented line of its output
Error: gave up
    waiting

failures:
    a::bad

test result: FAILED. 1 passed; 1 failed; 0 ignored; 0 measured; 0 filtered out
";

    #[test]
    fn failed_hung_and_forgotten_tests_are_named() {
        let mut report = Report::default();
        report.add("host", ONE_FAILED, false);
        report.add("guest", "test b::quick ... ok\ntest b::stuck ... ", false);
        report.require(["a::good", "c::forgotten"]);
        let expected = [
            "a::bad (host): Error: gave up waiting",
            "the program hung or crashed, last seen at b::stuck (guest)",
            "c::forgotten (ran nowhere)",
        ];
        assert_eq!((report.passed, report.failures), (1, expected.map(String::from).into()));
    }
}
