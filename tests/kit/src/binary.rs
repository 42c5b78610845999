//! The `runlag` binary under test.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fmt};

use crate::paths;

/// Names a binary to test in place of the one that cargo built with the tests.
pub const VARIABLE: &str = "RUNLAG_BINARY";

/// What the variable names. A relative path starts at the checkout, wherever the test runs.
pub fn chosen() -> Option<&'static Path> {
    static CHOSEN: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let path = env::var_os(VARIABLE).filter(|path| !path.is_empty())?;
        Some(paths::workspace().join(path))
    });
    CHOSEN.as_deref()
}

/// The path of the [`chosen`] binary, or else this one.
#[derive(Clone, Copy)]
pub struct Binary(pub &'static str);

impl Binary {
    pub fn path(self) -> &'static Path {
        chosen().unwrap_or(Path::new(self.0))
    }
}

impl AsRef<Path> for Binary {
    fn as_ref(&self) -> &Path {
        self.path()
    }
}

impl AsRef<OsStr> for Binary {
    fn as_ref(&self) -> &OsStr {
        self.path().as_os_str()
    }
}

impl fmt::Display for Binary {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.path().display().fmt(formatter)
    }
}
