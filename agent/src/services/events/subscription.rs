//! Serves one request from the flight recorder, in the agent or in a standalone command.

use std::time::Duration;

use anyhow::{Context, Result};
use runlag_api::Selection;
use runlag_api::protocol::{Batch, Request, Span, StreamInfo};
use runlag_capture::{Capture, Event, Stream};
use rustc_hash::FxHashMap;

const BATCH_EVENTS: usize = 2048;
/// Every look at the rings causes switches of its own, so a quiet host is looked at less often.
const QUIET_PAUSE: Duration = Duration::from_millis(25);
const BUSY_PAUSE: Duration = Duration::from_millis(4);
/// Paths are sent again this often, which follows renames and lets removed cgroups be forgotten.
const CGROUP_MEMORY_NS: u64 = 1_000_000_000;

pub struct Subscription<'a> {
    capture: &'a Capture,
    stream: Stream<'a>,
    selection: Option<Selection>,
    end: u64,
    until: u64,
    pause: Duration,
    read_since_pause: usize,
    /// Whether the selection picks each cgroup that the client knows.
    cgroups: FxHashMap<u32, bool>,
    cgroups_since: u64,
}

impl<'a> Subscription<'a> {
    pub fn open(capture: &'a Capture, request: Request) -> Result<(StreamInfo, Self)> {
        let Request { span, mut selection, ids, pid_namespace } = request;
        let now = capture.now();
        if let Some(selection) = &mut selection {
            translate_ids(capture, pid_namespace, selection)?;
        }
        let nanoseconds = |span: Duration| u64::try_from(span.as_nanos()).unwrap_or(u64::MAX);
        let (start, end) = match span {
            Span::Past(span) => {
                (now.saturating_sub(nanoseconds(span)).max(capture.recorded_since()), now)
            }
            Span::Coming(span) => (now, now.saturating_add(span.map_or(u64::MAX, nanoseconds))),
        };
        let agent_version = env!("CARGO_PKG_VERSION").into();
        let host_ids = host_ids(capture, pid_namespace, &ids)?;
        let info =
            StreamInfo { agent_version, now, start, cpus: capture.recorded_cpus(), host_ids };
        let subscription = Self {
            capture,
            stream: capture.stream(start),
            selection,
            end,
            until: start,
            pause: Duration::ZERO,
            read_since_pause: 0,
            cgroups: FxHashMap::default(),
            cgroups_since: now,
        };
        Ok((info, subscription))
    }

    /// Waits a moment if the last batch had caught up, and returns what has happened since.
    pub fn next_batch(&mut self) -> Batch {
        let left = Duration::from_nanos(self.end.saturating_sub(self.until));
        std::thread::sleep(self.pause.min(left));
        let now = self.capture.now();
        let mut batch = Batch::default();
        if now > self.cgroups_since + CGROUP_MEMORY_NS {
            (batch.resets_cgroups, self.cgroups_since) = (true, now);
            self.cgroups.clear();
        }
        let caught_up = self.stream.read(now, self.end, BATCH_EVENTS, |event| {
            self.read_since_pause += 1;
            self.until = event.time();
            let selection = self.selection.as_ref();
            let is_picked = match &event {
                Event::Lost { .. } => true,
                Event::Migration(_) => selection.is_none(),
                Event::Switch(switch) => {
                    selection.is_none_or(|selection| selection.picks(switch))
                        && *self.cgroups.entry(switch.cgroup).or_insert_with(|| {
                            let path = self.capture.cgroup_path(switch.cgroup);
                            let is_picked =
                                selection.is_none_or(|s| s.picks_cgroup(path.as_deref()));
                            if is_picked {
                                batch.cgroups.push((switch.cgroup, path));
                            }
                            is_picked
                        })
                }
            };
            if is_picked {
                batch.events.push(event);
            }
        });
        self.pause = match caught_up.map(|_| std::mem::take(&mut self.read_since_pause)) {
            None => Duration::ZERO,
            Some(..256) => QUIET_PAUSE,
            Some(_) => BUSY_PAUSE,
        };
        self.until = self.until.max(caught_up.unwrap_or(0));
        Batch { until: self.until, is_last: caught_up == Some(self.end), ..batch }
    }
}

/// Replaces a selection's pids and tids, which are those of `namespace`, with the host's.
pub fn translate_ids(capture: &Capture, namespace: u32, selection: &mut Selection) -> Result<()> {
    selection.pid = host_ids(capture, namespace, &selection.pid)?;
    selection.tid = host_ids(capture, namespace, &selection.tid)?;
    Ok(())
}

fn host_ids(capture: &Capture, namespace: u32, ids: &[u32]) -> Result<Vec<u32>> {
    let found = capture.host_ids(namespace, ids)?.into_iter().zip(ids);
    found
        .map(|(found, id)| {
            found.with_context(|| {
                format!(
                    "nothing matched id {id}: no task has it in this pid namespace, or the agent cannot see into it"
                )
            })
        })
        .collect()
}
