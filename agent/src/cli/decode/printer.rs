//! Hands the decoded trace to whichever outputs were asked for.

use anyhow::Result;
use runlag_decode::{
    Call, Clock, Context, Detail, Gap, PtWrite, Range, Sideband, Sink, Source, Summary, Taken,
};
use runlag_sched::print::Put;

use super::calls::Calls;
pub use super::debug_log::Log;
use super::itrace::Itrace;
use super::labels::Labels;
use super::names::Names;
use super::ranges::Ranges;
use super::samples::Sampler;
use super::{functions, report, samples};
use crate::cli::output::Output;
use crate::cli::progress::Progress;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum View {
    Ranges,
    Calls,
    Functions,
    Stats,
}

/// What to print.
#[derive(Clone, Copy)]
pub struct Request {
    pub view: Option<View>,
    pub itrace: Itrace,
    pub is_json: bool,
}

impl Request {
    pub fn detail(&self) -> Detail {
        let Itrace { instructions, branches, ptwrites, log, quick, .. } = self.itrace;
        match self.view {
            _ if quick > 0 => Detail::Quick,
            _ if branches || log.is_some() => Detail::Blocks,
            _ if instructions.is_some() => Detail::Ranges,
            Some(View::Ranges) => Detail::Ranges,
            Some(View::Calls) => Detail::Calls,
            _ if ptwrites => Detail::Calls,
            _ => Detail::Profile,
        }
    }
}

pub struct Printer<'a> {
    request: Request,
    sideband: &'a Sideband,
    output: Output,
    labels: Labels<'a>,
    names: Names<'a>,
    ranges: Option<Ranges>,
    calls: Option<Calls>,
    samplers: Vec<Sampler>,
    pub log: Option<Log>,
    progress: Progress,
    pub total_bytes: Option<u64>,
    has_printed: bool,
    failure: Result<()>,
}

impl<'a> Printer<'a> {
    /// `tick` is the length of the trace clock's tick in nanoseconds.
    pub fn new(
        request: Request,
        sideband: &'a Sideband,
        sources: Vec<Source>,
        tick: Option<f64>,
    ) -> Result<Self> {
        let sampler = |source| Some(Sampler::new(request.itrace.instructions?, source, tick));
        Ok(Self {
            request,
            sideband,
            output: Output::new()?,
            names: Names::new(sideband, request.is_json),
            ranges: (request.view == Some(View::Ranges)).then(|| Ranges::new(&sources)),
            calls: (request.view == Some(View::Calls)).then(Calls::default),
            samplers: sources.iter().filter_map(sampler).collect(),
            labels: Labels::new(sideband, sources, request.is_json),
            log: None,
            progress: Progress::new(request.detail() != Detail::Profile),
            total_bytes: None,
            has_printed: false,
            failure: Ok(()),
        })
    }

    /// Ends each event.
    #[inline(always)]
    fn write(&mut self) {
        if self.log.is_some() || self.output.is_full() {
            self.write_now();
        }
    }

    #[inline(never)]
    fn write_now(&mut self) {
        if self.failure.is_err() {
            return self.output.buffer.clear();
        }
        let logged = self.log.as_mut().map_or(Ok(()), |log| log.pass_on(&mut self.output.buffer));
        self.has_printed |= !self.output.buffer.is_empty();
        self.failure =
            logged.and_then(|()| if self.output.is_full() { self.output.flush() } else { Ok(()) });
    }

    /// The clock of the trace as a whole.
    pub fn clock(&self, summary: &Summary) -> Clock {
        let has = |clock| self.labels.sources.iter().any(|source| source.clock == clock);
        let timed = [Clock::Relative, Clock::Kernel].into_iter().find(|clock| has(*clock));
        timed.filter(|_| summary.totals.times.is_some()).unwrap_or(Clock::None)
    }

    /// Prints what needs the whole trace, and says whether anything at all was printed.
    pub fn finish(mut self, summary: &Summary, threads: usize) -> Result<bool> {
        let clock = self.clock(summary);
        self.progress = Progress::Off;
        self.failure?;
        let (out, is_json) = (&mut self.output.buffer, self.request.is_json);
        if let Some(ranges) = &mut self.ranges {
            (0..self.labels.sources.len())
                .for_each(|source| ranges.end_run(out, &self.labels, source));
        }
        if let Some(calls) = &mut self.calls {
            calls.flush_pending(out, &mut self.labels, &mut self.names);
        }
        if let Some(log) = &mut self.log {
            log.finish(out)?;
        }
        match self.request.view {
            Some(View::Functions) => {
                _ = functions::print(out, &summary.profile, &self.names, threads, clock, is_json)
            }
            Some(View::Stats) => report::print_stats(out, &summary.totals, clock, is_json),
            _ => {}
        }
        let has_printed = self.has_printed || !out.is_empty();
        self.output.flush().map(|()| has_printed)
    }
}

impl Sink for Printer<'_> {
    #[inline]
    fn range(&mut self, context: &Context, range: &Range) {
        let out = &mut self.output.buffer;
        if let Some(log) = &mut self.log {
            log.range(self.sideband, context, range);
        }
        if let Some(ranges) = &mut self.ranges {
            ranges.add(out, &self.labels, context, range);
        }
        if let Some(sampler) = self.samplers.get_mut(context.source) {
            sampler.pick(self.sideband, context, range, |address, time, weight| {
                let sample = (address, time, weight);
                samples::print_instruction(out, &mut self.labels, &mut self.names, context, sample);
            });
        }
        self.write();
    }

    #[inline]
    fn branch(&mut self, context: &Context, taken: &Taken) {
        if let Some(sampler) = self.samplers.get_mut(context.source) {
            sampler.branch(context, taken);
        }
        if samples::is_wanted(&self.request.itrace, taken) {
            samples::print_branch(
                &mut self.output.buffer,
                &mut self.labels,
                &mut self.names,
                context,
                taken,
            );
            self.write();
        }
    }

    fn ptwrite(&mut self, context: &Context, ptwrite: &PtWrite) {
        if self.request.itrace.ptwrites {
            let out = &mut self.output.buffer;
            if let Some(calls) = &mut self.calls {
                calls.flush_pending(out, &mut self.labels, &mut self.names);
            }
            samples::print_ptwrite(out, &mut self.labels, &mut self.names, context, ptwrite);
            self.write();
        }
    }

    fn sample(&mut self, context: &Context, address: u64) {
        if self.request.itrace.instructions.is_some() {
            let (out, sample) = (&mut self.output.buffer, (address, context.time, 1));
            samples::print_instruction(out, &mut self.labels, &mut self.names, context, sample);
            self.write();
        }
    }

    #[inline]
    fn enter(&mut self, context: &Context, call: &Call) {
        if let Some(calls) = &mut self.calls {
            calls.enter(&mut self.output.buffer, &mut self.labels, &mut self.names, context, call);
            self.write();
        }
    }

    #[inline]
    fn exit(&mut self, context: &Context, call: &Call) {
        if let Some(calls) = &mut self.calls {
            calls.exit(&mut self.output.buffer, &mut self.labels, &mut self.names, context, call);
            self.write();
        }
    }

    fn gap(&mut self, context: &Context, gap: Gap, address: Option<u64>, depth: usize) {
        let (out, labels, itrace) =
            (&mut self.output.buffer, &mut self.labels, &self.request.itrace);
        if let (Some(log), Ok(())) = (&mut self.log, &self.failure) {
            self.failure = log.gap(out, context, gap, address);
        }
        if let Some(ranges) = &mut self.ranges {
            ranges.end_run(out, labels, context.source);
        }
        if let Some(calls) = self.calls.as_mut().filter(|_| !labels.is_json) {
            calls.flush_pending(out, labels, &mut self.names);
            Calls::gap(out, labels, context, gap, depth);
        }
        let is_error = itrace.errors && gap.is_error() && !report::is_hidden(itrace, gap);
        if is_error || self.calls.is_some() && labels.is_json {
            labels.start(out, "gap", context, context.time);
            if labels.is_json {
                out.text(",\"reason\":").json(&gap.to_string()).text(",\"ip\":");
            } else {
                out.formatted(format_args!("instruction trace error: {gap}, at "));
            }
            out.extend_from_slice(
                self.names.location(context.space, address.unwrap_or(0)).trim_ascii_start(),
            );
            out.text(if labels.is_json { "}\n" } else { "\n" });
        }
        self.write();
    }

    fn log(&mut self, context: &Context, line: &str) {
        if let Some(log) = &mut self.log {
            log.packet(context, line);
            self.write();
        }
    }

    fn progress(&mut self, bytes: u64) {
        self.progress.update((bytes, self.total_bytes));
    }

    fn is_done(&self) -> bool {
        self.failure.is_err()
    }
}
