//! The thread that reads the flight recorder and answers the screen's questions.

use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result};
use runlag_api::protocol::{Call, Request, Span};
use runlag_api::query::{Period, Query, Wanted};
use runlag_api::{Selection, client};
use runlag_capture::host;
use runlag_host::CgroupLevel;
use runlag_incident::Incident;

use super::aggregator::{Aggregator, HISTORY, Key};
use super::message::Message;
use crate::cli::source::{EventStream, STANDALONE_SAMPLE_RATE, Source};
use crate::services::events::overview;
use crate::services::incidents::search::Worst;
use crate::services::incidents::{Analyzer, Processes, Sampler};
use crate::services::pods::Pods;

const SECOND_NS: u64 = 1_000_000_000;

pub struct Question {
    pub number: u64,
    pub wanted: Wanted,
    /// The row that it is about, if any.
    pub key: Option<Key>,
}

pub fn run(
    source: &Source,
    mut selection: Selection,
    duration: Option<Duration>,
    sender: &Sender<Message>,
    questions: &Receiver<Question>,
) -> Result<()> {
    // Every task's switches are needed to tell whom the selected ones waited for.
    let ids = [&selection.pid[..], &selection.tid].concat();
    let request = Request { ids, ..Request::new(Span::Coming(duration), None) };
    source.with_events(request, |mut stream| {
        let (pids, tids) = stream.info.host_ids.split_at(selection.pid.len());
        (selection.pid, selection.tid) = (pids.into(), tids.into());
        let mut aggregator = Aggregator::new(selection.clone(), stream.capture().is_none());
        let sampler = std::sync::Arc::new(Sampler::new(STANDALONE_SAMPLE_RATE));
        let mut processes = Processes::new(sampler.clone());
        let publish = |aggregator: &mut Aggregator, stream: &EventStream| -> Result<()> {
            let overview = match stream.capture() {
                Some(capture) => overview(capture, &Pods::default()),
                None => ask_agent(source, &Call::Overview)?,
            };
            let _ = sender.send(Message::Snapshot(aggregator.close_second(overview).into()));
            Ok(())
        };
        publish(&mut aggregator, &stream)?;
        let mut due = stream.info.start + SECOND_NS;
        sampler.run_during(stream.capture(), || {
            while let Some(batch) = stream.next_batch()? {
                aggregator.name_cgroups(batch.cgroups);
                for event in batch.events.iter().map(Some).chain([None]) {
                    let time = event.map_or(batch.until, |event| event.time());
                    // After a long stop, the seconds that no history would show are skipped.
                    due = due.max(time.saturating_sub(SECOND_NS * HISTORY as u64));
                    while time >= due {
                        publish(&mut aggregator, &stream)?;
                        processes.expire();
                        due += SECOND_NS;
                    }
                    if let Some(event) = event {
                        aggregator.observe(event);
                    }
                }
                if let Some(question) = questions.try_iter().last() {
                    let incidents =
                        answer(source, &stream, query(&question, &selection), &mut processes);
                    let _ = sender.send(Message::Answer(question.number, incidents));
                }
            }
            Ok(())
        })
    })
}

fn ask_agent<T: serde::de::DeserializeOwned>(source: &Source, call: &Call) -> Result<T> {
    Ok(client::call(client::connect(&source.socket)?.context("the agent stopped")?, call)?.0)
}

fn query(question: &Question, selection: &Selection) -> Query {
    let mut selection = selection.clone();
    let mut group = None;
    match &question.key {
        Some(Key::Task(tid)) => selection.tid = vec![*tid],
        Some(Key::Cgroup(name)) => group = Some(name.to_string()),
        None => {}
    }
    let period = match question.wanted {
        Wanted::Worst => Period::last(Duration::from_secs(HISTORY as u64)),
        _ => Period::default(),
    };
    let pid_namespace = host::HOST_PID_NAMESPACE;
    Query { group, pid_namespace, ..Query::new(question.wanted, period, selection) }
}

fn answer(
    source: &Source,
    stream: &EventStream,
    query: Query,
    processes: &mut Processes,
) -> Result<Vec<Incident>> {
    let Some(capture) = stream.capture() else {
        let agent = client::connect(&source.socket)?.context("the agent stopped")?;
        return Ok(client::query(agent, query)?.incidents);
    };
    anyhow::ensure!(
        query.wanted == Wanted::Worst,
        "incidents are kept by the agent, which is not running; start `runlag agent`"
    );
    let analyzer = Analyzer { capture, level: CgroupLevel::Workload };
    let mut worst = Worst::default();
    analyzer.add_worst(&query, &mut worst, || processes)?;
    Ok(Vec::from_iter(worst.choose().0))
}
