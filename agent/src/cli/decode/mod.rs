//! `runlag decode`: what the CPU executed, from recorded hardware trace.

mod calls;
mod debug_log;
mod functions;
pub mod input;
pub mod itrace;
mod labels;
pub mod names;
mod printer;
mod ranges;
pub mod report;
mod samples;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail};
use runlag_decode::{Clock, Totals};
use runlag_sched::Window;

use self::input::{ImageArgs, InputArgs};
use self::itrace::{Itrace, Period};
use self::printer::{Log, Printer, Request, View};
use super::exit::Usage;

/// Each thread learns the code for itself, and one of them has to put the results in order.
const MAX_DEFAULT_THREADS: NonZeroUsize = NonZeroUsize::new(8).unwrap();

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    images: ImageArgs,
    #[command(flatten)]
    view: ViewArgs,
    /// List events as `perf script --itrace` does: i[PERIOD] instructions, b branches, c calls,
    /// r returns, w PTWRITE values, q quick decode, e errors (-o, -l), d debug log (+a, -a, +e, +o)
    #[arg(long, value_name = "OPTS")]
    itrace: Option<Itrace>,
    /// Decode only this time span, in seconds as the time column shows them; either end may be left out
    #[arg(long, value_name = "START,STOP", allow_hyphen_values = true)]
    time: Option<Window>,
    /// How many threads decode; the output does not depend on it [default: one per CPU, up to 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[group(multiple = false)]
struct ViewArgs {
    /// Print each range of executed code: SOURCE START END INSTRUCTIONS
    #[arg(long)]
    ranges: bool,
    /// Print the call tree, with the duration of each call
    #[arg(long)]
    calls: bool,
    /// Print each function's call count, total and self time, and percentiles (the default)
    #[arg(long)]
    functions: bool,
    /// Print totals: bytes, packets, instructions, calls and errors
    #[arg(long)]
    stats: bool,
}

impl Args {
    fn request(&self) -> Result<Request> {
        let ViewArgs { ranges, calls, functions, stats } = self.view;
        let mut itrace = self.itrace.unwrap_or_default();
        let functions = functions || itrace == Itrace::default();
        let views = [
            (ranges, View::Ranges),
            (calls, View::Calls),
            (stats, View::Stats),
            (functions, View::Functions),
        ];
        let view = views.into_iter().find(|(is_chosen, _)| *is_chosen).map(|(_, view)| view);
        if itrace.quick > 0 && view.is_some() {
            bail!(Usage(
                "--itrace=q does not follow the code, so it cannot be used with --ranges, --calls, --functions or --stats".into()
            ));
        }
        if itrace.quick > 0
            && !itrace.branches
            && !itrace.ptwrites
            && !itrace.errors
            && itrace.log.is_none()
        {
            itrace.instructions.get_or_insert(Period::Instructions(1));
        }
        if self.json && itrace.log.is_some_and(|log| log.to_output) {
            bail!(Usage(
                "--itrace=d+o would mix text into the --json output; drop +o to log to a file"
                    .into()
            ));
        }
        Ok(Request { view, itrace, is_json: self.json })
    }

    fn threads(&self) -> NonZeroUsize {
        let chosen = self.threads.and_then(|threads| NonZeroUsize::new(threads.into()));
        chosen.unwrap_or_else(default_threads)
    }
}

pub fn default_threads() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN).min(MAX_DEFAULT_THREADS)
}

pub fn run(args: &Args) -> Result<()> {
    let request = args.request()?;
    let (itrace, threads) = (request.itrace, args.threads());
    runlag_decode::keep_heaps();
    if threads.get() > 1 {
        std::thread::spawn(runlag_decode::warm_up);
    }
    let mut options = args.images.options()?;
    options.keeps_events = itrace.log.is_some_and(|log| log.all_events || !log.no_events);
    options.is_very_quick = itrace.quick > 1;
    let input = args.input.open(&args.images, &options)?;
    let sources: Vec<_> = input.streams.iter().map(|stream| stream.source()).collect();
    let window = args.time.map(|window| window.clip(0)..=window.clip(u64::MAX));
    if window.is_some() && sources.iter().any(|source| source.clock != Clock::Kernel) {
        bail!(
            "{}: --time needs timestamps on the kernel's clock, and this trace has none",
            args.input.name()
        );
    }

    let mut printer = Printer::new(request, &input.sideband, sources.clone(), input.tick)?;
    printer.total_bytes = input.bytes;
    if let Some(log) = itrace.log {
        printer.log = Some(Log::new(log, input.protocol, sources, input.events, window.as_ref())?);
    }
    let log_name = printer.log.as_ref().and_then(Log::file_name).map(str::to_owned);
    let (detail, log) = (request.detail(), itrace.log.is_some());
    let options = runlag_decode::Options { detail, log, threads, window, piece_size: None };
    let summary = runlag_decode::decode(&input.sideband, input.streams, &options, &mut printer);
    let summary = summary.with_context(|| args.input.name())?;
    let clock = printer.clock(&summary);
    let has_printed = printer.finish(&summary, threads.get())?;

    let late_note = input.late_notes.and_then(|note| note());
    for message in
        report::losses(&input.sideband, &summary.totals, &itrace).iter().chain(&late_note)
    {
        log::warn!("{message}");
    }
    if clock == Clock::Relative && request.view != Some(View::Ranges) {
        log::info!("times are relative: ticks of the trace's own clock, not the kernel's time");
    }
    let is_blank = summary.totals.instructions == 0 && itrace.quick == 0 && !itrace.ptwrites;
    match log_name {
        Some(name) => log::info!("the decoder's log is in {name}"),
        None if !has_printed || is_blank => {
            log::info!("{}", why_empty(args, &request, &summary.totals))
        }
        None => {}
    }
    if let Some(fault) = input.fault {
        return Err(fault).with_context(|| args.input.name());
    }
    Ok(())
}

fn why_empty(args: &Args, request: &Request, totals: &Totals) -> &'static str {
    let Itrace { instructions, branches, ptwrites, .. } = request.itrace;
    let only_ptwrites = instructions.is_none() && !branches && ptwrites && request.view.is_none();
    let only_errors = instructions.is_none() && !branches;
    match totals {
        Totals { instructions: 0, errors: 0, .. } if args.time.is_some() => {
            "no code was traced within --time"
        }
        Totals { bytes: 0, .. } => "the recording holds no trace data",
        Totals { packets: 0, .. } => "the trace has no sync point to start from",
        _ if only_ptwrites => "the trace has no PTWRITE values; record with intel_pt/ptw/",
        Totals { instructions: 0, errors: 1.., .. } => {
            "the traced code was not found; say where it is with --symfs or --image"
        }
        _ if only_errors && request.view.is_none() => "there are no errors to report",
        Totals { instructions: 0, .. } => "the trace shows no code running",
        _ if request.view.is_some() => "the trace shows no call, and no symbol covers its code",
        _ => "the trace has nothing that --itrace asks for",
    }
}
