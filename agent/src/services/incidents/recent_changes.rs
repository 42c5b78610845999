//! The last seconds of the kernel's records of new processes and mappings, and what follows from them.

use runlag_symbols::{Change, Mapping, MappingHistory};

const LIFE_NS: u64 = 12_000_000_000;
const MAX_BYTES: usize = 6 << 20;
/// Of the forks that are followed back.
const MAX_ANCESTORS: usize = 8;

#[derive(Default)]
pub struct RecentChanges {
    history: MappingHistory,
    /// No record since this time is missing.
    complete_since: u64,
    expired_at: u64,
}

/// How a process came by the mappings that it had at some time.
#[derive(Debug, PartialEq, Eq)]
pub struct Origin {
    /// What it has mapped itself, oldest first, with the time of each.
    pub mapped: Vec<(u64, Mapping)>,
    pub start: Start,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// With nothing.
    Exec,
    /// With what its parent had then.
    Fork { parent: u32, time: u64 },
    /// Before the span that was asked for, or before the records.
    Earlier,
}

impl RecentChanges {
    pub fn add(&mut self, pid: u32, time: u64, change: Change) {
        if time >= self.complete_since {
            self.history.add(pid, time, change);
        }
    }

    /// An exec may be among those that were lost, so the earlier ones would mislead.
    pub fn lose_until(&mut self, time: u64) {
        self.complete_since = self.complete_since.max(time);
        self.history.forget_before(time);
    }

    pub fn expire(&mut self, now: u64) {
        if now.abs_diff(self.expired_at) > LIFE_NS / 8 {
            self.lose_until(now.saturating_sub(LIFE_NS));
            self.expired_at = now;
        }
        while self.history.bytes() > MAX_BYTES && self.complete_since < now {
            self.lose_until(self.complete_since.midpoint(now) + 1);
        }
    }

    pub fn is_complete_since(&self, time: u64) -> bool {
        time >= self.complete_since
    }

    /// From the records after `since`, up to `time`.
    pub fn origin(&self, pid: u32, since: u64, time: u64) -> Origin {
        let (mut mapped, mut start) = (Vec::new(), Start::Earlier);
        for (at, change) in self.history.until(pid, time).iter().rev().take_while(|it| it.0 > since)
        {
            match *change {
                Change::Mapped(ref mapping) => mapped.push((*at, mapping.clone())),
                Change::Exec => start = Start::Exec,
                Change::Forked { parent } => start = Start::Fork { parent, time: *at },
            }
            if start != Start::Earlier {
                break;
            }
        }
        mapped.reverse();
        Origin { mapped, start }
    }

    /// The process, its parent, and so on.
    pub fn ancestry(&self, pid: u32, time: u64) -> Vec<u32> {
        let parent = |&pid: &u32| {
            self.history.until(pid, time).iter().rev().find_map(|(_, change)| match *change {
                Change::Forked { parent } => Some(parent),
                _ => None,
            })
        };
        std::iter::successors(Some(pid), parent).take(MAX_ANCESTORS).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_has_what_it_mapped_since_its_last_exec_unless_records_were_lost() {
        let code = |start| Mapping { span: start..start + 1, ..Mapping::default() };
        let mut changes = RecentChanges::default();
        changes.add(7, 40, Change::Mapped(code(2)));
        changes.add(7, 10, Change::Forked { parent: 3 });
        changes.add(7, 20, Change::Mapped(code(1)));
        changes.add(7, 30, Change::Exec);
        let forked = Start::Fork { parent: 3, time: 10 };
        assert_eq!(changes.origin(7, 0, 25), Origin { mapped: vec![(20, code(1))], start: forked });
        assert_eq!(
            changes.origin(7, 0, 45),
            Origin { mapped: vec![(40, code(2))], start: Start::Exec }
        );
        assert_eq!(changes.ancestry(7, 45), [7, 3]);
        changes.lose_until(35);
        assert_eq!(changes.origin(7, 0, 45).start, Start::Earlier);
    }
}
