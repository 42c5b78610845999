//! Accounts for all scheduling delay by victim, cause, blocker and stack. Nothing here does I/O.
//!
//! ```text
//! switches, migrations, samples ──▶ Accountant ──▶ Charges ──▶ Interval ──▶ ProfileBuilder
//!                                   the kernel's exact totals ──┘             └▶ Profile ──▶ rows
//! ```

mod account;
mod accountant;
mod breakdown;
mod budget;
mod builder;
mod interval;
mod profile;
mod series;
mod task;
mod timeline;

pub use account::{Account, Blocker};
pub use accountant::{Accountant, Charges, Delay, SampleId, Time};
pub use breakdown::{By, Row, common_function, rows};
pub use budget::{RECORDS_PER_SECOND, limit_per_cpu};
pub use builder::{Detail, ProfileBuilder};
pub use interval::{Interval, Names, Total};
pub use profile::{Entry, Period, Profile, Samples};
pub use runlag_symbols::Function;
pub use series::Step;
pub use task::{Occupant, TaskKey, Workload};
