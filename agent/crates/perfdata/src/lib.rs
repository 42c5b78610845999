//! Reads and writes perf.data: file, pipe and directory format, compressed or not, in either
//! byte order.
//!
//! ```no_run
//! # use runlag_perfdata::{Body, Reader};
//! let mut reader = Reader::open("perf.data".as_ref())?;
//! while let Some(record) = reader.next_record()? {
//!     if let Body::Comm(comm) = record.parse()? {
//!         println!("{:?}: {}", record.sample_id()?.time, comm.tid);
//!     }
//! }
//! # Ok::<(), runlag_perfdata::Error>(())
//! ```
//!
//! Records come in file order. Memory grows only with bytes that have really been read, never with
//! a size that the file claims.
//!
//! linux-perf-data supplies the format's vocabulary and parses the kernel's task, mapping, switch
//! and loss records. The container, attributes and samples are read here, because its 0.13:
//!
//! - allocates what section, attribute and AUXTRACE sizes claim, and so aborts on a damaged file;
//! - refuses a file that was cut short, takes a cut pipe for a whole one, and reports no offsets;
//! - copies each record and AUXTRACE payload, and holds a file without rounds in memory whole;
//! - reads a pipe's tracing data as records, refuses event numbers newer than itself, and swaps
//!   the two layouts of `PERF_SAMPLE_READ`.

mod attr;
mod body;
mod bytes;
mod encode;
mod error;
mod features;
mod header;
mod inflate;
pub mod kind;
mod open;
mod reader;
mod record;
pub mod tracing;
mod window;
mod writer;

pub use attr::Attr;
pub use body::{Aux, Auxtrace, Body, Comm, ContextSwitch, IdIndexEntry, Mmap, Task, TimeConv};
pub use bytes::Cursor;
pub use encode::append_record;
pub use error::{Error, Result};
pub use features::BuildId;
pub use header::Header;
pub use linux_perf_data::linux_perf_event_reader::{
    AttrFlags, ReadFormat, SampleFormat, constants,
};
pub use linux_perf_data::{Endianness, Feature};
pub use open::seekable;
pub use reader::Reader;
pub use record::{Record, Sample, SampleId};
pub use writer::Writer;
