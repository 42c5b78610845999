//! `--itrace`'s instruction and branch samples.

use runlag_hwtrace::{BranchKind, Clock, Context, Range, Sideband, Source, Taken};
use runlag_sched::print::Put;

use super::itrace::{Itrace, Period};
use super::labels::Labels;
use super::names::Names;

/// Picks one stream's instruction samples.
pub struct Sampler {
    /// In the stream's time if `is_timed`, or else in instructions.
    period: u64,
    is_timed: bool,
    /// Instructions since the last sample.
    passed: u64,
    /// The number of the period in which the last sample fell.
    last_period: Option<u64>,
    /// The time of the last range or branch.
    pub time: u64,
}

impl Sampler {
    /// `tick` is the length of a tick in nanoseconds. With no clock, an instruction counts as one.
    pub fn new(period: Period, source: &Source, tick: Option<f64>) -> Self {
        let has_clock = source.clock != Clock::None;
        let (period, is_timed) = match period {
            Period::Instructions(count) => (count, false),
            Period::Ticks(ticks) => {
                (tick.map_or(ticks, |tick| (ticks as f64 * tick) as u64), has_clock)
            }
            Period::Nanoseconds(time) => (time, has_clock),
        };
        let is_timed = is_timed && period > 1;
        Self { period: period.max(1), is_timed, passed: 0, last_period: None, time: 0 }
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
        let before = std::mem::replace(&mut self.time, context.time);
        let before = if range.mode.isa.is_x86() && before != 0 { before } else { context.time };
        let mut left = u64::from(range.instructions);
        let is_due = match self.is_timed {
            true => self.last_period != Some(context.time / self.period),
            false => self.passed + left >= self.period,
        };
        if !is_due {
            self.passed += left;
            return;
        }
        sideband.instructions(context.space, range, |address, _| {
            (self.passed, left) = (self.passed + 1, left.saturating_sub(1));
            let time = if left == 0 { context.time } else { before };
            let is_due = match self.is_timed {
                true => self.last_period.replace(time / self.period) != Some(time / self.period),
                false => self.passed >= self.period,
            };
            if is_due {
                sample(address, time, std::mem::take(&mut self.passed));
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
