//! Finds the files that code came from, and names the functions in them.
//!
//! ```no_run
//! # use runlag_symbols::Finder;
//! let binary = Finder::new(None).open(b"/usr/bin/perl", None)?;
//! let symbol = binary.address_of(0x5_0000).and_then(|address| binary.symbols().at(address));
//! println!("{:?}", symbol.and_then(|symbol| symbol.name()));
//! # Ok::<(), runlag_symbols::Error>(())
//! ```

mod binary;
mod elf;
mod finder;
mod kcore;
mod kernel;
mod kernel_names;
mod live;
mod maps;
mod plt;
mod process;
mod search;
mod symbols;
mod unwind;

use std::io;

pub use binary::Binary;
pub use finder::Finder;
pub use kernel::{Kernel, KernelHints};
pub use kernel_names::KernelNames;
pub use live::{build_id_of, open_mapped, open_regular};
pub use maps::Mapping;
pub use process::Process;
pub use search::Found;
pub use symbols::{Symbol, Symbols};

/// Why a file cannot be used. Paths are escaped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not found at {0}")]
    NotFound(String),
    #[error("cannot read {0}: {1}")]
    Unreadable(String, io::Error),
    #[error("{path} is another build, with the id {found} instead of {wanted}")]
    WrongBuild { path: String, found: String, wanted: String },
    #[error("it is no file")]
    NoFile,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn printable(path: &std::path::Path) -> String {
    runlag_text::escape(path.as_os_str().as_encoded_bytes()).into_owned()
}
