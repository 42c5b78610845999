//! A thread's registers and the top of its stack, at one moment.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Arm64,
}

impl Arch {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::X86_64 };

    /// Registers are numbered as in DWARF.
    pub(super) fn stack_pointer(self) -> u16 {
        self.either(7, 31)
    }

    pub(super) fn frame_pointer(self) -> u16 {
        self.either(6, 29)
    }

    pub(super) fn return_address(self) -> u16 {
        self.either(16, 30)
    }

    pub(super) fn either<T>(self, x86_64: T, arm64: T) -> T {
        match self {
            Self::X86_64 => x86_64,
            Self::Arm64 => arm64,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Registers {
    pub(super) arch: Arch,
    pub(super) pc: u64,
    values: [u64; Self::COUNT as usize],
    /// A bit for each of `values`.
    known: u32,
}

/// In the lists below, the instruction pointer, and a word that is of no use.
const PC: u16 = 32;
const NO: u16 = 33;
const X86_PT_REGS: [u16; 20] =
    [15, 14, 13, 12, 6, 3, 11, 10, 9, 8, 0, 2, 1, 4, 5, NO, PC, NO, NO, 7];
const X86_PERF: [u16; 24] =
    [0, 3, 2, 1, 4, 5, 6, 7, PC, NO, NO, NO, NO, NO, NO, NO, 8, 9, 10, 11, 12, 13, 14, 15];
const X86_SIGCONTEXT: [u16; 17] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, PC];

impl Registers {
    pub(super) const COUNT: u16 = 32;

    /// From the words of the kernel's `struct pt_regs`.
    pub fn from_pt_regs(arch: Arch, words: &[u64]) -> Option<Self> {
        Self::from_words(arch, &X86_PT_REGS, words.iter().copied().enumerate())
    }

    /// From a perf sample, which has a word for each bit of `mask`.
    pub fn from_perf(arch: Arch, mask: u64, words: impl Iterator<Item = u64>) -> Option<Self> {
        Self::from_words(arch, &X86_PERF, (0..64).filter(|bit| mask >> bit & 1 != 0).zip(words))
    }

    /// arm64 always lists its registers in DWARF's order, and then the instruction pointer.
    fn from_words(
        arch: Arch,
        x86_order: &[u16],
        words: impl Iterator<Item = (usize, u64)>,
    ) -> Option<Self> {
        let mut registers = Self::unknown(arch, 0);
        for (place, word) in words {
            match arch.either(x86_order.get(place).copied().unwrap_or(NO), place as u16) {
                PC => registers.pc = word,
                number => registers.set(number, Some(word)),
            }
        }
        (registers.pc != 0).then_some(registers)
    }

    pub(super) fn unknown(arch: Arch, pc: u64) -> Self {
        Self { arch, pc, values: [0; _], known: 0 }
    }

    pub(super) fn get(&self, number: u16) -> Option<u64> {
        if self.arch == Arch::X86_64 && number == self.arch.return_address() {
            return Some(self.pc);
        }
        self.values.get(usize::from(number)).copied().filter(|_| self.known >> number & 1 != 0)
    }

    pub(super) fn set(&mut self, number: u16, value: Option<u64>) {
        if number < Self::COUNT {
            self.values[usize::from(number)] = value.unwrap_or(0);
            self.known = self.known & !(1 << number) | u32::from(value.is_some()) << number;
        }
    }

    pub fn sp(&self) -> Option<u64> {
        self.get(self.arch.stack_pointer())
    }

    pub(super) fn fp(&self) -> Option<u64> {
        self.get(self.arch.frame_pointer())
    }

    /// arm64 may sign a return address in its upper bits.
    pub(super) fn return_to(&mut self, address: u64) {
        self.pc = address & self.arch.either(u64::MAX, (1 << 48) - 1);
    }
}

/// Stacks hold secrets, so this can be neither printed nor kept.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    pub registers: Registers,
    /// The address of `stack`.
    pub stack_start: u64,
    pub stack: &'a [u8],
    /// The instructions from the instruction pointer on. It can be empty.
    pub code: &'a [u8],
    /// The return addresses that the kernel found by following frame pointers, which may lead
    /// beyond `stack`. It can be empty.
    pub chain: &'a [u64],
}

impl Snapshot<'_> {
    pub(super) fn word(&self, address: u64) -> Option<u64> {
        let at = usize::try_from(address.checked_sub(self.stack_start)?).ok()?;
        Some(u64::from_le_bytes(*self.stack.get(at..)?.first_chunk()?))
    }

    /// The part of `chain` that the frame pointer of `frame` leads to.
    pub(super) fn chain_from(&self, frame: &Registers) -> Option<&[u64]> {
        let records = std::iter::successors(self.registers.fp(), |&record| self.word(record));
        let wanted = frame.fp()?;
        Some(&self.chain[records.take(self.chain.len()).position(|record| record == wanted)?..])
    }

    /// The registers that the kernel saved in the signal frame at `sp`.
    pub(super) fn before_signal(&self, sp: u64) -> Option<Registers> {
        let arch = self.registers.arch;
        let (start, count) = arch.either((40, X86_SIGCONTEXT.len()), (312, 33));
        let word = |place| Some((place, self.word(sp.checked_add(start + 8 * place as u64)?)?));
        Registers::from_words(arch, &X86_SIGCONTEXT, (0..count).map_while(word))
    }
}
