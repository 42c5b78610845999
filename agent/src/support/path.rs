//! Paths in messages.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use runlag_text::escape;

pub fn shown(path: &Path) -> String {
    escape(path.as_os_str().as_bytes()).into_owned()
}
