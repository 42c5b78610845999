//! Scheduler events, and the analyses and layouts of `perf sched`. Nothing here does I/O.
//!
//! ```text
//! Event ──▶ Tracker ──▶ Timehist ──▶ Line, Summary ──▶ print
//!                  └──▶ Latency  ──▶ Report ─────────▶ print
//! ```
//!
//! Times are nanoseconds. What a recording does not show is `None`, never 0.

mod coverage;
mod distribution;
mod event;
mod filter;
pub mod latency;
mod name;
pub mod print;
mod row;
pub mod summary;
mod timehist;
pub mod timeline;
mod tracker;
mod window;

pub use coverage::Coverage;
pub use distribution::Distribution;
pub use event::{
    Event, Kind, MAX_CPUS, Measured, Migration, State, Switch, SwitchOut, Task, Wakeup,
};
pub use filter::{Filter, NumberList, NumberListError};
pub use name::Name;
pub use row::{Line, Row};
pub use timehist::{Timehist, TimehistOptions};
pub use tracker::{Arrival, SwitchOutcome, TaskIndex, Tracker};
pub use window::{Seconds, Window, WindowError};
