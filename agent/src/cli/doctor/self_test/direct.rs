//! The parts of the self-test that use the hardware themselves, and not through the agent.

use std::io::{self, BufReader};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use runlag_api::Connection;
use runlag_capture::host;
use runlag_pmu::{
    Description, Error, Plan, Readout, Records, Scope, Session, Setup, Spec, Synthesizer,
    spawn_in_pid_namespace,
};
use runlag_tracelive::{Call, Files, LiveDecoder, Options, Patterns, Waits};

use super::TIMEOUT;
use super::workload::{FUNCTIONS, INNER_CALLS, OUTER_CALLS, Workload, inner_filter};
use crate::cli::doctor::{Finding, Status};
use crate::cli::source::Source;
use crate::cli::traced_calls::reserve_hardware;
use crate::services::tracer;

/// So that the known calls fit, even at a page for each time slice.
const LARGE_RING: usize = 4 << 20;
const ALL_INNER_CALLS: usize = OUTER_CALLS * INNER_CALLS;

/// All of one session on one workload.
pub struct Traced {
    pub pid: u32,
    pub description: Description,
    pub known: Records,
    pub readouts: Vec<Readout>,
}

impl Traced {
    /// The outer calls, the inner ones, and the gaps that are errors.
    fn count_calls(&self) -> (usize, usize, u64) {
        let options = Options { functions: Patterns::new([FUNCTIONS]), shortest: 0, threads: 1 };
        let (mut decoder, waits) = (LiveDecoder::new(options, Files::default()), Waits::default());
        let (mut outer, mut inner, mut errors) = (0, 0, 0);
        let mut count = |call: &Call| {
            if call.name.function.ends_with("inner") {
                inner += 1;
            } else if call.is_whole || self.description.filter.is_empty() {
                // Even outside a filter, returns to it give it a call that is cut.
                outer += 1;
            }
        };
        decoder.begin(&self.description, &self.known, 0..=u64::MAX);
        for readout in &self.readouts {
            let round = decoder.round(readout, TIMEOUT, &waits, &mut count);
            errors += round.errors.iter().map(|(_, count, _)| count).sum::<u64>();
        }
        decoder.end(&waits, &mut count);
        (outer, inner, errors)
    }
}

pub struct Direct {
    plan: Plan,
    /// The test of the full ring, for the report.
    pub traced: Option<Traced>,
    _reservation: Option<BufReader<Connection>>,
}

impl Direct {
    pub const CHECKS: [&str; 3] = ["test_container", "test_filter", "test_full_ring"];

    pub fn new(source: &Source, events: &[Spec]) -> Result<Self> {
        Ok(Self {
            plan: tracer::plan(events)?,
            traced: None,
            _reservation: reserve_hardware(source)?,
        })
    }

    /// In the order of [`Self::CHECKS`].
    pub fn run(&mut self) -> [Finding; 3] {
        let filter = match self.plan.pmu.text("nr_addr_filters").as_deref() {
            None | Some("0") => (Status::Skip, "the hardware has no address filters".into()),
            Some(_) => finding(self.filter()),
        };
        [finding(self.container()), filter, finding(self.full_ring())]
    }

    fn open(&self, workload: &Workload, filter: String, bytes: usize) -> Result<(Session, Traced)> {
        let (pid, mut known) = (workload.pid(), Records::default());
        let scope = Scope::Processes(vec![pid]);
        let setup = Setup { scope, filter, aux_bytes: bytes, ..Setup::default() };
        let mut session = Session::open(&self.plan, &setup, host::now)?;
        Synthesizer::default().add([pid], &mut known);
        if self.plan.traces_kernel() {
            Synthesizer::add_kernel(&mut known);
        }
        session.resume()?;
        let description = session.description().clone();
        Ok((session, Traced { pid, description, known, readouts: Vec::new() }))
    }

    fn expect_calls(&self, mut workload: Workload, filter: String, outer: usize) -> Result<String> {
        let (mut session, mut traced) = self.open(&workload, filter, LARGE_RING)?;
        workload.make_calls()?;
        traced.readouts.push(session.pause()?);
        let (found_outer, inner, errors) = traced.count_calls();
        let counts =
            format!("{found_outer} of {outer} outer and {inner} of {ALL_INNER_CALLS} inner calls");
        ensure!(
            (found_outer, inner) == (outer, ALL_INNER_CALLS),
            "the trace shows {counts}, and has {errors} gaps"
        );
        Ok(counts)
    }

    fn container(&self) -> Result<String> {
        let workload = Workload::start(spawn_in_pid_namespace)?;
        let counts = self.expect_calls(workload, String::new(), OUTER_CALLS)?;
        Ok(format!("{counts} decoded in a new pid namespace"))
    }

    fn filter(&self) -> Result<String> {
        self.expect_calls(Workload::start(Command::spawn)?, inner_filter()?, 0)?;
        Ok(format!(
            "a filter for the inner function leaves its {ALL_INNER_CALLS} calls and no others"
        ))
    }

    fn full_ring(&mut self) -> Result<String> {
        let mut workload = Workload::start(Command::spawn)?;
        let (mut session, traced) = self.open(&workload, String::new(), 1)?;
        let Traced { readouts, .. } = self.traced.insert(traced);
        let (started, mut spell) = (Instant::now(), Duration::from_millis(10));
        workload.make_calls()?;
        while !readouts.iter().flat_map(|it| &it.chunks).any(|chunk| chunk.is_truncated) {
            ensure!(started.elapsed() < TIMEOUT, "the smallest ring was never reported full");
            let read_at = Instant::now() + spell;
            while Instant::now() < read_at {
                workload.spin(10)?;
            }
            readouts.push(session.read()?);
            let has_trace = readouts.iter().any(|readout| !readout.chunks.is_empty());
            ensure!(has_trace, "the hardware gave no trace");
            spell *= 2;
        }
        workload.make_calls()?;
        let last = session.pause()?;
        let bytes: usize = last.chunks.iter().map(|chunk| chunk.bytes.len()).sum();
        readouts.push(last);
        ensure!(bytes > 0, "after the ring was full, the hardware gave no more trace");
        Ok(format!("a full ring is reported, and {bytes} more bytes of trace follow"))
    }
}

fn finding(outcome: Result<String>) -> Finding {
    let is_denied = |error: &anyhow::Error| {
        let cause = match error.downcast_ref() {
            Some(Error::Kernel { error, .. }) => Some(error),
            _ => error.downcast_ref::<io::Error>(),
        };
        cause.is_some_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
    };
    match outcome {
        Ok(detail) => (Status::Ok, detail),
        Err(error) if is_denied(&error) => (Status::Skip, format!("needs root: {error:#}")),
        Err(error) => (Status::Fail, format!("{error:#}")),
    }
}
