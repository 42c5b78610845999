//! Where the checkout, the tool cache and the public recordings are.

use std::env;
use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    let kit = Path::new(env!("CARGO_MANIFEST_DIR"));
    kit.ancestors().nth(2).expect("the kit is in tests/kit")
}

/// Tools, kernels and generated inputs, which outlive `cargo clean`.
pub fn cache() -> PathBuf {
    env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
        .join("runlag")
}

/// A folder of the public recordings that `RUNLAG_CORPUS` points to.
///
/// With the variable unset this reports the calling test as skipped; in CI it fails the test.
pub fn corpus(folder: &str) -> Option<PathBuf> {
    let Some(root) = env::var_os("RUNLAG_CORPUS") else {
        crate::skip::report("RUNLAG_CORPUS is not set");
        return None;
    };
    let path = workspace().join(root).join(folder);
    assert!(path.exists(), "{} is missing", path.display());
    Some(path)
}
