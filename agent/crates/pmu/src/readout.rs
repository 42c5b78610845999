//! What reading the rings gives.

use std::sync::{Arc, LazyLock};

use runlag_perfdata::{Body, Header, Record, SampleId, TimeConv};

use crate::attrs::dummy_attr;
use crate::{Hardware, Plan};

static HEADER: LazyLock<Header> = LazyLock::new(|| {
    let mut header = Header::default();
    header.add_attr(dummy_attr());
    header
});

/// Records as the kernel writes them. Those of one CPU's one event are in time order.
#[derive(Clone, Default)]
pub struct Records(pub(crate) Vec<u8>);

impl Records {
    pub fn push(&mut self, body: &Body, id: &SampleId) {
        runlag_perfdata::append_record(body, id, HEADER.attrs()[0].sample_format, &mut self.0);
    }

    /// Adds one of another `Records`' records.
    pub fn copy(&mut self, record: &Record) {
        let size = record.body.len() as u64 + 8;
        self.0.extend(
            (u64::from(record.kind) | u64::from(record.misc) << 32 | size << 48).to_le_bytes(),
        );
        self.0.extend_from_slice(record.body);
    }

    pub fn append(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Record<'_>> {
        self.iter_from(0)
    }

    pub(crate) fn iter_from(&self, offset: usize) -> impl Iterator<Item = Record<'_>> {
        let mut rest = &self.0[offset..];
        std::iter::from_fn(move || {
            let head = u64::from_le_bytes(*rest.first_chunk()?);
            let body = rest.split_off(..(head >> 48) as usize)?.get(8..)?;
            Some(Record {
                kind: head as u32,
                misc: (head >> 32) as u16,
                offset: 0,
                body,
                header: &HEADER,
            })
        })
    }
}

/// A stretch of one AUX ring's stream.
#[derive(Clone)]
pub struct Chunk {
    /// The CPU that has the ring, or with rings per thread, the thread.
    pub owner: u32,
    pub offset: u64,
    pub bytes: Arc<Vec<u8>>,
    /// The ring was full, so tracing stopped after these bytes.
    pub is_truncated: bool,
}

/// Times are on perf's clock.
#[derive(Clone, Default)]
pub struct Readout {
    pub records: Records,
    pub chunks: Vec<Chunk>,
    /// This and the earlier readouts hold all that happened before this time.
    pub until: u64,
    /// The sideband is complete up to this later time, which all the trace precedes.
    pub sideband_until: u64,
    /// The counter at `until`.
    pub reference: u64,
    /// What to add, wrapping, to get the time on the caller's clock. It drifts.
    pub clock_offset: u64,
    /// The time that the readout covers, summed over the CPUs.
    pub traced_ns: u64,
    /// Before this time, threads may have run untraced with no gap in the trace to show it.
    pub holes_until: u64,
    /// Every CPU stopped tracing at the end, if only for a moment.
    pub ends_in_pause: bool,
    /// The session has missed a change of CPUs or of its cgroup, or VMX has stopped it, and should be opened anew.
    pub is_stale: bool,
}

/// What the trace of a session does not say about itself.
#[derive(Clone, Debug)]
pub struct Description {
    pub plan: Plan,
    /// The CPUs that are traced.
    pub cpus: Vec<u32>,
    /// With rings per thread, the threads that have one, in order.
    pub threads: Vec<u32>,
    /// The CPUs that are online, and have their sideband recorded.
    pub online: Vec<u32>,
    pub time: TimeConv,
    /// All the trace is later than this.
    pub opened_at: u64,
    /// Whether only some tasks are traced.
    pub is_selective: bool,
    pub is_snapshot: bool,
    /// The address filter, as the kernel took it.
    pub filter: String,
}

impl Description {
    /// The [owners](Chunk::owner) of the rings, in order.
    pub fn owners(&self) -> &[u32] {
        if self.plan.is_per_thread { &self.threads } else { &self.cpus }
    }

    /// The type and the words of perf's `AUXTRACE_INFO`.
    pub fn info(&self) -> (u32, Vec<u64>) {
        let Self { plan, is_snapshot, .. } = self;
        match &plan.hardware {
            Hardware::Intel(intel) => (
                1,
                intel.info(&plan.pmu, plan.is_per_thread, &self.time, *is_snapshot, &self.filter),
            ),
            Hardware::CoreSight(coresight) => {
                (3, coresight.info(&plan.pmu, &plan.words(), &self.cpus, *is_snapshot))
            }
        }
    }
}
