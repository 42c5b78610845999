//! Finds the trace that runlag has made itself.
//!
//! Decoding makes more trace than it consumes, and the hardware cannot leave out one process.
//! Searching for sync points makes next to none.

use std::ops::Range;

use runlag_decode::pt::{Config, find_sync, time_at};

const PSB_LEN: usize = 16;

/// The stretches of `bytes`, each from one PSB to another, whose times `is_own` says yes to.
pub(crate) fn stretches(
    config: &Config,
    reference: u64,
    bytes: &[u8],
    is_own: impl Fn(u64, u64) -> bool,
) -> Vec<Range<usize>> {
    let (mut found, mut last, mut searched) = (Vec::<Range<usize>>::new(), None, 0);
    while let Some(at) = find_sync(&bytes[searched..]).map(|at| searched + at) {
        searched = at + PSB_LEN;
        let Some(time) = time_at(config, reference, &bytes[at..]) else { continue };
        let Some((start, _)) = last.replace((at, time)).filter(|(_, from)| is_own(*from, time))
        else {
            continue;
        };
        match found.last_mut() {
            Some(stretch) if stretch.end == start => stretch.end = at,
            _ => found.push(start..at),
        }
    }
    found
}
