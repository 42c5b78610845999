//! How to get from a frame at one instruction to its caller.

use gimli::{EndianSlice, EvaluationResult, LittleEndian, Location, Value};

use super::snapshot::{Arch, Registers, Snapshot};

pub(super) enum Rule {
    Unknown,
    /// The thread's entry point.
    Outermost,
    /// The kernel has saved the interrupted registers at the stack pointer.
    SignalReturn,
    /// In a runtime that keeps frame pointers.
    Generated,
    /// Only its frame pointer leads to its caller, which may be on another stack.
    SwitchesStacks,
    Frame(Frame),
}

pub(super) struct Frame {
    /// DWARF's canonical frame address: the caller's stack pointer.
    pub cfa: Cfa,
    /// The other registers keep their values.
    pub saved: Box<[(u16, Saved)]>,
    pub has_frame_pointer: bool,
}

pub(super) enum Cfa {
    Offset(u16, i64),
    Expression(Box<Expression>),
}

pub(super) enum Saved {
    Lost,
    /// At this distance from the CFA.
    At(i32),
    InRegister(u16),
    AtExpression(Box<Expression>),
}

pub(super) struct Expression(pub Vec<u8>);

impl Rule {
    /// A frame of `size` bytes that is found from the stack pointer.
    pub fn fixed(arch: Arch, size: i64, saved: Vec<(u16, Saved)>, has_frame_pointer: bool) -> Self {
        let cfa = Cfa::Offset(arch.stack_pointer(), size);
        Self::Frame(Frame { cfa, saved: saved.into(), has_frame_pointer })
    }

    /// Code that has just been called, and has not touched the stack.
    pub fn frameless(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 => {
                Self::fixed(arch, 8, vec![(arch.return_address(), Saved::At(-8))], false)
            }
            Arch::Arm64 => Self::fixed(arch, 0, Vec::new(), false),
        }
    }

    /// Whether the frame pointer points at this frame's return address and its caller's frame pointer.
    pub fn has_frame_pointer(&self) -> bool {
        match self {
            Self::Generated | Self::SwitchesStacks => true,
            Self::Frame(frame) => frame.has_frame_pointer,
            Self::Unknown | Self::Outermost | Self::SignalReturn => false,
        }
    }

    pub fn caller(
        &self,
        registers: &Registers,
        snapshot: &Snapshot,
        is_interrupted: bool,
    ) -> Option<Registers> {
        match self {
            Self::Unknown | Self::Outermost => None,
            Self::SignalReturn => snapshot.before_signal(registers.sp()?),
            Self::Generated | Self::SwitchesStacks => by_frame_pointer(registers, snapshot),
            Self::Frame(frame) => frame.caller(registers, snapshot, is_interrupted),
        }
    }
}

fn by_frame_pointer(registers: &Registers, snapshot: &Snapshot) -> Option<Registers> {
    let (arch, record) = (registers.arch, registers.fp()?);
    let outer = snapshot.word(record)?;
    if outer == record || registers.sp().is_some_and(|sp| record.saturating_add(8) < sp) {
        return None;
    }
    let mut caller = Registers::unknown(arch, 0);
    caller.return_to(snapshot.word(record.checked_add(8)?)?);
    caller.set(arch.frame_pointer(), Some(outer));
    // On arm64 the record can be anywhere in its frame.
    caller.set(arch.stack_pointer(), arch.either(record.checked_add(16), None));
    Some(caller)
}

impl Frame {
    fn caller(
        &self,
        registers: &Registers,
        snapshot: &Snapshot,
        is_interrupted: bool,
    ) -> Option<Registers> {
        let (arch, sp) = (registers.arch, registers.sp());
        let cfa = self.cfa(registers, snapshot)?;
        if sp.is_some_and(|sp| cfa < sp || cfa == sp && !is_interrupted) {
            return None;
        }
        let mut caller = *registers;
        let mut return_address = None;
        // A call overwrites the link register.
        if arch == Arch::Arm64 && is_interrupted {
            return_address = registers.get(arch.return_address());
        }
        for (number, saved) in &self.saved {
            let value = match saved {
                Saved::Lost => None,
                Saved::InRegister(other) => registers.get(*other),
                Saved::AtExpression(place) => {
                    place.evaluate(Some(cfa), registers, snapshot).and_then(|it| snapshot.word(it))
                }
                Saved::At(distance) => {
                    let place = cfa.wrapping_add_signed((*distance).into());
                    // Compilers do not note that an epilogue has popped a register.
                    let is_popped = is_interrupted
                        && *number != arch.return_address()
                        && sp.is_some_and(|sp| place < sp);
                    snapshot.word(place).or(registers.get(*number).filter(|_| is_popped))
                }
            };
            if *number == arch.return_address() {
                return_address = value;
            } else {
                caller.set(*number, value);
            }
        }
        caller.return_to(return_address?);
        caller.set(arch.stack_pointer(), Some(cfa));
        Some(caller)
    }

    fn cfa(&self, registers: &Registers, snapshot: &Snapshot) -> Option<u64> {
        match &self.cfa {
            Cfa::Expression(expression) => expression.evaluate(None, registers, snapshot),
            Cfa::Offset(base, distance) => match registers.get(*base) {
                Some(base) => base.checked_add_signed(*distance),
                None if self.has_frame_pointer => {
                    let record = self.distance_of(registers.arch.frame_pointer())?;
                    registers.fp()?.checked_add_signed(-i64::from(record))
                }
                None => None,
            },
        }
    }

    /// How far from the CFA a register is saved.
    pub fn distance_of(&self, register: u16) -> Option<i32> {
        self.saved.iter().find_map(|saved| match *saved {
            (number, Saved::At(distance)) if number == register => Some(distance),
            _ => None,
        })
    }
}

impl Expression {
    const MAX_STEPS: u32 = 64;

    fn evaluate(&self, cfa: Option<u64>, registers: &Registers, stack: &Snapshot) -> Option<u64> {
        let encoding =
            gimli::Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };
        let mut evaluation =
            gimli::Expression(EndianSlice::new(&self.0, LittleEndian)).evaluation(encoding);
        evaluation.set_max_iterations(Self::MAX_STEPS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut step = evaluation.evaluate();
        loop {
            step = match step.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(stack.word(address)?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(registers.get(register.0)?))
                }
                _ => return None,
            };
        }
        match evaluation.as_result().first()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }
}
