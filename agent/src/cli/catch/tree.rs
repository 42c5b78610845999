//! The slow call's call tree, where there is trace hardware.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use runlag_api::Selection;
use runlag_api::hardware_trace::{CallBatch, TraceRequest};
use runlag_incident::{Branch, Tree};
use rustc_hash::FxHashSet;

use crate::cli::source::Source;
use crate::cli::traced_calls::{self, Calls};

/// Of all threads together. Older calls are dropped.
const MAX_CALLS: usize = 1 << 20;
const MAX_BRANCHES: usize = 1000;
const MAX_DEPTH: usize = 200;
/// Calls shorter than this fraction of the limit are left out, or we could not keep up.
const RESOLUTION: u32 = 10_000;
/// How long the trace may take to be decoded up to the call's end.
const DECODE_TIMEOUT: Duration = Duration::from_secs(5);

/// A thread, and the time of its slow call.
type TreeRequest = (u32, Range<u64>);

pub struct TreeRecorder {
    wanted: mpsc::Sender<TreeRequest>,
    thread: JoinHandle<Result<Option<Tree>>>,
}

impl TreeRecorder {
    /// Returns once tracing is on.
    pub fn start(source: &Source, pid: u32, limit: Duration) -> Result<Self> {
        let ((wanted, requests), (started, has_started)) = (mpsc::channel(), mpsc::channel());
        let (source, shortest_ns) =
            (Source { socket: source.socket.clone() }, (limit / RESOLUTION).as_nanos() as u64);
        let selection = Selection { pid: vec![pid], ..Selection::default() };
        let request = TraceRequest {
            selection,
            functions: vec!["*".into()],
            shortest_ns,
            ..TraceRequest::default()
        };
        let thread = thread::Builder::new().spawn(move || {
            traced_calls::follow(&source, request, |calls| {
                let _ = started.send(());
                CallLog { shortest_ns, ..CallLog::default() }.follow(calls, &requests)
            })
        })?;
        match has_started.recv() {
            Ok(()) => Ok(Self { wanted, thread }),
            Err(_) => Err(join(thread).err().unwrap_or(anyhow!("tracing did not start"))),
        }
    }

    pub fn tree(self, tid: u32, span: Range<u64>) -> Result<Option<Tree>> {
        let _ = self.wanted.send((tid, span));
        join(self.thread)
    }
}

fn join(thread: JoinHandle<Result<Option<Tree>>>) -> Result<Option<Tree>> {
    thread.join().map_err(|_| anyhow!("the thread that reads the hardware trace has panicked"))?
}

struct TracedCall {
    tid: u32,
    span: Range<u64>,
    function: Arc<str>,
}

#[derive(Default)]
struct CallLog {
    shortest_ns: u64,
    /// In order of return.
    entries: VecDeque<TracedCall>,
    names: FxHashSet<Arc<str>>,
    until: u64,
    /// The stretches of time in which calls may be missing.
    gaps: VecDeque<Range<u64>>,
    dropped_until: u64,
}

#[derive(Default)]
struct Node {
    function: Arc<str>,
    count: u64,
    duration_ns: u64,
    callees: Vec<Node>,
}

impl CallLog {
    fn follow(
        mut self,
        mut calls: Calls,
        requests: &mpsc::Receiver<TreeRequest>,
    ) -> Result<Option<Tree>> {
        let (tid, span) = loop {
            match requests.try_recv() {
                Ok(wanted) => break wanted,
                Err(mpsc::TryRecvError::Disconnected) => return Ok(None),
                Err(mpsc::TryRecvError::Empty) => match calls.next_batch()? {
                    Some(batch) => self.add(batch),
                    None => {
                        return Ok(requests.recv().ok().map(|(tid, span)| self.tree(tid, span)));
                    }
                },
            }
        };
        let asked = Instant::now();
        while self.until < span.end
            && asked.elapsed() < DECODE_TIMEOUT
            && let Some(batch) = calls.next_batch()?
        {
            self.add(batch);
        }
        Ok(Some(self.tree(tid, span)))
    }

    fn add(&mut self, batch: CallBatch) {
        let stretch = self.until..batch.until.max(self.until);
        self.until = stretch.end;
        if batch.lost + batch.dropped_bytes + batch.errors > 0 {
            self.gaps.push_back(stretch);
        }
        for call in batch.calls {
            let function = self.names.get(&*call.function).cloned().unwrap_or_else(|| {
                let name = Arc::<str>::from(call.function);
                self.names.insert(name.clone());
                name
            });
            let span = call.time_ns.saturating_sub(call.duration_ns)..call.time_ns;
            self.entries.push_back(TracedCall { tid: call.tid, span, function });
        }
        let calls = self.entries.drain(..self.entries.len().saturating_sub(MAX_CALLS));
        let gaps = self.gaps.drain(..self.gaps.len().saturating_sub(MAX_CALLS));
        let ends = calls.map(|entry| entry.span.end).chain(gaps.map(|gap| gap.end));
        self.dropped_until = ends.fold(self.dropped_until, u64::max);
    }

    /// Nests calls by their times, and adds up those that were reached by the same path.
    fn tree(&self, tid: u32, span: Range<u64>) -> Tree {
        let is_inside = |it: &&TracedCall| {
            it.tid == tid && span.start <= it.span.start && it.span.end <= span.end
        };
        let (mut root, mut open) = (Node::default(), Vec::<(u64, usize)>::new());
        let mut is_whole = self.dropped_until <= span.start
            && self.until >= span.end
            && !self.gaps.iter().any(|gap| gap.start <= span.end && gap.end >= span.start);
        // Backwards, a caller comes before its callees.
        for entry in self.entries.iter().rev().filter(is_inside) {
            while open.pop_if(|(start, _)| entry.span.start < *start).is_some() {}
            if open.len() == MAX_DEPTH {
                is_whole = false;
                continue;
            }
            let callees =
                &mut open.iter().fold(&mut root, |node, &(_, at)| &mut node.callees[at]).callees;
            let at =
                callees.iter().position(|it| it.function == entry.function).unwrap_or_else(|| {
                    callees.push(Node { function: entry.function.clone(), ..Node::default() });
                    callees.len() - 1
                });
            callees[at].count += 1;
            callees[at].duration_ns += entry.span.end - entry.span.start;
            open.push((entry.span.start, at));
        }
        let mut branches = Vec::new();
        flatten(root.callees, 0, &mut branches);
        let mut times: Vec<_> =
            branches.iter().map(|it| std::cmp::Reverse(it.duration_ns)).collect();
        times.sort_unstable();
        let floor = times.get(MAX_BRANCHES).map_or(0, |time| time.0 + 1);
        branches.retain(|branch| branch.duration_ns >= floor);
        Tree { shortest_ns: self.shortest_ns.max(floor), is_whole, branches }
    }
}

fn flatten(mut nodes: Vec<Node>, depth: u32, branches: &mut Vec<Branch>) {
    nodes.sort_by_key(|node| std::cmp::Reverse(node.duration_ns));
    for Node { function, count, duration_ns, callees } in nodes {
        branches.push(Branch { function: function.to_string(), depth, count, duration_ns });
        flatten(callees, depth + 1, branches);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_thread_s_calls_within_the_span_are_nested_and_added_up() {
        let calls = [
            (1, 0..5, "before"),
            (1, 12..15, "read"),
            (2, 11..18, "elsewhere"),
            (1, 10..20, "load"),
            (1, 20..30, "read"),
            (1, 30..40, "read"),
            (1, 30..60, "load"),
            (1, 0..99, "main"),
        ];
        let entry =
            |(tid, span, name): (_, _, &str)| TracedCall { tid, span, function: name.into() };
        let mut log =
            CallLog { entries: calls.map(entry).into(), until: 100, ..CallLog::default() };
        let tree = log.tree(1, 8..70);
        let branches =
            tree.branches.iter().map(|it| (it.depth, &*it.function, it.count, it.duration_ns));
        assert_eq!(
            Vec::from_iter(branches),
            [(0, "load", 2, 40), (1, "read", 2, 13), (0, "read", 1, 10)]
        );
        assert!(tree.is_whole && !log.tree(1, 8..101).is_whole);
        log.add(CallBatch { lost: 1, until: 200, ..CallBatch::default() });
        assert!(log.tree(1, 8..70).is_whole && !log.tree(1, 8..150).is_whole);
    }
}
