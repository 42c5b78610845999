//! `--time START,STOP`.

use std::fmt;
use std::str::FromStr;

const SECOND: u64 = 1_000_000_000;

/// The times of interest. Both ends belong to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub start: Option<u64>,
    pub stop: Option<u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum WindowError {
    #[error("expected START,STOP in seconds, such as 812.25,812.5; either may be left out")]
    Malformed,
    #[error("the window stops before it starts")]
    Reversed,
}

impl Window {
    #[inline]
    pub fn contains(&self, time: u64) -> bool {
        self.overlaps(time, time)
    }

    #[inline]
    pub fn overlaps(&self, first: u64, last: u64) -> bool {
        self.start.is_none_or(|start| start <= last) && self.stop.is_none_or(|stop| first <= stop)
    }

    /// The nearest time in the window.
    #[inline]
    pub fn clip(&self, time: u64) -> u64 {
        time.max(self.start.unwrap_or(0)).min(self.stop.unwrap_or(u64::MAX))
    }

    /// How much of the `duration` that ends at `end` is in the window.
    #[inline]
    pub fn share(&self, duration: u64, end: u64) -> u64 {
        self.clip(end) - self.clip(end.saturating_sub(duration))
    }
}

impl FromStr for Window {
    type Err = WindowError;

    fn from_str(text: &str) -> Result<Self, WindowError> {
        let (start, stop) = text.split_once(',').unwrap_or((text, ""));
        let end = |text: &str| match text.trim() {
            "" => Ok(None),
            text => parse_seconds(text).map(Some).ok_or(WindowError::Malformed),
        };
        match (end(start)?, end(stop)?) {
            (Some(start), Some(stop)) if stop < start => Err(WindowError::Reversed),
            (start, stop) => Ok(Self { start, stop }),
        }
    }
}

fn parse_seconds(text: &str) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = format!("{whole}{fraction:0<9}");
    let is_sound = text != "." && fraction.len() <= 9 && digits.bytes().all(|c| c.is_ascii_digit());
    digits.parse().ok().filter(|_| is_sound)
}

/// Shows a time as perf does: seconds, cut to six decimals.
pub struct Seconds(pub u64);

impl fmt::Display for Seconds {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(&format!("{}.{:06}", self.0 / SECOND, self.0 % SECOND / 1000))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_end_may_be_open() {
        let window = |start, stop| Ok(Window { start, stop });
        assert_eq!("1.5,2.000000001".parse(), window(Some(1_500_000_000), Some(2_000_000_001)));
        assert_eq!(",.25".parse(), window(None, Some(250_000_000)));
        assert_eq!(" 3, ".parse(), window(Some(3 * SECOND), None));
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["a,b", "1,2,3", "-1,2", "+1,", "1.0000000001,", "1e3,", ".,", "99999999999,"] {
            assert_eq!(text.parse::<Window>(), Err(WindowError::Malformed), "{text}");
        }
        assert_eq!("2,1.9".parse::<Window>(), Err(WindowError::Reversed));
    }
}
