//! `--calls`: the call tree, in the manner of ftrace's function graph.

use runlag_decode::{Call, Context, Gap};
use runlag_sched::print::Put;

use super::labels::{Labels, PutTrace};
use super::names::Names;

const DURATION_WIDTH: usize = 12;
/// Deeper calls are numbered instead, so that lines do not grow with a recursion.
const MAX_INDENTS: usize = 100;

#[derive(Default)]
pub struct Calls {
    /// An entry whose line waits in case the return comes next, as they then share it.
    pending: Option<(Context, Call)>,
}

fn indent(out: &mut Vec<u8>, depth: usize) -> &mut Vec<u8> {
    out.text(" | ").spaces(2 * depth.min(MAX_INDENTS));
    if depth > MAX_INDENTS { out.text("[").number(depth).text("] ") } else { out }
}

impl Calls {
    #[inline]
    pub fn enter(
        &mut self,
        out: &mut Vec<u8>,
        labels: &mut Labels,
        names: &mut Names,
        context: &Context,
        call: &Call,
    ) {
        if !labels.is_json {
            self.flush_pending(out, labels, names);
            self.pending = Some((*context, *call));
        }
    }

    /// Prints the entry that was held back.
    #[inline]
    pub fn flush_pending(&mut self, out: &mut Vec<u8>, labels: &mut Labels, names: &mut Names) {
        if let Some((context, call)) = self.pending.take() {
            labels.start(out, "", &context, call.start).spaces(DURATION_WIDTH + 1);
            indent(out, call.depth).text(&names.function(call.function).name);
            out.text(if call.saw_entry { "() {\n" } else { "() { /* already running */\n" });
        }
    }

    #[inline]
    pub fn exit(
        &mut self,
        out: &mut Vec<u8>,
        labels: &mut Labels,
        names: &mut Names,
        context: &Context,
        call: &Call,
    ) {
        let clock = labels.clock(context);
        let duration = (call.start != 0).then_some(call.end - call.start);
        if labels.is_json {
            let clock = labels.sources[context.source].clock;
            labels
                .start(out, "call", context, call.start)
                .text(&names.function(call.function).json);
            out.text(",\"depth\":").number(call.depth);
            out.json_time("duration", clock, duration.filter(|_| call.is_whole));
            out.json_time("seen", clock, duration).json_time(
                "self",
                clock,
                duration.map(|_| call.own),
            );
            out.json_time("off_cpu", clock, duration.map(|_| call.off_cpu));
            out.text(if call.saw_entry { ",\"entered\":true" } else { ",\"entered\":false" });
            out.text(if call.is_whole { ",\"partial\":false}\n" } else { ",\"partial\":true}\n" });
            return;
        }
        let is_same = |(pending, entry): &mut (Context, Call)| {
            (pending.source, pending.thread, entry.depth)
                == (context.source, context.thread, call.depth)
        };
        let is_leaf = self.pending.take_if(|pending| is_same(pending) && call.saw_entry).is_some();
        self.flush_pending(out, labels, names);
        labels.start(out, "", context, if is_leaf { call.start } else { call.end });
        out.duration(clock, duration, DURATION_WIDTH).text(if call.is_whole { " " } else { "+" });
        if is_leaf {
            indent(out, call.depth).text(&names.function(call.function).name).text("();\n");
        } else {
            indent(out, call.depth).text("}\n");
        }
    }

    pub fn gap(out: &mut Vec<u8>, labels: &mut Labels, context: &Context, gap: Gap, depth: usize) {
        labels.start(out, "", context, context.time).spaces(DURATION_WIDTH + 1);
        indent(out, depth).formatted(format_args!("/* gap: {gap} */\n"));
    }
}
