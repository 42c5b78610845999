//! Unwinds the stacks that `perf record --call-graph dwarf` copies.

use std::collections::VecDeque;
use std::path::Path;

use runlag_perfdata::{Attr, Endianness, Feature, Header, Sample};
use runlag_symbols::{
    Arch, Finder, MappingHistory, RecordedCode, Registers, Snapshot, Unwinder, UserStack,
};

/// A file has each CPU's records in turn, so a sample can come before the mappings that it needs.
/// It waits until it is asked for, or until this many bytes of stacks have come after it.
const MAX_WAITING_BYTES: usize = 64 << 20;

pub struct CopiedStacks {
    attr: Attr,
    arch: Arch,
    code: RecordedCode,
    unwinder: Unwinder,
    waiting: VecDeque<Waiting>,
    waiting_bytes: usize,
    /// In order of number.
    unwound: Vec<(u32, UserStack)>,
}

struct Waiting {
    number: u32,
    pid: u32,
    time: u64,
    registers: Registers,
    stack: Vec<u8>,
}

impl CopiedStacks {
    /// `None` if the event `attr` has none, or if they are of another architecture.
    pub fn new(header: &Header, attr: &Attr, symfs: Option<&Path>) -> Option<Self> {
        let arch = match header.string(Feature::ARCH).filter(|_| attr.user_registers != 0)? {
            b"x86_64" => Arch::X86_64,
            b"aarch64" | b"arm64" => Arch::Arm64,
            _ => return None,
        };
        let build_ids = header.build_ids().map(|it| (it.path.to_vec(), it.id.to_vec()));
        Some(Self {
            attr: attr.clone(),
            arch,
            code: RecordedCode::new(Finder::new(symfs), build_ids.collect()),
            unwinder: Unwinder::default(),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            unwound: Vec::new(),
        })
    }

    /// False if the sample has no user stack. Numbers must rise.
    pub fn add(&mut self, number: u32, sample: &Sample, history: &MappingHistory) -> bool {
        let Some(waiting) = self.copy_of(number, sample) else { return false };
        self.waiting_bytes += size_of::<Waiting>() + waiting.stack.len();
        self.waiting.push_back(waiting);
        while self.waiting_bytes > MAX_WAITING_BYTES
            && let Some(oldest) = self.waiting.pop_front()
        {
            self.waiting_bytes -= size_of::<Waiting>() + oldest.stack.len();
            let stack = oldest.unwind(&mut self.unwinder, &self.code, history);
            self.unwound.push((oldest.number, stack));
        }
        true
    }

    fn copy_of(&self, number: u32, sample: &Sample) -> Option<Waiting> {
        let (registers, stack) = sample.user_state(&self.attr, Endianness::LittleEndian)?;
        let registers =
            Registers::from_perf(self.arch, self.attr.user_registers, registers.words())?;
        let (pid, time) = (sample.id.pid? as u32, sample.id.time?);
        Some(Waiting { number, pid, time, registers, stack: stack.into() })
    }

    pub fn get(&mut self, number: u32, history: &MappingHistory) -> Option<UserStack> {
        if let Ok(index) = self.unwound.binary_search_by_key(&number, |it| it.0) {
            return Some(self.unwound[index].1.clone());
        }
        let index = self.waiting.binary_search_by_key(&number, |it| it.number).ok()?;
        Some(self.waiting[index].unwind(&mut self.unwinder, &self.code, history))
    }
}

impl Waiting {
    fn unwind(
        &self,
        unwinder: &mut Unwinder,
        code: &RecordedCode,
        history: &MappingHistory,
    ) -> UserStack {
        let Self { registers, ref stack, .. } = *self;
        let stack_start = registers.sp().unwrap_or(0);
        let snapshot = Snapshot { registers, stack_start, stack, code: &[], chain: &[] };
        unwinder.unwind(&snapshot, &code.space(history, self.pid, self.time))
    }
}
