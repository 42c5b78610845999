//! One level of a stack, and what it is called when its function has no name.

use std::fmt;
use std::sync::Arc;

use runlag_text::escape;

/// Stands for code of which not even the file is known. Output that mirrors perf's shows it for
/// every function without a name.
pub const UNKNOWN: &str = "[unknown]";

/// It keeps enough beside its name to be named later or on another machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    /// Demangled, without parameters, and escaped.
    pub name: Option<Arc<str>>,
    /// The path as its process knew it, or `[kernel]`. Empty for anonymous memory, and `None` if no
    /// mapping is known.
    pub file: Option<Vec<u8>>,
    pub build_id: Option<Vec<u8>>,
    /// In the file. For the kernel, and where no mapping is known, the address.
    pub offset: u64,
}

/// The name, or else the file in brackets.
impl fmt::Display for Frame {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (&self.name, &self.file) {
            (Some(name), _) => out.pad(name),
            (None, Some(path)) => out.pad(&unnamed_in(&escape(path))),
            (None, None) => out.pad(UNKNOWN),
        }
    }
}

/// What a function without a name is called: its file, such as `[libjvm.so]`. `path` is escaped.
pub fn unnamed_in(path: &str) -> String {
    let file = match path.trim_end_matches(" (deleted)") {
        "" | "//anon" => "anonymous",
        "[kernel.kallsyms]" => "kernel",
        path => path.rsplit('/').next().unwrap_or(path).trim_matches(['[', ']']),
    };
    format!("[{file}]")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_source_s_spelling_of_a_file_gives_the_same_label() {
        let paths =
            ["/lib/a.so", "/lib/a.so (deleted)", "", "//anon", "[kernel.kallsyms]", UNKNOWN];
        let labels = ["[a.so]", "[a.so]", "[anonymous]", "[anonymous]", "[kernel]", UNKNOWN];
        assert_eq!(paths.map(unnamed_in), labels);
    }
}
