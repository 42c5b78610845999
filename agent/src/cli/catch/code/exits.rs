//! Finds the instructions by which a function is entered and left.
//!
//! A probe overwrites a byte, so one in data or in the middle of an instruction changes the program.
//! The search therefore follows the function's branches from its start. The cases of a `switch` and
//! exception handlers cannot be reached that way. They are searched only in a function that reads as
//! instructions from end to end, and that refers to none of its own bytes as data.

use std::collections::{BTreeMap, BTreeSet};

use runlag_capture::calls::JumpOperand;

use super::{Flow, Frame, Function, Instruction, Probing, Program, Unprobeable};

/// An instruction that is safe to probe.
#[derive(Clone, Copy)]
pub struct Location {
    pub address: u64,
    pub is_stepped: bool,
}

pub enum Exit {
    Return,
    /// A jump to the start of a function, perhaps its own. If it is conditional, `not_taken` is next.
    TailCall {
        destination: u64,
        not_taken: Option<Location>,
    },
    /// A tail call or a `switch`: only its destination will tell.
    IndirectJump(JumpOperand),
}

pub struct Exits {
    pub entry: Location,
    pub exits: Vec<(Location, Exit)>,
    /// The address of every instruction that was found.
    pub instructions: Vec<u64>,
}

impl Exits {
    pub fn find(program: &impl Program, function: Function) -> Result<Self, Unprobeable> {
        let start = Path { address: function.start, frame: Frame::Absent, is_certain: true };
        let mut search = Search {
            program,
            start: function.start,
            parts: vec![Part::new(function)],
            pending: vec![start],
            found: BTreeMap::new(),
            jump_targets: BTreeSet::new(),
            exits: Vec::new(),
        };
        while let Some(path) = search.pending.pop().or_else(|| search.next_unreached()) {
            search.visit(path);
        }
        search.finish()
    }
}

#[derive(Clone, Copy)]
struct Path {
    address: u64,
    frame: Frame,
    /// It was reached by following branches from the start.
    is_certain: bool,
}

/// The function, its cold part, or another function into whose middle it jumps.
struct Part<'a> {
    function: Function<'a>,
    /// Its own addresses that it refers to as data.
    data: Vec<u64>,
    /// Where its instructions start, in order. Empty unless it is known to hold nothing else.
    boundaries: Vec<u64>,
    /// How many of those have been searched.
    searched: usize,
    /// The frame at its indirect jumps, if it has any.
    switch_frame: Option<Frame>,
    has_calls: bool,
}

impl<'a> Part<'a> {
    fn new(function: Function<'a>) -> Self {
        let instructions = Vec::from_iter(function.instructions_from(function.start));
        let mut data = Vec::from_iter(function.references());
        for instruction in &instructions {
            // A call within a function pushes the address of what follows, which is often data.
            if let Flow::Call(Some(target)) = instruction.flow
                && target != function.start
                && function.contains(target)
            {
                data.push(instruction.end);
            }
        }
        data.retain(|&address| address != function.start && function.contains(address));
        let reaches_end = instructions.last().is_some_and(|last| last.end == function.end());
        let mut boundaries = Vec::new();
        if reaches_end && data.is_empty() {
            boundaries.extend(instructions.iter().map(|instruction| instruction.address));
        }
        Self { function, data, boundaries, searched: 0, switch_frame: None, has_calls: false }
    }

    /// The frame with which code that no branch leads to is entered, if any can be.
    fn unreached_frame(&self) -> Option<Frame> {
        match self.switch_frame {
            None if self.has_calls => Some(Frame::Present),
            frame => frame,
        }
    }
}

struct Search<'a, P> {
    program: &'a P,
    start: u64,
    parts: Vec<Part<'a>>,
    pending: Vec<Path>,
    found: BTreeMap<u64, Instruction>,
    jump_targets: BTreeSet<u64>,
    exits: Vec<Instruction>,
}

impl<P: Program> Search<'_, P> {
    fn visit(&mut self, path: Path) {
        if self.found.contains_key(&path.address) {
            return;
        }
        let Some(index) = self.part_at(path.address) else { return };
        let part = &mut self.parts[index];
        if !path.is_certain && part.boundaries.binary_search(&path.address).is_err() {
            return;
        }
        let Some(instruction) = part.function.decode(path.address) else { return };
        self.found.insert(path.address, instruction);
        let frame = instruction.frame.unwrap_or(path.frame);
        let next = Path { address: instruction.end, frame, ..path };
        match instruction.flow {
            Flow::Next => self.pending.push(next),
            Flow::Call(_) => {
                part.has_calls = true;
                // What follows a call that never returns may be data, or another function.
                let is_near_data =
                    part.data.iter().any(|data| data.wrapping_sub(next.address) < 64);
                if part.function.contains(next.address) && !is_near_data {
                    self.pending.push(next);
                }
            }
            Flow::Jump(address) => self.jump(instruction, Path { address, ..next }),
            Flow::ConditionalJump(address) => {
                self.jump(instruction, Path { address, ..next });
                self.pending.push(next);
            }
            Flow::IndirectJump(_) => {
                if part.switch_frame != Some(Frame::Present) {
                    part.switch_frame = Some(frame);
                }
                if frame == Frame::Absent {
                    self.exits.push(instruction);
                }
            }
            Flow::Return => {
                // An exception handler releases the frame before it returns.
                if path.is_certain || part.switch_frame.is_some() || frame == Frame::Absent {
                    self.exits.push(instruction);
                }
            }
            Flow::Stop => {}
        }
    }

    fn jump(&mut self, instruction: Instruction, to: Path) {
        if self.is_tail_call(to) {
            self.exits.push(instruction);
        } else {
            self.jump_targets.insert(to.address);
            self.pending.push(to);
        }
    }

    fn is_tail_call(&self, to: Path) -> bool {
        if to.address == self.start {
            return true;
        }
        if self.parts.iter().any(|part| part.function.contains(to.address)) {
            return false;
        }
        let Ok(function) = self.program.function_at(to.address) else { return true };
        // In a stripped file, only the frame tells a cold part from a function.
        let is_called = !function.is_cold_part && to.frame == Frame::Absent;
        function.is_plt || (function.start == to.address && is_called)
    }

    fn part_at(&mut self, address: u64) -> Option<usize> {
        if let Some(index) = self.parts.iter().position(|part| part.function.contains(address)) {
            return Some(index);
        }
        self.parts.push(Part::new(self.program.function_at(address).ok()?));
        Some(self.parts.len() - 1)
    }

    fn next_unreached(&mut self) -> Option<Path> {
        for part in &mut self.parts {
            let Some(frame) = part.unreached_frame() else { continue };
            if let Some(&address) = part.boundaries.get(part.searched) {
                part.searched += 1;
                return Some(Path { address, frame, is_certain: false });
            }
        }
        None
    }

    fn finish(self) -> Result<Exits, Unprobeable> {
        let entry = self.location_from(self.start).ok_or(Unprobeable::FirstInstruction)?;
        // A probe that stands in for the first instruction must not be inside a loop.
        if self.jump_targets.range(self.start..=entry.address).next().is_some() {
            return Err(Unprobeable::FirstInstruction);
        }
        let mut exits = Vec::new();
        for instruction in &self.exits {
            match (self.exit(instruction), instruction.flow) {
                (Some(exit), _) => exits.push(exit),
                // Each turn of the loop would look like a new call.
                (None, Flow::Jump(to) | Flow::ConditionalJump(to)) if to == self.start => {
                    return Err(Unprobeable::Loop);
                }
                (None, _) => {}
            }
        }
        Ok(Exits { entry, exits, instructions: self.found.into_keys().collect() })
    }

    fn exit(&self, instruction: &Instruction) -> Option<(Location, Exit)> {
        let exit = match instruction.flow {
            Flow::Jump(destination) => Exit::TailCall { destination, not_taken: None },
            Flow::ConditionalJump(destination) => Exit::TailCall {
                destination,
                not_taken: Some(self.location_from(instruction.end)?),
            },
            Flow::IndirectJump(operand) => Exit::IndirectJump(operand),
            _ => Exit::Return,
        };
        Some((self.location_from(instruction.address)?, exit))
    }

    /// The instruction at `address`, or the first after it that can stand in for it.
    fn location_from(&self, mut address: u64) -> Option<Location> {
        loop {
            let instruction = self.found.get(&address)?;
            // Code that jumps over a prefix has instructions that overlap.
            let mut earlier = self.found.range(address.saturating_sub(15)..address);
            if earlier.any(|(_, other)| other.end > address) {
                return None;
            }
            match instruction.probing {
                Probing::Emulated => return Some(Location { address, is_stepped: false }),
                Probing::Stepped => return Some(Location { address, is_stepped: true }),
                Probing::UseNext => address = instruction.end,
                Probing::Unsafe => return None,
            }
        }
    }
}
