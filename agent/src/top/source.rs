//! The thread that reads the flight recorder and answers the screen's questions.

use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result};
use runlag_capture::host;

use super::Message;
use super::tally::{HISTORY, Key, Tally};
use crate::incidents::query::{Query, Wanted, Worst};
use crate::incidents::story::Story;
use crate::incidents::{Inquiry, Processes, lookup};
use crate::live::overview::Overview;
use crate::live::protocol::{Call, Request, Span};
use crate::live::selection::Selection;
use crate::live::{self, Feed, Source};
use crate::metrics::CgroupLevel;
use crate::pods::Pods;

const SECOND_NS: u64 = 1_000_000_000;

pub struct Question {
    pub number: u64,
    pub wanted: Wanted,
    /// The row that it is about, if any.
    pub key: Option<Key>,
}

pub fn watch(
    source: &Source,
    mut selection: Selection,
    duration: Option<Duration>,
    post: &Sender<Message>,
    questions: &Receiver<Question>,
) -> Result<()> {
    // Every task's switches are needed to tell whom the selected ones waited for.
    let ids = [&selection.pid[..], &selection.tid].concat();
    let request = Request { ids, ..Request::new(Span::Coming(duration), None) };
    source.with_feed(request, |mut feed| {
        let (pids, tids) = feed.opening.host_ids.split_at(selection.pid.len());
        (selection.pid, selection.tid) = (pids.into(), tids.into());
        let mut tally = Tally::new(selection.clone(), feed.capture().is_none());
        let mut processes = Processes::new();
        // Without the privilege to sample, delays are explained without functions.
        feed.capture().inspect(|capture| _ = capture.sample_stacks(live::STANDALONE_SAMPLE_RATE));
        let publish = |tally: &mut Tally, feed: &Feed| -> Result<()> {
            let overview = match feed.capture() {
                Some(capture) => Overview::of(capture, &Pods::default()),
                None => ask_agent(source, &Call::Overview)?,
            };
            let _ = post.send(Message::Snapshot(tally.close_second(overview).into()));
            Ok(())
        };
        publish(&mut tally, &feed)?;
        let mut due = feed.opening.start + SECOND_NS;
        while let Some(batch) = feed.next_batch()? {
            tally.name_cgroups(batch.cgroups);
            for event in batch.events.iter().map(Some).chain([None]) {
                let time = event.map_or(batch.until, |event| event.time());
                // After a long stop, the seconds that no history would show are skipped.
                due = due.max(time.saturating_sub(SECOND_NS * HISTORY as u64));
                while time >= due {
                    publish(&mut tally, &feed)?;
                    processes.expire();
                    due += SECOND_NS;
                }
                event.inspect(|event| tally.observe(event));
            }
            if let Some(question) = questions.try_iter().last() {
                let stories = answer(source, &feed, query(&question, &selection), &mut processes);
                let _ = post.send(Message::Answer(question.number, stories));
            }
        }
        Ok(())
    })
}

fn ask_agent<T: serde::de::DeserializeOwned>(source: &Source, call: &Call) -> Result<T> {
    Ok(live::call(live::connect(&source.socket)?.context("the agent stopped")?, call)?.0)
}

fn query(question: &Question, selection: &Selection) -> Query {
    let mut selection = selection.clone();
    let mut group = None;
    match &question.key {
        Some(Key::Task(tid)) => selection.tid = vec![*tid],
        Some(Key::Cgroup(name)) => group = Some(name.to_string()),
        None => {}
    }
    let since = (question.wanted == Wanted::Worst).then(|| Duration::from_secs(HISTORY as u64));
    let pid_namespace = host::HOST_PID_NAMESPACE;
    Query { wanted: question.wanted, since, selection, group, pid_namespace }
}

fn answer(
    source: &Source,
    feed: &Feed,
    query: Query,
    processes: &mut Processes,
) -> Result<Vec<Story>> {
    let Some(capture) = feed.capture() else {
        let agent = live::connect(&source.socket)?.context("the agent stopped")?;
        return Ok(lookup::ask(agent, query)?.stories);
    };
    anyhow::ensure!(query.wanted == Wanted::Worst, "only an agent keeps incidents, and none runs");
    let inquiry = Inquiry { capture, level: CgroupLevel::Workload };
    let mut worst = Worst::default();
    inquiry.add_worst(&query, &mut worst, || processes)?;
    Ok(Vec::from_iter(worst.choose().0))
}
