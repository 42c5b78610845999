//! Finds, configures and reads the kernel's trace units: Intel PT and CoreSight.
//!
//! ```text
//! sysfs + Spec ─▶ Plan ─▶ Session ─▶ Harvest ─▶ a decoder, or perf.data
//! ```
//!
//! A [`Harvest`] has what a round of `perf record` would have: the kernel's records, and the bytes
//! of each AUX ring. A [`Census`] adds records for the processes that were there before.

mod census;
mod clock;
mod coresight;
mod error;
mod event;
mod file;
mod filter;
mod harvest;
mod held;
mod intel;
mod plan;
mod ring;
mod scope;
mod session;
mod spec;
mod sysfs;

pub use census::Census;
pub use coresight::{CoreSight, Unit, UnitKind};
pub use error::Error;
pub use file::TraceWriter;
pub use filter::Filter;
pub use harvest::{Chunk, Description, Harvest, Records};
pub use held::spawn_held;
pub use intel::Intel;
pub use plan::{Hardware, Plan};
pub use scope::{Scope, online_cpus, threads_of};
pub use session::{Session, Setup};
pub use spec::Spec;
pub use sysfs::{DEVICES, Kind, Pmu};
