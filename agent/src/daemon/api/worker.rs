//! The thread that makes the API's answers: one at a time, within a share of a core.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use hyper::StatusCode;
use tokio::sync::oneshot;

use super::reply::{Outcome, Refusal};
use crate::support::token_bucket::TokenBucket;

const SHARE_OF_A_CORE: f64 = 0.2;
const BURST_SECONDS: f64 = 5.0;
const MAX_WAITING: usize = 32;
/// For waiting and working together.
pub const TIMEOUT: Duration = Duration::from_secs(20);

type Job = Box<dyn FnOnce() + Send>;

/// Its thread ends when it is dropped.
pub struct Worker(SyncSender<Job>);

impl Worker {
    pub fn start() -> io::Result<Self> {
        Self::with_budget(TokenBucket::new(BURST_SECONDS, SHARE_OF_A_CORE, Instant::now()))
    }

    fn with_budget(mut budget: TokenBucket) -> io::Result<Self> {
        let (sender, jobs) = sync_channel::<Job>(MAX_WAITING);
        thread::Builder::new().name("runlag-answers".into()).spawn(move || {
            for job in jobs {
                thread::sleep(budget.time_until_available(Instant::now()));
                // A fault in one answer must not end the API.
                let _ = budget.charge(|| catch_unwind(AssertUnwindSafe(job)));
                budget.charge(runlag_capture::host::release_free_memory);
            }
        })?;
        Ok(Self(sender))
    }

    /// `work` is left undone if its client has gone by its turn.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Outcome<T> + Send + 'static,
    ) -> Outcome<T> {
        let (sender, outcome) = oneshot::channel();
        let job = move || {
            if !sender.is_closed() {
                let _ = sender.send(work());
            }
        };
        let queued = self.0.try_send(Box::new(job));
        queued.map_err(|_| Refusal::busy("the agent has too many requests waiting"))?;
        match tokio::time::timeout(TIMEOUT, outcome).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(Refusal(
                StatusCode::INTERNAL_SERVER_ERROR,
                "the agent failed to make the answer; see its log".into(),
            )),
            Err(_) => Err(Refusal::busy("the API has used up its share of the CPU")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;
    use crate::support::token_bucket::thread_time;

    #[tokio::test]
    async fn work_past_the_budget_delays_the_next_answer() {
        let start = Instant::now();
        let worker = Worker::with_budget(TokenBucket::new(0.0, 0.1, start)).unwrap();
        let spin = || {
            let end = thread_time() + Duration::from_millis(20);
            while thread_time() < end {}
            Ok(())
        };
        worker.run(spin).await.unwrap();
        worker.run(|| Ok(())).await.unwrap();
        assert!(start.elapsed() >= Duration::from_millis(200));
    }

    #[tokio::test]
    async fn a_full_queue_refuses_and_a_panic_fails_one_request_only() {
        let worker = Worker::start().unwrap();
        let failed = worker.run::<()>(|| panic!("staged")).await;
        assert_eq!(failed.unwrap_err().0, StatusCode::INTERNAL_SERVER_ERROR);
        assert_eq!(worker.run(|| Ok(7)).await.unwrap(), 7);

        let (_release, held) = channel::<()>();
        worker.0.send(Box::new(move || _ = held.recv())).unwrap();
        (0..MAX_WAITING).for_each(|_| worker.0.send(Box::new(|| ())).unwrap());
        assert_eq!(worker.run(|| Ok(())).await.unwrap_err().0, StatusCode::TOO_MANY_REQUESTS);
    }
}
