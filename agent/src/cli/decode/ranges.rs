//! `--ranges`: a line for each run of code with no taken branch in it.

use runlag_decode::{Context, Range, Source};
use runlag_sched::print::Put;

use super::labels::{Labels, PutTrace};

#[derive(Clone, Copy, Default)]
struct Run {
    start: u64,
    end: u64,
    instructions: u64,
}

/// Each source's last run, which may yet go on.
pub struct Ranges(Vec<Run>);

impl Ranges {
    pub fn new(sources: &[Source]) -> Self {
        Self(vec![Run::default(); sources.len()])
    }

    #[inline]
    pub fn add(&mut self, out: &mut Vec<u8>, labels: &Labels, context: &Context, range: &Range) {
        if self.0[context.source].end != range.start {
            self.end_run(out, labels, context.source);
        }
        let run = &mut self.0[context.source];
        let start = if run.instructions == 0 { range.start } else { run.start };
        *run = Run {
            start,
            end: range.end(),
            instructions: run.instructions + u64::from(range.instructions),
        };
    }

    #[inline]
    pub fn end_run(&mut self, out: &mut Vec<u8>, labels: &Labels, source: usize) {
        let (run, name) = (std::mem::take(&mut self.0[source]), &labels.sources[source].name);
        if run.instructions == 0 {
            return;
        }
        if labels.is_json {
            out.text("{\"source\":").json(name).text(",\"start\":\"0x").hex(run.start, 0);
            out.text("\",\"end\":\"0x").hex(run.end, 0);
            out.text("\",\"instructions\":").number(run.instructions).text("}\n");
        } else {
            out.text(name).text(" ").hex(run.start, 0).text(" ").hex(run.end, 0);
            out.text(" ").aligned(run.instructions, 0).text("\n");
        }
    }
}
