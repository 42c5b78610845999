//! Finds where a function returns, so that it can be timed without touching its return address.

use runlag_decode::{BranchKind, Isa, Role};
use runlag_symbols::Binary;
use rustc_hash::FxHashSet;

const ISA: Isa = if cfg!(target_arch = "aarch64") { Isa::A64 } else { Isa::X86_64 };

#[derive(Default)]
pub struct Exits {
    /// The addresses of its return instructions.
    pub returns: Vec<u64>,
    /// It jumps to another function, which returns in its place.
    pub has_tail_call: bool,
    /// That may be a tail call, or only a `switch`.
    pub has_indirect_jump: bool,
    pub loops_to_start: bool,
}

impl Exits {
    /// `None` unless the code reads as instructions throughout: a probe inside one would break it.
    pub fn of(binary: &Binary, start: u64, end: u64) -> Option<Self> {
        let (mut exits, mut parts) = (Self::default(), vec![(start, end)]);
        let (mut boundaries, mut targets) = (FxHashSet::default(), Vec::new());
        let mut next_part = 0;
        // A symbol without a size does not say where its code ends.
        (start < end).then_some(())?;
        while let Some(&(mut address, end)) = parts.get(next_part) {
            next_part += 1;
            let code = binary.at_address(address).get(..usize::try_from(end - address).ok()?)?;
            runlag_decode::scan(ISA.into(), address, code, |instruction| {
                boundaries.insert(address);
                match instruction.branch.map(|it| (it.kind, it.role, it.target)) {
                    Some((BranchKind::Return, Role::Return, _)) => exits.returns.push(address),
                    Some((_, Role::Jump, Some((target, _)))) => targets.push(target),
                    Some((BranchKind::Waypoint, ..)) => {}
                    Some((_, Role::Jump, None)) => exits.has_indirect_jump = true,
                    _ => {}
                }
                address += u64::from(instruction.len);
                address < end
            });
            if address != end {
                return None;
            }
            for target in std::mem::take(&mut targets) {
                exits.loops_to_start |= target == start;
                if let Some(part) = parts.iter().position(|part| (part.0..part.1).contains(&target))
                {
                    (part >= next_part || boundaries.contains(&target)).then_some(())?;
                } else if let Some(cold) =
                    binary.symbols().at(target).filter(|it| it.entry == start)
                {
                    parts.push((cold.start, cold.end));
                } else {
                    exits.has_tail_call = true;
                }
            }
        }
        Some(exits)
    }
}
