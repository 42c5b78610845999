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
    /// In the file. For the kernel, for generated code, and where no mapping is known, the address.
    pub offset: u64,
    /// Known for code in an ELF file, from its symbols or else its unwind tables.
    pub function: Option<FunctionStart>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FunctionStart {
    /// In the file.
    pub offset: u64,
    /// As the file's symbols have it.
    pub address: u64,
    /// Where its segment starts, in the same terms.
    pub segment_address: u64,
}

/// What the symbolizer finds out about an address.
#[derive(Clone, Default)]
pub(crate) struct Naming {
    pub name: Option<Arc<str>>,
    pub function: Option<FunctionStart>,
}

impl From<Option<String>> for Naming {
    fn from(name: Option<String>) -> Self {
        Self { name: name.map(Arc::from), function: None }
    }
}

impl Frame {
    /// Whether it has no name, and a runtime's map might give it one.
    pub(crate) fn may_be_generated(&self) -> bool {
        self.name.is_none() && self.file.as_deref().is_none_or(crate::mapping::is_generated)
    }

    /// Such as `[libjvm.so]`.
    pub fn file_label(&self) -> String {
        self.file.as_ref().map_or(UNKNOWN.into(), |path| unnamed_in(&escape(path)))
    }
}

/// The name, or else the file and the function's offset in it, such as `[xz+0x4a10]`.
impl fmt::Display for Frame {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (&self.name, self.function) {
            (Some(name), _) => out.pad(name),
            (None, Some(FunctionStart { offset, .. })) => {
                out.pad(&format!("{}+{offset:#x}]", self.file_label().trim_end_matches(']')))
            }
            (None, None) => out.pad(&self.file_label()),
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
