//! Finds, configures and reads the kernel's trace units: Intel PT and CoreSight.
//!
//! ```text
//! sysfs + Spec ─▶ Plan ─▶ Session ─▶ Readout ─▶ a decoder, or perf.data
//! ```
//!
//! A [`Readout`] has what a round of `perf record` would have: the kernel's records, and the bytes
//! of each AUX ring. A [`Synthesizer`] adds records for the processes that were there before.

mod attrs;
mod clock;
mod coresight;
mod descriptors;
mod error;
mod event;
mod file;
mod filter;
mod intel;
mod mapping_records;
mod plan;
mod readout;
mod ring;
mod scope;
mod session;
mod spawn;
mod spec;
mod synthesize;
mod sysfs;
mod terms;

pub use coresight::{CoreSight, Unit, UnitKind};
pub use descriptors::raise_descriptor_limit;
pub use error::Error;
pub use file::TraceWriter;
pub use filter::Filter;
pub use intel::Intel;
pub use mapping_records::{MappingRecord, MappingRecords};
pub use plan::{Hardware, Plan};
pub use readout::{Chunk, Description, Readout, Records};
pub use scope::{Scope, online_cpus, threads_of};
pub use session::{Session, Setup};
pub use spawn::{spawn_in_pid_namespace, spawn_paused};
pub use spec::Spec;
pub use synthesize::Synthesizer;
pub use sysfs::{DEVICES, Kind, Pmu};
