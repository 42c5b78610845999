//! `/debug/pprof/delay`: the delay of the next seconds, as profile scrapers expect it.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use runlag_api::blame::BlameQuery;
use runlag_blame::ProfileBuilder;
use tokio::time::{Instant, sleep_until};

use super::reply::{Outcome, PROFILE, Reply};
use super::worker::Worker;
use crate::daemon::{Agent, answers};
use crate::formats::blame::pprof;
use crate::formats::parameters::Parameters;
use crate::services::blame::search::ANSWER_DETAIL;

/// As for a Go program's CPU profile.
const DEFAULT_LENGTH: Duration = Duration::from_secs(30);
/// A busy host holds less than a minute to the second, so a profile is collected in parts.
const PART: Duration = Duration::from_secs(5);

struct Collector {
    agent: Arc<Agent>,
    parameters: Parameters,
    /// Where the next part begins.
    since: SystemTime,
    sum: ProfileBuilder,
}

impl Collector {
    /// Adds all that has been accounted for since the last part.
    fn add_part(mut self) -> Outcome<Self> {
        let Parameters { selection, blockers, .. } = self.parameters.clone();
        let until = SystemTime::now() + Duration::from_hours(1);
        let query = BlameQuery { since: self.since, until, selection, blockers };
        let part = answers::one_at_a_time(|| self.agent.blame_service()?.answer(query))?.profile;
        self.since = self.since.max(UNIX_EPOCH + Duration::from_nanos(part.period.end_ns));
        self.sum.merge(&part);
        self.sum.bound(ANSWER_DETAIL);
        Ok(self)
    }
}

pub async fn collect(parameters: Parameters, agent: Arc<Agent>, worker: &Worker) -> Outcome {
    let length = parameters.seconds.map_or(DEFAULT_LENGTH, Duration::from_secs);
    let start = move || {
        let (since, sum) = (SystemTime::now(), ProfileBuilder::default());
        // The part that ends now only marks the start.
        let collector = Collector { agent, parameters, since, sum }.add_part()?;
        Ok(Collector { sum: ProfileBuilder::default(), ..collector })
    };
    let mut collector = worker.run(start).await?;
    let (mut due, end) = (Instant::now(), Instant::now() + length);
    while due < end {
        due = end.min(Instant::now() + PART);
        sleep_until(due).await;
        collector = worker.run(move || collector.add_part()).await?;
    }
    let write = move || {
        let (profile, mut reply) = (collector.sum.build(ANSWER_DETAIL), Reply::new(PROFILE));
        pprof::write(&mut reply, profile.period, &profile.entries())?;
        Ok(reply)
    };
    worker.run(write).await
}
