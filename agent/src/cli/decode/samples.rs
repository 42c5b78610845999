//! `--itrace`'s instruction, branch and PTWRITE samples.

use runlag_decode::{BranchKind, Clock, Context, PtWrite, Range, Sideband, Source, Taken};
use runlag_sched::print::Put;

use super::itrace::{Itrace, Period};
use super::labels::{Labels, PutTrace};
use super::names::Names;

/// Picks one stream's instruction samples.
pub struct Sampler {
    period: u64,
    /// The length of a tick in the stream's unit of time, if the period is in ticks.
    tick: Option<f64>,
    /// Instructions since the last sample.
    passed: u64,
    /// The time of the last range or branch.
    time: u64,
    /// That time in ticks, and one more for each instruction since, as perf reckons.
    ticks: u64,
    /// The tick from which the next sample is due.
    due: u64,
}

impl Sampler {
    /// `tick` is the length of a tick in nanoseconds. With no clock, periods count instructions.
    pub fn new(period: Period, source: &Source, tick: Option<f64>) -> Self {
        let tick = tick.unwrap_or(1.0);
        let (period, is_timed) = match period {
            Period::Instructions(count) => (count, false),
            Period::Ticks(ticks) => (ticks, true),
            Period::Nanoseconds(time) => ((time as f64 / tick) as u64, true),
        };
        let tick = Some(tick).filter(|_| is_timed && period > 1 && source.clock != Clock::None);
        // perf rounds ticks down to a power of two.
        let period = if tick.is_some() { 1 << period.ilog2() } else { period.max(1) };
        Self { period, tick, passed: 0, time: 0, ticks: 0, due: 0 }
    }

    /// Time that was not traced earns no sample.
    pub fn branch(&mut self, context: &Context, taken: &Taken) {
        self.set_time(context.time);
        if taken.begins_trace {
            self.start_period();
        }
    }

    #[inline]
    fn set_time(&mut self, time: u64) {
        if let Some(tick) = self.tick.filter(|_| time != self.time) {
            self.ticks = (time as f64 / tick) as u64;
        }
        self.time = time;
    }

    fn start_period(&mut self) {
        self.due = self.due.max((self.ticks | (self.period - 1)).saturating_add(1));
    }

    /// Counts instructions if no sample is due among them.
    fn try_to_pass(&mut self, instructions: u64) -> bool {
        let ticks = self.ticks.saturating_add(instructions);
        let can_pass = match self.tick {
            Some(_) => ticks < self.due,
            None => self.passed + instructions < self.period,
        };
        if can_pass {
            (self.ticks, self.passed) = (ticks, self.passed + instructions);
        }
        can_pass
    }

    /// Calls `sample` with the address, time and weight of each instruction that is due.
    #[inline]
    pub fn pick(
        &mut self,
        sideband: &Sideband,
        context: &Context,
        range: &Range,
        mut sample: impl FnMut(u64, u64, u64),
    ) {
        // On x86 a timing packet dates the branch that ends the range, not what led up to it.
        let before =
            if range.mode.isa.is_x86() && self.time != 0 { self.time } else { context.time };
        self.set_time(context.time);
        if self.try_to_pass(range.instructions.into()) {
            return;
        }
        sideband.instructions(context.space, range, |address, bytes| {
            if !self.try_to_pass(1) {
                let is_last = address.wrapping_add(bytes.len() as u64) == range.end();
                sample(address, if is_last { context.time } else { before }, self.passed + 1);
                (self.ticks, self.passed) = (self.ticks.saturating_add(1), 0);
                self.start_period();
            }
            true
        });
    }
}

#[inline]
pub fn print_instruction(
    out: &mut Vec<u8>,
    labels: &mut Labels,
    names: &mut Names,
    context: &Context,
    (address, time, weight): (u64, u64, u64),
) {
    labels.start(out, "instruction", context, time);
    if labels.is_json {
        out.text(",\"period\":").number(weight).text(",\"ip\":");
    } else {
        out.aligned(weight, 10).text(" instructions: ");
    }
    out.extend_from_slice(names.location(context.space, address));
    out.text(if labels.is_json { "}\n" } else { "\n" });
}

pub fn print_ptwrite(
    out: &mut Vec<u8>,
    labels: &mut Labels,
    names: &mut Names,
    context: &Context,
    ptwrite: &PtWrite,
) {
    labels.start(out, "ptwrite", context, context.time);
    if labels.is_json {
        out.text(",\"payload\":\"0x").hex(ptwrite.payload, 0).text("\",\"ip\":");
    } else {
        out.text("ptwrite: payload: 0x").hex(ptwrite.payload, 0).text(" ");
    }
    out.extend_from_slice(names.location(context.space, ptwrite.address.unwrap_or(0)));
    out.text(if labels.is_json { "}\n" } else { "\n" });
}

/// As in perf, `c` takes in all that leaves the straight path for elsewhere, and `r` the reverse.
#[inline]
pub fn is_wanted(itrace: &Itrace, taken: &Taken) -> bool {
    use BranchKind::*;
    let is_interrupt = taken.kind.is_none() && !taken.begins_trace && !taken.is_abort;
    let is_call = matches!(taken.kind, Some(Call | FarCall | Trap | VmEntry)) || is_interrupt;
    let is_return = matches!(taken.kind, Some(Return | FarReturn | SystemReturn));
    itrace.branches && !itrace.calls && !itrace.returns
        || itrace.calls && (is_call || taken.ends_trace)
        || itrace.returns && (is_return || taken.begins_trace)
}

/// perf's word for a branch, apart from the start and end of tracing.
fn kind(taken: &Taken) -> &'static str {
    match taken.kind {
        Some(BranchKind::Jump) if taken.is_conditional => "jcc",
        Some(BranchKind::Jump | BranchKind::FarJump | BranchKind::Waypoint) => "jmp",
        Some(BranchKind::Call) => "call",
        Some(BranchKind::Return) => "return",
        Some(BranchKind::FarCall) => "syscall",
        Some(BranchKind::Trap) => "int",
        Some(BranchKind::FarReturn) => "iret",
        Some(BranchKind::SystemReturn) => "sysret",
        Some(BranchKind::VmEntry) => "vmentry",
        None if taken.is_abort => "tx abrt",
        None if taken.begins_trace || taken.from == 0 && taken.ends_trace => "",
        None if taken.to == 0 => "async",
        None => "hw int",
    }
}

#[inline]
pub fn print_branch(
    out: &mut Vec<u8>,
    labels: &mut Labels,
    names: &mut Names,
    context: &Context,
    taken: &Taken,
) {
    let edge = match (taken.begins_trace, taken.ends_trace) {
        (true, _) => "tr strt",
        (_, true) => "tr end",
        _ => "",
    };
    let kind = kind(taken);
    let between = if edge.is_empty() || kind.is_empty() { "" } else { " " };
    let transaction = if taken.in_transaction && !taken.is_abort { " (x)" } else { "" };
    labels.start(out, "branch", context, context.time);
    if labels.is_json {
        out.text(",\"kind\":\"")
            .text(edge)
            .text(between)
            .text(kind)
            .text(transaction)
            .text("\",\"from\":");
    } else {
        out.text("branches: ")
            .column(16, |out| out.text(edge).text(between).text(kind).text(transaction));
    }
    out.extend_from_slice(names.location(context.space, taken.from));
    out.text(if labels.is_json { ",\"to\":" } else { " => " });
    out.extend_from_slice(names.location(context.space, taken.to));
    out.text(if labels.is_json { "}\n" } else { "\n" });
}
