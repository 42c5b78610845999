//! Finds the files that code came from, and names the functions in them.
//!
//! A [`Symbolizer`] turns the addresses of stacks into [`Frame`]s, for running processes and for
//! recordings. The trace decoders and `catch` also need code and the extent of every function, which
//! a [`Binary`] gives. Both choose an address's symbol with [`Symbols::at`].
//!
//! ```
//! # use runlag_symbols::{Address, Process, Symbolizer};
//! let address = Process::read as *const () as u64;
//! let process = Process::read(std::process::id())?;
//! let mapping = process.mapping_at(address).unwrap();
//! let file = process.open_versioned(mapping);
//! let address = Address::Mapped { address, mapping, file: file.as_ref() };
//! println!("{}", Symbolizer::live().symbolize(&[address])[0]);
//! # Ok::<(), std::io::Error>(())
//! ```

mod binary;
mod build_id;
mod copy;
mod debug_id;
mod eh_frame;
mod elf;
mod error;
mod file;
mod finder;
mod frame;
mod function;
mod go;
mod jit;
mod kallsyms;
mod kcore;
mod kernel;
mod linking;
mod live_names;
mod mapping;
mod mapping_history;
mod mini_debug_info;
mod pacer;
mod plt;
mod process;
mod python;
mod read_at;
mod recorded_kernel;
mod recorded_names;
mod root;
mod running_kernel;
mod runtime;
mod scan;
mod search;
mod sections;
mod symbol;
mod symbol_index;
mod symbolizer;
mod table;
mod unwind;
mod versioned_file;

pub use binary::Binary;
pub use build_id::build_id_of;
pub use error::Error;
pub use file::open_regular;
pub use finder::{Downloader, Finder};
pub use frame::{Frame, FunctionStart, UNKNOWN, unnamed_in};
pub use function::{Function, Location};
pub use jit::{CodeMap, CodeMapFiles, CodeMapFormat, JitProcess, perf_map_path};
pub use kernel::{Kernel, KernelHints};
pub use linking::Link;
pub use mapping::{Inode, Mapping};
pub use mapping_history::{Change, MappingHistory};
pub use pacer::Pacer;
pub use process::{Process, Program, open_mapped};
pub use python::{PythonCalls, PythonInterpreter, PythonNames};
pub use recorded_names::RecordingHints;
pub use running_kernel::loaded_modules;
pub use runtime::Runtime;
pub use search::Found;
pub use symbol::Symbol;
pub use symbolizer::{Address, Symbolizer, ThreadStack};
pub use table::Symbols;
pub use unwind::{
    AddressSpace, Arch, CALLERS_UNKNOWN, CodeFile, Jit, RecordedCode, Registers, Snapshot,
    Unwinder, UserStack,
};
pub use versioned_file::{FileVersion, VersionedFile};
