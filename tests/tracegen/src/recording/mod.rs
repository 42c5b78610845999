//! What a tracer captured of a timeline, whatever its protocol.

mod peer_input;
mod perf_data;

use std::fmt;
use std::fs;
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, bail};

use crate::timeline::{Stay, Timeline};

/// How `perf record` was told to trace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// `-a`: each CPU traces without pause.
    SystemWide,
    /// The default: a ring for each CPU, with tracing on only while the workload runs there.
    Workload,
    /// `--per-thread`: a ring that follows each thread.
    PerThread,
}

/// What one stream of trace follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Cpu(u32),
    Thread(u32),
}

impl Scope {
    pub fn source(self, stay: &Stay) -> Source {
        match self {
            Scope::PerThread => Source::Thread(stay.task.tid),
            _ => Source::Cpu(stay.cpu),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Source::Cpu(cpu) => write!(f, "cpu{cpu}"),
            Source::Thread(tid) => write!(f, "tid{tid}"),
        }
    }
}

impl FromStr for Source {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.split_at_checked(3) {
            Some(("cpu", number)) => Ok(Source::Cpu(number.parse()?)),
            Some(("tid", number)) => Ok(Source::Thread(number.parse()?)),
            _ => bail!("{name:?} is not a source"),
        }
    }
}

/// Whether a decoder can know that a piece was executed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seen {
    No,
    Yes,
    /// It follows from the code after the last packet before a gap. Decoders stop sooner or later.
    Maybe,
}

pub struct Recording<'a> {
    pub timeline: &'a Timeline,
    pub event: Event,
    pub rings: Vec<Ring>,
    /// For each piece of the timeline.
    pub seen: Vec<Seen>,
    /// The lines that tell a peer's harness how the tracer was set up.
    pub peer_setup: String,
}

/// The perf event that traced.
pub struct Event {
    pub pmu: &'static str,
    pub config: u64,
    pub scope: Scope,
    pub traces_kernel: bool,
    /// Whether records carry a time.
    pub is_timed: bool,
    /// The type and words of AUXTRACE_INFO.
    pub info: (u32, Vec<u64>),
    /// The AUX_OUTPUT_HW_ID of each CPU, if the kernel sends them.
    pub hardware_ids: Vec<u64>,
}

pub const PMU_TYPE: u32 = 10;
pub const AUX_TRUNCATED: u64 = 1;
pub const AUX_OVERWRITE: u64 = 2;

/// An AUX ring's whole stream.
pub struct Ring {
    pub source: Source,
    pub bytes: Vec<u8>,
    /// What the kernel announced, in AUX records.
    pub spans: Vec<Span>,
    /// What perf copied out and when, in AUXTRACE records.
    pub reads: Vec<(Range<usize>, u64)>,
    /// The parts that a peer decodes, each from a fresh start.
    pub unbroken: Vec<Range<usize>>,
}

pub struct Span {
    pub bytes: Range<usize>,
    pub time: u64,
    pub stay: usize,
    pub flags: u64,
}

impl Ring {
    pub fn new(source: Source) -> Self {
        Self { source, bytes: vec![], spans: vec![], reads: vec![], unbroken: vec![] }
    }

    /// How many bytes have been announced.
    pub fn head(&self) -> usize {
        self.spans.last().map_or(0, |span| span.bytes.end)
    }

    /// Announces the bytes that are new, if any.
    pub fn announce(&mut self, time: u64, stay: usize, flags: u64) {
        let bytes = self.head()..self.bytes.len();
        if !bytes.is_empty() {
            self.spans.push(Span { bytes, time, stay, flags });
        }
    }

    /// Reads the ring whenever `watermark` bytes have been announced, after a loss, and at the end.
    pub fn read_all(&mut self, watermark: usize) {
        let mut tail = 0;
        for span in &self.spans {
            let end = span.bytes.end;
            if end - tail >= watermark || span.flags & AUX_TRUNCATED != 0 || end == self.head() {
                self.reads.push((tail..end, span.time + 1));
                tail = end;
            }
        }
    }
}

impl Recording<'_> {
    /// Writes `perf.data`, and the same trace for the peers' harnesses: `manifest` and `trace.bin`.
    pub fn save(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)?;
        perf_data::write(self, &folder.join("perf.data"))?;
        peer_input::write(self, folder)
    }
}
