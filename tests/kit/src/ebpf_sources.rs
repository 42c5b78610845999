//! Fingerprints the source of the committed eBPF object.

use std::fs;

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::paths;

/// A line per source file, as `sha256sum` prints them.
pub fn digest() -> Result<String> {
    let root = paths::workspace();
    let mut files = vec![root.join("ebpf/Cargo.toml"), root.join("ebpf/Cargo.lock")];
    for folder in ["ebpf/src", "ebpf/layout/src"] {
        for entry in fs::read_dir(root.join(folder))? {
            files.push(entry?.path());
        }
    }
    files.sort();
    let line = |file: &std::path::PathBuf| -> Result<String> {
        let hash = Sha256::digest(fs::read(file)?);
        Ok(format!("{hash:x}  {}\n", file.strip_prefix(root)?.display()))
    };
    files.iter().map(line).collect()
}
