//! Limits rendering `/metrics` to a share of a core, however often it is scraped.
//!
//! Past that share a scrape waits, and shares one rendering with those that wait beside it. No
//! scrape gets text whose rendering began before it came.

use std::cell::RefCell;
use std::time::Instant;

use hyper::body::Bytes;

use super::http::Encoding;
use crate::support::token_bucket::TokenBucket;

const SHARE_OF_A_CORE: f64 = 0.1;
const BURST_SECONDS: f64 = 2.0;

type Rendered = Result<String, String>;

pub struct Scrapes(RefCell<State>);

struct State {
    render: Box<dyn FnMut() -> Rendered>,
    bucket: TokenBucket,
    latest: Option<Rendering>,
}

struct Rendering {
    begun: Instant,
    text: Result<Bytes, String>,
    compressed: Option<Bytes>,
}

impl Scrapes {
    pub fn new(render: impl FnMut() -> Rendered + 'static) -> Self {
        let bucket = TokenBucket::new(BURST_SECONDS, SHARE_OF_A_CORE, Instant::now());
        Self(RefCell::new(State { render: Box::new(render), bucket, latest: None }))
    }

    pub async fn next(&self, encoding: Encoding) -> Result<Bytes, String> {
        let asked = Instant::now();
        let wait = self.0.borrow_mut().bucket.time_until_available(asked);
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        let State { render, bucket, latest } = &mut *self.0.borrow_mut();
        latest.take_if(|it| it.begun <= asked);
        let latest = latest.get_or_insert_with(|| Rendering {
            begun: Instant::now(),
            text: bucket.charge(render).map(Bytes::from),
            compressed: None,
        });
        let text = latest.text.clone()?;
        if encoding == Encoding::Plain {
            return Ok(text);
        }
        let compress = || bucket.charge(|| encoding.encode(text));
        Ok(latest.compressed.get_or_insert_with(compress).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn requests_past_the_budget_share_one_fresh_rendering() {
        let mut made = 0;
        let scrapes = Scrapes::new(move || {
            made += 1;
            Ok(made.to_string())
        });
        let two = async || {
            let next = || scrapes.next(Encoding::Plain);
            <[_; 2]>::from(tokio::join!(next(), next())).map(Result::unwrap)
        };
        assert_eq!(two().await, ["1", "2"]);
        scrapes.0.borrow_mut().bucket.spend(BURST_SECONDS + 0.05);
        assert_eq!(two().await, ["3", "3"]);
    }
}
