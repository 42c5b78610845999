//! Keeps the directory in step with the API server. A failure costs only new names.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use runlag_host::Pod;
use runlag_text::escape;

use super::Pods;
use super::api::{Api, Change};

const WATCH_SPAN: Duration = Duration::from_secs(300);
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The status of a watch from a version that the server no longer has.
const GONE: u16 = 410;

pub fn run(api: &Api, pods: &Pods) {
    let (mut pause, mut last_failure) = (SHORTEST_PAUSE, String::new());
    loop {
        let start = Instant::now();
        if let Err(error) = follow(api, pods) {
            pods.failures.fetch_add(1, Relaxed);
            let failure = format!("{error:#}");
            if pods.is_up.swap(false, Relaxed) || failure != last_failure {
                log::warn!("cannot watch pods: {failure}; new ones go unnamed until that changes");
            }
            last_failure = failure;
        }
        if start.elapsed() > LONGEST_PAUSE * 2 {
            pause = SHORTEST_PAUSE;
        }
        std::thread::sleep(spread(pause));
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Up to twice as long, so that a fleet does not ask all at once.
fn spread(time: Duration) -> Duration {
    time.mul_f64(1.0 + RandomState::new().hash_one(()) as f64 / u64::MAX as f64)
}

/// Lists the pods and follows their changes, until a new list is needed.
fn follow(api: &Api, pods: &Pods) -> Result<()> {
    let list = api.list()?;
    let mut version = list.metadata.resource_version;
    pods.directory().replace(list.items.into_iter().map(Pod::from), Instant::now());
    loop {
        let start = Instant::now();
        pods.directory().expire(start);
        let changes = api.watch(&version, spread(WATCH_SPAN))?;
        if !pods.is_up.swap(true, Relaxed) {
            log::info!("watching the pods of node {}", api.node);
        }
        for change in changes {
            match change? {
                Change::Added(object) | Change::Modified(object) => {
                    version.clone_from(&object.metadata.resource_version);
                    pods.directory().put(object.into());
                }
                Change::Deleted(object) => {
                    version.clone_from(&object.metadata.resource_version);
                    pods.directory().delete(&Pod::from(object).uid, Instant::now());
                }
                Change::Bookmark(object) => version = object.metadata.resource_version,
                Change::Error(refusal) if refusal.code == GONE => return Ok(()),
                Change::Error(refusal) => bail!("{}", escape(refusal.message.as_bytes())),
            }
        }
        ensure!(start.elapsed() > Duration::from_secs(1), "the server ended the watch at once");
    }
}
