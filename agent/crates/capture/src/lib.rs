//! runlag's kernel edge: loads the eBPF programs and reads what they write.
//!
//! Histograms, the task table and the flight recorder's rings are arrays mapped into this process,
//! so reading them takes no system call and never delays the scheduler.

#![allow(unsafe_code)]

mod btf;
pub mod calls;
mod cgroup_names;
mod cgroups;
mod copies;
mod delays;
mod error;
mod event;
pub mod host;
mod inspector;
mod isolation;
mod loader;
mod mapped;
mod namespaces;
mod offsets;
mod pending;
mod programs;
mod python;
mod relocate;
mod ring;
mod sampler;
mod settings;
mod stream;
mod timer;
mod totals;

use std::sync::Mutex;

use aya::Ebpf;
use aya_log::EbpfLogger;
use runlag_layout::TaskSlot;
use runlag_sync::lock;

pub use cgroups::{CgroupUsage, Collect, GroupOf};
pub use copies::{StackCopy, until_zero};
pub use delays::{Causes, NotableDelay, Notice, Quota};
pub use error::Error;
pub use event::{Arrival, Event, Migration, Switch, Task, TaskState, TimeSlice, Waker};
pub use pending::{Description, LongestWaits};
pub use runlag_layout::Cause;
pub use runlag_layout::ProgramId;
pub use sampler::{NEARBY_NS, StackSample};
pub use settings::{MAX_BOUNDS, MAX_CGROUP_BOUNDS, Settings};
pub use stream::Stream;
pub use totals::{Distribution, Totals};

use crate::mapped::Mapped;

/// The attached programs. Dropping this detaches them.
pub struct Capture {
    programs: Mutex<Ebpf>,
    links: Mutex<rustc_hash::FxHashMap<&'static str, aya::programs::tp_btf::BtfTracePointLinkId>>,
    /// Used only while `programs` is locked.
    inspection: Mapped<runlag_layout::Inspection>,
    new_cgroups: std::os::fd::OwnedFd,
    watched: Mapped<u64>,
    recent_quotas: Mutex<delays::RecentQuotas>,
    warnings: Mutex<EbpfLogger<&'static dyn log::Log>>,
    clock: host::Clock,
    rings: ring::Rings,
    tasks: Mapped<TaskSlot>,
    cgroups: Mutex<cgroups::Cgroups>,
    totals: Mutex<totals::Accumulator>,
    at_start: pending::AtStart,
    delay_notices: Mutex<aya::maps::RingBuf<aya::maps::MapData>>,
    timers: Mutex<sampler::Timers>,
    samples: Mapped<runlag_layout::StackSample>,
    copies: Mutex<aya::maps::RingBuf<aya::maps::MapData>>,
    python_frames: Mutex<python::WaitingFrames>,
    copies_fd: std::os::fd::OwnedFd,
    sizes: settings::Sizes,
    armed_at: u64,
    map_bytes: u64,
}

impl Capture {
    /// The time on the events' clock, the host's `CLOCK_MONOTONIC`.
    pub fn now(&self) -> u64 {
        self.clock.now()
    }

    /// The date and time of a moment on the events' clock.
    pub fn wall_clock(&self, time: u64) -> std::time::SystemTime {
        std::time::SystemTime::now()
            - std::time::Duration::from_nanos(self.now().saturating_sub(time))
    }

    /// How often [`Self::collect_cgroups`] and [`Self::forward_warnings`] want to be called.
    pub const UPKEEP_INTERVAL: std::time::Duration = std::time::Duration::from_millis(250);

    /// Passes the eBPF programs' warnings to the `log` crate.
    pub fn forward_warnings(&self) {
        lock(&self.warnings).flush();
    }

    /// The size of the arrays shared with the kernel, which keeps all of them in memory.
    pub fn map_bytes(&self) -> u64 {
        self.map_bytes
    }
}
