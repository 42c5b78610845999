//! A function's extent and name.

use std::fmt::{self, Write};
use std::sync::Arc;

use runlag_text::escape;

/// A mangled name can refer to its own parts, and so grow exponentially.
const MAX_DEMANGLED_BYTES: usize = 16 << 10;
/// Longer names are cut in stacks, as each is copied into every stack that has it.
const MAX_NAME_BYTES: usize = 1024;

/// A stretch of one function's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol<'a> {
    pub start: u64,
    pub end: u64,
    /// `start`, unless this is a part that the compiler split off as cold.
    pub entry: u64,
    /// A PLT entry, its lazy resolver, or a thunk against speculation.
    pub is_stub: bool,
    /// Empty for a function that only the unwind tables know.
    pub raw_name: &'a [u8],
    pub is_plt: bool,
}

impl Symbol<'_> {
    /// Demangled, without parameters, and escaped.
    pub fn name(&self) -> Option<String> {
        let raw = self.raw_name.split(|byte| *byte == b'@').next().filter(|it| !it.is_empty())?;
        let demangled = str::from_utf8(raw).ok().and_then(demangle);
        let name = escape(demangled.as_ref().map_or(raw, String::as_bytes));
        Some(format!("{name}{}", if self.is_plt { "@plt" } else { "" }))
    }
}

pub(crate) fn shortened(mut name: String) -> Arc<str> {
    if name.len() > MAX_NAME_BYTES {
        name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
        name.push_str("...");
    }
    name.into()
}

fn demangle(name: &str) -> Option<String> {
    let mut out = BoundedString(String::new());
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        write!(out, "{rust:#}").ok()?;
    } else if name.starts_with("_Z") {
        let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
        cpp_demangle::Symbol::new(name).ok()?.structured_demangle(&mut out, &options).ok()?;
    } else {
        return None;
    }
    Some(out.0)
}

struct BoundedString(String);

impl Write for BoundedString {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_DEMANGLED_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}
