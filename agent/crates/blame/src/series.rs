//! Delay over time, by cause.

use runlag_layout::Cause;

use crate::account::Account;
use crate::profile::{Period, Profile};
use crate::task::Workload;

/// The delay that ended in one stretch of time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Step {
    pub period: Period,
    /// In the order of [`Cause::ALL`], and then the delay whose cause is unknown.
    pub delays_ns: [u64; Cause::ALL.len() + 1],
}

impl Step {
    /// Of the accounts that [`merge_if`](crate::ProfileBuilder::merge_if) would add.
    pub fn of<J: Copy>(
        profile: &Profile,
        classify: impl FnMut(&Workload) -> J,
        is_wanted: impl Fn(Account<J>) -> bool,
    ) -> Self {
        let answers = Vec::from_iter(profile.workloads.iter().map(classify));
        let mut step = Self { period: profile.period, ..Self::default() };
        for &(account, delay_ns) in &profile.delays_ns {
            if is_wanted(account.map(|number| answers[number as usize])) {
                step.add(account.cause, delay_ns);
            }
        }
        step
    }

    pub fn add(&mut self, cause: Option<Cause>, delay_ns: u64) {
        let sum = &mut self.delays_ns[cause.map_or(Cause::ALL.len(), |cause| cause as usize)];
        *sum = sum.saturating_add(delay_ns);
    }

    /// Puts the steps in order, and joins those whose middles lie in the same `width_ns`. Time that
    /// no step covers stays a gap if it is at least that wide, and no step is ever divided.
    pub fn join(steps: &[Self], width_ns: u64) -> Vec<Self> {
        let place = |it: &Self| it.period.start_ns.midpoint(it.period.end_ns) / width_ns.max(1);
        let mut steps = steps.to_vec();
        steps.sort_by_key(place);
        let joined = steps.chunk_by(|one, other| place(one) == place(other)).map(|steps| {
            let mut sum = Self::default();
            for step in steps {
                sum.period = sum.period.join(step.period);
                for (sum, &more) in sum.delays_ns.iter_mut().zip(&step.delays_ns) {
                    *sum = sum.saturating_add(more);
                }
            }
            sum
        });
        joined.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With one nanosecond of throttling for each that it lasts.
    fn step((start_ns, end_ns): (u64, u64)) -> Step {
        let period = Period { start_ns, end_ns, covered_ns: end_ns - start_ns, estimated_ns: 0 };
        let mut step = Step { period, ..Step::default() };
        step.add(Some(Cause::Throttled), end_ns - start_ns);
        step
    }

    #[test]
    fn short_steps_are_joined_while_long_ones_and_gaps_stay() {
        let steps = [(100, 160), (11, 15), (15, 21), (21, 30), (50, 52)].map(step);
        assert_eq!(Step::join(&steps, 10), [(11, 21), (21, 30), (50, 52), (100, 160)].map(step));
    }
}
