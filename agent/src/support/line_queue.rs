//! Writes lines on a thread of its own, so that a destination that blocks holds up nobody else.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use runlag_sync::lock;

const MAX_BYTES: usize = 1 << 20;
/// A line that has waited this long is dropped, so that a blocked destination soon shows as loss.
const MAX_WAIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LineCounts {
    pub written: u64,
    pub written_bytes: u64,
    /// They found no room, waited too long, or could not be written.
    pub dropped: u64,
}

#[derive(Default)]
struct State {
    /// Each with the time at which it came.
    lines: VecDeque<(Instant, Vec<u8>)>,
    bytes: usize,
    is_writing: bool,
    counts: LineCounts,
}

impl State {
    fn push(&mut self, line: Vec<u8>, now: Instant) {
        self.expire(now);
        if self.bytes + line.len() > MAX_BYTES {
            self.counts.dropped += 1;
        } else {
            self.bytes += line.len();
            self.lines.push_back((now, line));
        }
    }

    fn pop(&mut self) -> Option<Vec<u8>> {
        let (_, line) = self.lines.pop_front()?;
        self.bytes -= line.len();
        Some(line)
    }

    fn expire(&mut self, now: Instant) {
        let is_late = |(came, _): &(Instant, _)| now.duration_since(*came) > MAX_WAIT;
        // Unless a write is under way, it is not the destination that holds them up.
        while self.is_writing && self.lines.front().is_some_and(is_late) {
            self.pop();
            self.counts.dropped += 1;
        }
    }

    fn unwritten(&self) -> usize {
        self.lines.len() + usize::from(self.is_writing)
    }
}

/// Its thread lasts as long as the process, because nothing can end a write that is blocked.
#[derive(Default)]
pub struct LineQueue {
    state: Mutex<State>,
    changed: Condvar,
}

impl LineQueue {
    pub fn start(
        thread_name: &str,
        write: impl FnMut(&[u8]) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        queue.spawn_writer(thread_name, write)?;
        Ok(queue)
    }

    /// For a queue that was made without one. Lines wait until then.
    pub fn spawn_writer(
        self: &Arc<Self>,
        thread_name: &str,
        write: impl FnMut(&[u8]) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let (queue, thread) = (self.clone(), std::thread::Builder::new().name(thread_name.into()));
        thread.spawn(move || queue.run(write)).map(drop)
    }

    /// Never waits for the destination.
    pub fn push(&self, line: Vec<u8>) {
        lock(&self.state).push(line, Instant::now());
        self.changed.notify_all();
    }

    pub fn counts(&self) -> LineCounts {
        let mut state = lock(&self.state);
        state.expire(Instant::now());
        state.counts
    }

    /// Waits up to `patience` for the lines to be written, and gives the number that are not.
    pub fn flush(&self, patience: Duration) -> usize {
        let is_busy = |state: &mut State| state.unwritten() > 0;
        let waited = self.changed.wait_timeout_while(lock(&self.state), patience, is_busy);
        waited.unwrap_or_else(PoisonError::into_inner).0.unwritten()
    }

    fn run(&self, mut write: impl FnMut(&[u8]) -> io::Result<()>) {
        let mut state = lock(&self.state);
        loop {
            let Some(line) = state.pop() else {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            state.is_writing = true;
            drop(state);
            let outcome = write(&line);
            state = lock(&self.state);
            state.is_writing = false;
            if outcome.is_ok() {
                state.counts.written += 1;
                state.counts.written_bytes += line.len() as u64;
            } else {
                state.counts.dropped += 1;
            }
            self.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn lines_are_dropped_when_they_find_no_room_or_wait_too_long() {
        let (mut state, start) = (State::default(), Instant::now());
        (0..5).for_each(|_| state.push(vec![0; MAX_BYTES / 4], start));
        assert_eq!((state.unwritten(), state.counts.dropped), (4, 1));
        state.is_writing = true;
        state.push(b"new".into(), start + 2 * MAX_WAIT);
        assert_eq!((state.counts.dropped, state.bytes), (5, 3));
    }

    #[test]
    fn a_blocked_write_holds_up_neither_a_push_nor_a_flush() {
        let (outcomes, outcome) = mpsc::channel();
        let queue = LineQueue::start("test", move |_| outcome.recv().unwrap()).unwrap();
        queue.push(b"one".into());
        queue.push(b"three".into());
        assert_eq!(queue.flush(Duration::from_millis(10)), 2);

        outcomes.send(Err(io::ErrorKind::StorageFull.into())).unwrap();
        outcomes.send(Ok(())).unwrap();
        assert_eq!(queue.flush(Duration::from_secs(60)), 0);
        assert_eq!(queue.counts(), LineCounts { written: 1, written_bytes: 5, dropped: 1 });
    }
}
