//! What an endpoint gives: a body of bounded size, or a refusal.

use std::io::{self, Write};

use hyper::StatusCode;
use runlag_incident::disk;
use serde::Serialize;

use crate::formats::parameters::MAX_ANSWER_BYTES;

pub const JSON: &str = "application/json";
pub const JSON_LINES: &str = "application/x-ndjson";
pub const PROFILE: &str = "application/octet-stream";

pub type Outcome<T = Reply> = Result<T, Refusal>;

#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub fn bad_request(reason: String) -> Self {
        Self(StatusCode::BAD_REQUEST, reason)
    }

    pub fn not_found(reason: String) -> Self {
        Self(StatusCode::NOT_FOUND, reason)
    }

    pub fn busy(reason: &str) -> Self {
        Self(StatusCode::TOO_MANY_REQUESTS, format!("{reason}; try again in a few seconds"))
    }
}

/// A search fails because of the state directory, or else because of what was asked.
impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        let is_ours = error.is::<disk::Error>();
        let status =
            if is_ours { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::BAD_REQUEST };
        Self(status, format!("{error:#}"))
    }
}

/// Writing a reply fails only when it is too large.
impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::bad_request(error.to_string())
    }
}

pub struct Reply {
    pub media_type: &'static str,
    pub body: Vec<u8>,
    /// What the command would print on standard error, such as what the answer does not cover.
    pub notes: Vec<String>,
}

impl Reply {
    pub fn new(media_type: &'static str) -> Self {
        Self { media_type, body: Vec::new(), notes: Vec::new() }
    }

    pub fn of(media_type: &'static str, value: &impl Serialize) -> Outcome {
        let mut reply = Self::new(media_type);
        reply.add_line(value)?;
        Ok(reply)
    }

    pub fn add_line(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut *self, value)?;
        self.write_all(b"\n")
    }
}

impl Write for Reply {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.body.len() + bytes.len() > MAX_ANSWER_BYTES {
            return Err(io::Error::other(format!(
                "the answer is over {} MiB; ask about fewer tasks or a shorter period",
                MAX_ANSWER_BYTES >> 20
            )));
        }
        self.body.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_that_is_too_large_is_refused_and_not_cut_short() {
        let Err(Refusal(_, reason)) = Reply::of(JSON, &vec!["x".repeat(1 << 20); 33]) else {
            panic!("it was not refused");
        };
        assert!(reason.contains("over 32 MiB"), "{reason}");
    }
}
