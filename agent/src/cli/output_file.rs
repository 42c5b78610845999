//! Output files that appear whole or not at all.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail};
use tempfile::NamedTempFile;

use super::exit::Usage;

/// A file of mode 0600 that can be renamed to `path`, and is removed if it never is.
pub fn temporary_for(path: &Path) -> Result<NamedTempFile> {
    let Some(name) = path.file_name().filter(|_| path != Path::new("-")) else {
        bail!(Usage("the output must be the name of a file".into()));
    };
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        bail!("it is a folder, a link or a device, not a regular file; choose another path");
    }
    let prefix =
        String::from_utf8_lossy(name.as_bytes()).chars().take(48).collect::<String>() + ".";
    let folder = path.parent().unwrap_or(Path::new(""));
    Ok(tempfile::Builder::new().prefix(&prefix).suffix(".partial").tempfile_in(folder)?)
}
