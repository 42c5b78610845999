//! The thread, CPU and time with which a line starts, and the numbers within it.

use runlag_decode::{Clock, Context, Sideband, Source, Thread};
use runlag_sched::print::Put;

/// The eight digits of a 32-bit number, one in each byte.
#[inline(always)]
fn hex_digits(number: u64) -> u64 {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let halves = (number << 16 | number) & 0x0000_ffff_0000_ffff;
    let bytes = (halves << 8 | halves) & 0x00ff_00ff_00ff_00ff;
    let nibbles = (bytes << 4 | bytes) & (15 * ONES);
    let letters = (nibbles + 6 * ONES) >> 4 & ONES;
    nibbles + u64::from(b'0') * ONES + u64::from(b'a' - b'9' - 1) * letters
}

pub trait PutTrace: Put {
    /// Without `0x`, on the right of `width` columns.
    #[inline(always)]
    fn hex(&mut self, number: u64, width: usize) -> &mut Self {
        let len = (number | 1).ilog2() as usize / 4 + 1;
        let first = number << (64 - 4 * len);
        let [high, low] = [first >> 32, first & 0xffff_ffff].map(|it| u128::from(hex_digits(it)));
        let digits = (high << 64 | low).to_be_bytes();
        if width > len {
            self.spaces(width - len);
        }
        self.prefix(&digits, len)
    }

    /// A JSON string, as not every reader keeps all 64 bits of a number. 0 is unknown.
    #[inline(always)]
    fn json_address(&mut self, address: u64) -> &mut Self {
        if address == 0 { self.text("null") } else { self.text("\"0x").hex(address, 0).text("\"") }
    }

    #[inline(always)]
    fn json_number(&mut self, number: Option<u64>) -> &mut Self {
        match number {
            Some(number) => self.number(number),
            None => self.text("null"),
        }
    }

    /// `,"NAME_ns":VALUE`. Ticks are no nanoseconds, so they get a field of their own.
    #[inline(always)]
    fn json_time(&mut self, name: &str, clock: Clock, value: Option<u64>) -> &mut Self {
        if clock == Clock::Relative {
            self.text(",\"").text(name).text("_ticks\":").json_number(value);
        }
        self.text(",\"")
            .text(name)
            .text("_ns\":")
            .json_number(value.filter(|_| clock == Clock::Kernel))
    }

    /// Microseconds or ticks, on the right of `width` columns.
    #[inline(always)]
    fn duration(&mut self, clock: Clock, value: Option<u64>, width: usize) -> &mut Self {
        match (clock, value) {
            (Clock::Kernel, Some(it)) => self.aligned(it / 1000, width - 4).text(".").triple(it),
            (Clock::Relative, Some(ticks)) => self.aligned(ticks, width),
            _ => self.spaces(width - 1).text("-"),
        }
    }
}

impl PutTrace for Vec<u8> {}

pub struct Labels<'a> {
    sideband: &'a Sideband,
    pub sources: Vec<Source>,
    pub is_json: bool,
    /// The last label, and the source, thread and times for which it holds.
    text: Vec<u8>,
    holds_for: Option<(usize, Option<Thread>, u64, u64)>,
    /// The label with a time in it. Many lines share one.
    timed: Vec<u8>,
    time: Option<u64>,
}

impl<'a> Labels<'a> {
    pub fn new(sideband: &'a Sideband, sources: Vec<Source>, is_json: bool) -> Self {
        Self {
            sideband,
            sources,
            is_json,
            text: Vec::new(),
            holds_for: None,
            timed: Vec::new(),
            time: None,
        }
    }

    /// A stream has no clock until its first timestamp.
    #[inline(always)]
    pub fn clock(&self, context: &Context) -> Clock {
        if context.time == 0 { Clock::None } else { self.sources[context.source].clock }
    }

    /// Starts a line about `event` at `time`: perf's columns, or the first fields of an object.
    #[inline]
    pub fn start<'b>(
        &mut self,
        out: &'b mut Vec<u8>,
        event: &str,
        context: &Context,
        time: u64,
    ) -> &'b mut Vec<u8> {
        if !self.holds_for.is_some_and(|(source, thread, from, until)| {
            (source, thread) == (context.source, context.thread)
                && (from..until).contains(&context.time)
        }) {
            self.relabel(context);
        }
        if self.time != Some(time) {
            self.retime(self.sources[context.source].clock, time);
        }
        if self.is_json {
            out.text("{\"event\":\"").text(event).text("\"");
        }
        out.extend_from_slice(&self.timed);
        out
    }

    fn retime(&mut self, clock: Clock, time: u64) {
        let out = &mut self.timed;
        out.clear();
        self.time = Some(time);
        if self.is_json {
            out.json_time("time", clock, Some(time).filter(|time| *time != 0));
            return out.extend_from_slice(&self.text);
        }
        out.extend_from_slice(&self.text);
        match clock {
            Clock::Kernel if time != 0 => {
                out.aligned(time / 1_000_000_000, 6).text(".");
                out.triple(time / 1_000_000).triple(time / 1000).triple(time).text(": ")
            }
            Clock::Relative if time != 0 => out.aligned(time, 15).text("t: "),
            _ => out.spaces(15).text("-: "),
        };
    }

    #[cold]
    fn relabel(&mut self, context: &Context) {
        let (source, thread) = (&self.sources[context.source], context.thread);
        let time = if source.clock == Clock::Kernel { context.time } else { u64::MAX };
        let named = thread.and_then(|thread| self.sideband.thread_name(thread.tid, time));
        let name =
            named.map(|(name, _)| name).or(thread.filter(|it| it.tid == 0).map(|_| "swapper"));
        let [pid, tid] = [thread.map(|it| it.pid as i32), thread.map(|it| it.tid as i32)];
        self.text.clear();
        self.time = None;
        if self.is_json {
            self.text.text(",\"source\":").json(&source.name).text(",\"cpu\":").json(&source.cpu);
            self.text
                .text(",\"pid\":")
                .json(&pid)
                .text(",\"tid\":")
                .json(&tid)
                .text(",\"comm\":")
                .json(&name);
        } else {
            let place = source.cpu.map_or_else(|| source.name.clone(), |cpu| format!("{cpu:03}"));
            let (name, tid) = (name.unwrap_or("-"), tid.map_or("-".into(), |tid| tid.to_string()));
            self.text.formatted(format_args!("{name:>16} {tid:>7} [{place}] "));
        }
        let until = named.map_or(u64::MAX, |(_, until)| until);
        self.holds_for = Some((context.source, thread, context.time, until));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hex_is_printf_s() {
        for (shift, width) in (0..=64).zip([0, 16, 20].into_iter().cycle()) {
            let number = 0xfedc_ba98_7654_3210_u64.unbounded_shr(shift);
            assert_eq!(Vec::new().hex(number, width), format!("{number:width$x}").as_bytes());
        }
    }
}
