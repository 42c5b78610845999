//! Decides what becomes of a delay that the kernel side has reported.

/// A delay that goes on is saved again each time it has grown by this factor.
const UPDATE_FACTOR: u64 = 4;

/// What was saved of a delay while it was still going on.
#[derive(Clone, Debug)]
pub struct OpenDelay {
    pub incident: Option<String>,
    pub delay_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// It is still going on, and has grown too little to be saved again.
    Wait,
    SaveIncident,
    /// It passed the threshold, but was not admitted. The history may still keep it.
    RateLimited,
    HistoryOnly,
}

/// `admit` is asked only where a new incident is due.
pub fn decide(
    delay_ns: u64,
    is_ongoing: bool,
    earlier: Option<&OpenDelay>,
    threshold_ns: u64,
    admit: impl FnOnce() -> bool,
) -> Action {
    if is_ongoing && earlier.is_some_and(|it| delay_ns < UPDATE_FACTOR * it.delay_ns) {
        Action::Wait
    } else if delay_ns < threshold_ns {
        Action::HistoryOnly
    } else if earlier.is_some_and(|it| it.incident.is_some()) || admit() {
        Action::SaveIncident
    } else {
        Action::RateLimited
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_delay_past_the_threshold_asks_for_admission() {
        assert_eq!(decide(49, false, None, 50, || unreachable!()), Action::HistoryOnly);
        assert_eq!(decide(50, false, None, 50, || true), Action::SaveIncident);
        assert_eq!(decide(50, false, None, 50, || false), Action::RateLimited);
    }

    #[test]
    fn an_open_incident_is_updated_as_it_grows_and_at_its_end_without_a_second_admission() {
        let open = OpenDelay { incident: Some("1".into()), delay_ns: 100 };
        let action =
            |delay_ns, is_ongoing| decide(delay_ns, is_ongoing, Some(&open), 50, || unreachable!());
        assert_eq!(action(399, true), Action::Wait);
        assert_eq!(action(400, true), Action::SaveIncident);
        assert_eq!(action(101, false), Action::SaveIncident);
    }

    #[test]
    fn an_open_delay_that_was_refused_asks_again_at_its_end() {
        let open = OpenDelay { incident: None, delay_ns: 100 };
        assert_eq!(decide(101, false, Some(&open), 50, || false), Action::RateLimited);
    }
}
