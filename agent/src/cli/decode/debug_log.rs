//! `--itrace=d`: the decoder's log of packets, instructions and perf's other records.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::ops::RangeInclusive;

use anyhow::{Context as _, Result};
use runlag_decode::{Clock, Context, Gap, Range, Sideband, Source};
use runlag_sched::print::Put;

use super::itrace::LogOptions;
use super::labels::PutTrace;

/// With `+e`, how much of the log before an error is kept. perf keeps as much.
const KEPT_BYTES: usize = 16 << 10;

pub struct Log {
    buffer: Vec<u8>,
    /// `None` for standard output.
    file: Option<(File, String)>,
    only_errors: bool,
    events: VecDeque<(u64, String)>,
    sources: Vec<Source>,
}

impl Log {
    pub fn new(
        options: LogOptions,
        protocol: &str,
        sources: Vec<Source>,
        mut events: Vec<(u64, String)>,
        window: Option<&RangeInclusive<u64>>,
    ) -> Result<Self> {
        events.retain(|(time, _)| {
            options.all_events || !options.no_events && window.is_none_or(|it| it.contains(time))
        });
        let name = format!("{protocol}.log");
        let file = if options.to_output {
            None
        } else {
            Some((File::create(&name).with_context(|| format!("cannot create {name}"))?, name))
        };
        Ok(Self {
            buffer: Vec::new(),
            file,
            only_errors: options.only_errors,
            events: events.into(),
            sources,
        })
    }

    pub fn file_name(&self) -> Option<&str> {
        self.file.as_ref().map(|(_, name)| name.as_str())
    }

    fn start(&mut self, context: &Context) -> &mut Vec<u8> {
        let is_comparable = self.sources[context.source].clock == Clock::Kernel;
        self.add_events(if is_comparable { context.time } else { u64::MAX });
        self.buffer.text(&self.sources[context.source].name).text(" ")
    }

    fn add_events(&mut self, until: u64) {
        while let Some((time, text)) = self.events.pop_front_if(|(time, _)| *time <= until) {
            self.buffer.text("event time ").number(time).text(" ").text(&text).text("\n");
        }
    }

    pub fn packet(&mut self, context: &Context, line: &str) {
        self.start(context).text(line).text("\n");
    }

    pub fn range(&mut self, sideband: &Sideband, context: &Context, range: &Range) {
        sideband.instructions(context.space, range, |address, bytes| {
            let out = self.start(context).text("    insn ").hex(address, 0).text(":");
            for byte in bytes {
                out.text(if *byte < 16 { " 0" } else { " " }).hex((*byte).into(), 0);
            }
            out.text("\n");
            true
        });
    }

    pub fn gap(
        &mut self,
        out: &mut Vec<u8>,
        context: &Context,
        gap: Gap,
        address: Option<u64>,
    ) -> Result<()> {
        let (word, address) = (if gap.is_error() { "ERROR" } else { "gap" }, address.unwrap_or(0));
        self.start(context)
            .formatted(format_args!("{word}: {gap}, at {address:#x} time {}\n", context.time));
        if self.only_errors && gap.is_error() {
            self.forget();
            self.write(out)?;
        }
        Ok(())
    }

    /// Keeps the last whole lines that fit in [`KEPT_BYTES`].
    fn forget(&mut self) {
        if let Some(extra) = self.buffer.len().checked_sub(KEPT_BYTES) {
            let line_end = self.buffer[extra..].iter().position(|byte| *byte == b'\n');
            self.buffer.drain(..line_end.map_or(extra, |end| extra + end + 1));
        }
    }

    /// Passes on what has been logged: at once to `out`, to stay in order with its other lines.
    pub fn pass_on(&mut self, out: &mut Vec<u8>) -> Result<()> {
        let is_full = self.buffer.len() > 4 * KEPT_BYTES;
        if self.only_errors {
            if is_full {
                self.forget();
            }
        } else if is_full || self.file.is_none() {
            self.write(out)?;
        }
        Ok(())
    }

    fn write(&mut self, out: &mut Vec<u8>) -> Result<()> {
        match &mut self.file {
            Some((file, name)) => {
                file.write_all(&self.buffer).with_context(|| format!("cannot write {name}"))?
            }
            None => out.extend_from_slice(&self.buffer),
        }
        self.buffer.clear();
        Ok(())
    }

    pub fn finish(&mut self, out: &mut Vec<u8>) -> Result<()> {
        self.add_events(u64::MAX);
        if self.only_errors { Ok(()) } else { self.write(out) }
    }
}
