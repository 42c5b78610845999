//! Decides which cause the time of a delay counts as, where the kernel side has not.

use runlag_capture::{Cause, Causes};
use runlag_sched::timeline::{Blame, Blocker};

/// What a blocker is to the task that waited.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relation {
    KernelThread,
    SameGroup,
    OtherGroup,
}

impl Relation {
    pub fn cause(self) -> Cause {
        match self {
            Self::KernelThread => Cause::KernelThread,
            Self::SameGroup => Cause::OwnCgroup,
            Self::OtherGroup => Cause::OtherCgroup,
        }
    }
}

/// Splits a delay by its blockers. `None` if over a tenth of it is not covered by events.
pub fn split(
    delay_ns: u64,
    recorded: Causes,
    blame: &Blame,
    relation: impl Fn(&Blocker) -> Relation,
) -> Option<Causes> {
    // Throttling takes precedence, so it does not matter who had the CPU during it.
    if blame.unknown.saturating_sub(recorded[Cause::Throttled]) * 10 > delay_ns {
        return None;
    }
    let time_of = |cause| {
        let blockers = blame.blockers.iter().filter(|blocker| relation(blocker).cause() == cause);
        blockers.map(|blocker| blocker.run).sum()
    };
    let (kernel, own) = (time_of(Cause::KernelThread), time_of(Cause::OwnCgroup));
    Some(Causes::split(delay_ns, recorded, blame.idle, kernel, own))
}

pub fn main_cause(causes: &Causes) -> Option<Cause> {
    Cause::ALL.into_iter().max_by_key(|&cause| causes[cause])
}

/// For a recording, which names no cgroups and so tells only an idle CPU from the other causes.
pub fn main_cause_without_cgroups(delay_ns: u64, blame: &Blame) -> Option<Cause> {
    (blame.idle * 2 > delay_ns).then_some(Cause::IdleCpu)
}

#[cfg(test)]
mod tests {
    use runlag_sched::Task;

    use super::*;

    #[test]
    fn each_blocker_counts_as_its_relation_says() {
        let blocker = |tid, run| Blocker { task: Task::new(tid, None, b""), cgroup: 0, run };
        let blockers = vec![blocker(0, 10), blocker(1, 20), blocker(2, 65)];
        let blame = Blame { blockers, idle: 5, ..Blame::default() };
        let relations = [Relation::KernelThread, Relation::SameGroup, Relation::OtherGroup];
        let causes =
            split(100, Causes::default(), &blame, |it| relations[it.task.tid as usize]).unwrap();
        let order = [Cause::KernelThread, Cause::OwnCgroup, Cause::OtherCgroup, Cause::IdleCpu];
        assert_eq!(order.map(|cause| causes[cause]), [10, 20, 65, 5]);
        assert_eq!(main_cause(&causes), Some(Cause::OtherCgroup));
    }

    fn only(cause: Cause, time: u64) -> Causes {
        Causes(Cause::ALL.map(|it| if it == cause { time } else { 0 }))
    }

    #[test]
    fn stolen_time_is_not_the_blockers() {
        let blockers = vec![Blocker { task: Task::new(1, None, b""), cgroup: 0, run: 100 }];
        let blame = Blame { blockers, ..Blame::default() };
        let causes = split(100, only(Cause::Steal, 75), &blame, |_| Relation::OtherGroup).unwrap();
        assert_eq!([causes[Cause::Steal], causes[Cause::OtherCgroup]], [75, 25]);
    }

    #[test]
    fn missing_events_leave_the_causes_unknown_unless_the_task_was_throttled() {
        let blame = Blame { unknown: 50, ..Blame::default() };
        let split = |throttled_ns| {
            split(100, only(Cause::Throttled, throttled_ns), &blame, |_| Relation::OtherGroup)
        };
        assert_eq!(split(39), None);
        assert_eq!(split(40).unwrap()[Cause::Throttled], 40);
    }

    #[test]
    fn a_recording_blames_the_idle_cpu_only_for_most_of_a_delay() {
        let cause = |idle| main_cause_without_cgroups(100, &Blame { idle, ..Blame::default() });
        assert_eq!((cause(50), cause(51)), (None, Some(Cause::IdleCpu)));
    }
}
