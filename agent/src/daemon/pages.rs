//! Holds the making of metrics pages to a share of a core, however often they are asked for.
//!
//! Past that share a request waits, and shares a page with those that wait beside it. No request
//! gets a page that was begun before it came.

use std::cell::RefCell;
use std::time::Instant;

use crate::allowance::Allowance;

const SHARE_OF_A_CORE: f64 = 0.1;
const BURST_SECONDS: f64 = 2.0;

type Page = Result<String, String>;

pub struct Pages(RefCell<State>);

struct State {
    make: Box<dyn FnMut() -> Page>,
    allowance: Allowance,
    /// With the time at which it was begun.
    latest: Option<(Instant, Page)>,
}

impl Pages {
    pub fn new(make: impl FnMut() -> Page + 'static) -> Self {
        let allowance = Allowance::new(BURST_SECONDS, SHARE_OF_A_CORE, Instant::now());
        Self(RefCell::new(State { make: Box::new(make), allowance, latest: None }))
    }

    pub async fn next(&self) -> Page {
        let asked = Instant::now();
        let wait = self.0.borrow_mut().allowance.shortfall(asked);
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        let State { make, allowance, latest } = &mut *self.0.borrow_mut();
        latest.take_if(|(begun, _)| *begun <= asked);
        latest.get_or_insert_with(|| (Instant::now(), allowance.charge(make))).1.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn requests_past_the_budget_share_one_fresh_page() {
        let mut made = 0;
        let pages = Pages::new(move || {
            made += 1;
            Ok(made.to_string())
        });
        let two =
            async || <[_; 2]>::from(tokio::join!(pages.next(), pages.next())).map(Result::unwrap);
        assert_eq!(two().await, ["1", "2"]);
        pages.0.borrow_mut().allowance.spend(BURST_SECONDS + 0.05);
        assert_eq!(two().await, ["3", "3"]);
    }
}
