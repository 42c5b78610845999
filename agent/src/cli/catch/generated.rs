//! Says why a function that a runtime compiles or interprets cannot be timed.

use runlag_symbols::{CodeMapFiles, Process, PythonInterpreter, Runtime};
use runlag_text::escape;

const LIMIT: &str = "catch can probe only native functions in files";

/// `None` if nothing suggests that `wanted` is such a function.
pub fn why_not_found(pid: u32, wanted: &str) -> Option<String> {
    let (process, wanted) = (Process::read(pid).ok()?, escape(wanted.as_bytes()));
    let in_map = CodeMapFiles::open(&process)
        .read()
        .find_map(|map| map.names().find(|name| has_word(name, &wanted)));
    if let Some(name) = in_map {
        return Some(format!(
            "{wanted} is JIT code: process {pid} compiled it while running, as {name}, and {LIMIT}"
        ));
    }
    if process.mappings().iter().any(PythonInterpreter::may_be_in) {
        return Some(format!(
            "process {pid} has no native function {wanted}; it runs Python, whose own functions are \
             interpreted, and {LIMIT}"
        ));
    }
    let runtime = Runtime::of(process.mappings())?.name();
    Some(format!(
        "process {pid} has no native function {wanted}; it runs {runtime}, whose own functions are \
         JIT code, made while it runs, and {LIMIT}"
    ))
}

fn has_word(text: &str, word: &str) -> bool {
    let is_part = |c: char| c.is_alphanumeric() || c == '_';
    text.match_indices(word).any(|(at, _)| {
        !text[..at].ends_with(is_part) && !text[at + word.len()..].starts_with(is_part)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_is_found_in_a_map_s_name_only_as_a_whole_word() {
        let found =
            ["spin", "Burn.spin", "pin", "Bur"].map(|it| has_word("long Burn.spin(int)", it));
        assert_eq!(found, [true, true, false, false]);
    }
}
