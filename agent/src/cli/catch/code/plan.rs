//! Chooses the probes for a function and for those that it reaches by tail calls.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use runlag_capture::calls::{NO_REGISTER, OpenCall, ProbeSite};
use rustc_hash::FxHashSet;

use super::exits::{Exit, Exits, Location};
use super::{Function, Program, Unprobeable};

/// The kernel takes tens of milliseconds to remove each.
pub const MAX_PROBES: usize = 256;
/// Fewer than the kernel's table holds.
const MAX_DESTINATIONS: usize = 2048;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Site {
    pub probe: ProbeSite,
    pub is_stepped: bool,
    pub has_return_probe: bool,
}

#[derive(Default)]
pub struct Plan {
    /// By address.
    pub sites: BTreeMap<u64, Site>,
    /// For each destination of a jump, the value of [`OpenCall::next`].
    pub destinations: BTreeMap<u64, u64>,
    uses_return_probe: bool,
    /// Destinations that are still to be followed, nearest first, each with the site of its jump.
    pending: VecDeque<(u64, Option<u64>)>,
    instructions: FxHashSet<u64>,
}

impl Plan {
    pub fn new(uses_return_probe: bool) -> Self {
        Self { uses_return_probe, ..Self::default() }
    }

    /// Adds a function to be timed. [`Self::follow_tail_calls`] comes after the last.
    pub fn add_entry(&mut self, program: &impl Program, start: u64) -> Result<(), Unprobeable> {
        let function = program.function_at(start)?;
        if function.start != start {
            return Err(Unprobeable::NoBounds);
        }
        let mut exits = Exits::find(program, function)?;
        if self.uses_return_probe {
            exits.exits.retain(
                |(_, exit)| matches!(exit, Exit::TailCall { destination, .. } if *destination == start),
            );
            self.site(exits.entry).has_return_probe = true;
        } else if exits.exits.is_empty() {
            return Err(Unprobeable::NoReturn);
        }
        self.add(program, function, exits, ProbeSite::ENTRY);
        Ok(())
    }

    /// Adds a place that an indirect jump was seen to go to.
    pub fn add_destination(&mut self, program: &impl Program, destination: u64) {
        if self.destinations.len() < MAX_DESTINATIONS {
            self.pending.push_back((destination, None));
            self.follow_tail_calls(program);
        }
    }

    pub fn follow_tail_calls(&mut self, program: &impl Program) {
        while let Some((destination, jump)) = self.pending.pop_front() {
            let next = self.follow(program, destination);
            if let Some(site) = jump.and_then(|address| self.sites.get_mut(&address)) {
                site.probe.next = next;
            }
        }
    }

    /// The value of [`OpenCall::next`] after a jump to `destination`.
    fn follow(&mut self, program: &impl Program, destination: u64) -> u64 {
        if let Some(&next) = self.destinations.get(&destination) {
            return next;
        }
        // This also ends a circle of PLT entries.
        self.destinations.insert(destination, OpenCall::UNPROBED);
        let Ok(function) = program.function_at(destination) else { return OpenCall::UNPROBED };
        let next = if let Some(slot) = function.plt_slot(destination) {
            let linked = program.linked_functions(slot).into_iter();
            let mut nexts = BTreeSet::from_iter(linked.map(|start| self.follow(program, start)));
            nexts.remove(&OpenCall::UNPROBED);
            match nexts.len() {
                0 | 1 => nexts.pop_first().unwrap_or(OpenCall::UNPROBED),
                _ => OpenCall::ANY_TAIL_ENTRY,
            }
        } else if function.start == destination && !function.is_cold_part {
            self.add_tail_entry(program, function).unwrap_or(OpenCall::UNPROBED)
        } else if self.instructions.contains(&destination) {
            OpenCall::NOT_JUMPING
        } else {
            OpenCall::UNPROBED
        };
        self.destinations.insert(destination, next);
        next
    }

    fn add_tail_entry(&mut self, program: &impl Program, function: Function) -> Option<u64> {
        let exits = Exits::find(program, function).ok()?;
        let count = |(_, exit): &(Location, Exit)| match exit {
            Exit::TailCall { not_taken: Some(_), .. } => 2,
            _ => 1,
        };
        let needed = 1 + exits.exits.iter().map(count).sum::<usize>();
        if exits.exits.is_empty() || self.sites.len() + needed > MAX_PROBES {
            return None;
        }
        let entry = exits.entry.address;
        self.add(program, function, exits, ProbeSite::TAIL_ENTRY);
        Some(entry)
    }

    fn add(&mut self, program: &impl Program, function: Function, exits: Exits, role: u64) {
        self.site(exits.entry).probe.roles |= role;
        self.destinations.insert(function.start, exits.entry.address);
        self.instructions.extend(exits.instructions);
        for (location, exit) in exits.exits {
            let probe = &mut self.site(location).probe;
            match exit {
                Exit::Return => probe.roles |= ProbeSite::RETURN,
                Exit::TailCall { destination, not_taken } => {
                    probe.roles |= ProbeSite::JUMP;
                    self.pending.push_back((destination, Some(location.address)));
                    if let Some(location) = not_taken {
                        self.site(location).probe.roles |= ProbeSite::NOT_TAKEN;
                    }
                }
                Exit::IndirectJump(operand) => {
                    probe.roles |= ProbeSite::INDIRECT_JUMP;
                    probe.operand = operand;
                    (probe.function_start, probe.function_end) = (function.start, function.end());
                    // A pointer at a fixed address can be followed before the first call.
                    if [operand.base, operand.index] == [NO_REGISTER; 2]
                        && let Some(destination) = program.pointer_at(operand.displacement)
                    {
                        self.pending.push_back((destination, None));
                    }
                }
            }
        }
    }

    fn site(&mut self, Location { address, is_stepped }: Location) -> &mut Site {
        self.sites.entry(address).or_insert(Site { is_stepped, ..Site::default() })
    }
}
