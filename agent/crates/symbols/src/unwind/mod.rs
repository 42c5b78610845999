//! Finds a thread's callers from its registers and a copy of the top of its stack.
//!
//! Each step rests on what the code itself declares: `.eh_frame`, Go's table of frame sizes, or a
//! runtime's promise to keep frame pointers. Where there is none of those, the stack is cut.

mod arm64;
mod cfi;
mod code_file;
mod go;
mod jit;
mod pages;
mod recorded;
mod rule;
mod snapshot;
mod stubs;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use self::code_file::CodeFile;
pub use self::jit::Jit;
use self::pages::Pages;
pub use self::recorded::RecordedCode;
use self::rule::Rule;
pub use self::snapshot::{Arch, Registers, Snapshot};
use crate::mapping::Mapping;

/// The outermost frame of a stack that could not be followed to its thread's entry point.
pub const CALLERS_UNKNOWN: &str = "[callers unknown]";

const MAX_FRAMES: usize = 256;
/// About 4 MiB.
const MAX_RULES: usize = 28_000;

/// The code of one process at one moment.
pub trait AddressSpace {
    fn mapping_at(&self, address: u64) -> Option<&Mapping>;
    fn file(&self, mapping: &Mapping) -> Option<Arc<CodeFile>>;
    /// Its runtime, if that keeps frame pointers in the code that it generates.
    fn jit(&self) -> Option<Jit>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct UserStack {
    /// Innermost first. A caller's lies within its call instruction, which may be its last.
    pub addresses: Vec<u64>,
    /// The last address has callers, which are unknown.
    pub is_cut: bool,
}

/// It remembers what it has read of each file, in about 6 MiB.
#[derive(Default)]
pub struct Unwinder {
    pages: Pages,
    context: gimli::UnwindContext<usize>,
    /// By the file's id and the offset in it.
    rules: FxHashMap<(u64, u64), Arc<Rule>>,
}

/// The mapping and file of the last frame, which the next one often shares.
type LastFile<'a> = Option<(&'a Mapping, Option<Arc<CodeFile>>)>;

impl Unwinder {
    pub fn unwind(&mut self, snapshot: &Snapshot, space: &impl AddressSpace) -> UserStack {
        let (mut registers, mut last_file) = (snapshot.registers, None);
        let mut stack = UserStack { addresses: vec![registers.pc], is_cut: true };
        // Whether the frame was stopped at any instruction, and not at a call.
        let mut is_interrupted = true;
        while stack.addresses.len() < MAX_FRAMES {
            let depth = stack.addresses.len() - 1;
            let rule = self.rule_at(stack.addresses[depth], space, &mut last_file);
            let caller = match (&*rule, space.jit()) {
                (Rule::Outermost, _) => return UserStack { is_cut: false, ..stack },
                (Rule::Generated, Some(jit)) if depth == 0 => jit.first_caller(snapshot, space),
                _ => rule.caller(&registers, snapshot, is_interrupted),
            };
            let Some(caller) = caller else {
                if let Some(rest) = snapshot.chain_from(&registers) {
                    self.extend_by_chain(&mut stack, rest, space);
                }
                break;
            };
            is_interrupted = matches!(*rule, Rule::SignalReturn);
            let address = caller.pc.wrapping_sub(u64::from(!is_interrupted));
            if space.mapping_at(address).is_none() {
                break;
            }
            // No call leads to the code that ends a signal handler.
            if is_interrupted {
                stack.addresses[depth] = registers.pc;
            }
            stack.addresses.push(address);
            registers = caller;
        }
        stack
    }

    /// The part that is certain of what the kernel found by following frame pointers: the
    /// instruction pointer, and then return addresses.
    pub fn check_chain(&mut self, chain: &[u64], space: &impl AddressSpace) -> UserStack {
        let Some((&first, rest)) = chain.split_first() else { return UserStack::default() };
        let mut stack = UserStack { addresses: vec![first], is_cut: true };
        self.extend_by_chain(&mut stack, rest, space);
        stack
    }

    /// `chain` has the return addresses that the last frame's frame pointer leads to.
    fn extend_by_chain(&mut self, stack: &mut UserStack, chain: &[u64], space: &impl AddressSpace) {
        let (mut callers, mut last_file) = (chain.iter().map(|it| it.wrapping_sub(1)), None);
        while let Some(&address) = stack.addresses.last() {
            let rule = self.rule_at(address, space, &mut last_file);
            stack.is_cut = !matches!(*rule, Rule::Outermost);
            let caller = callers.next().filter(|&caller| space.mapping_at(caller).is_some());
            match caller {
                Some(caller) if rule.has_frame_pointer() && stack.addresses.len() < MAX_FRAMES => {
                    stack.addresses.push(caller);
                }
                _ => return,
            }
        }
    }

    fn rule_at<'a>(
        &mut self,
        address: u64,
        space: &'a impl AddressSpace,
        last_file: &mut LastFile<'a>,
    ) -> Arc<Rule> {
        if last_file.as_ref().is_none_or(|(mapping, _)| !mapping.span.contains(&address)) {
            *last_file = space.mapping_at(address).map(|mapping| (mapping, space.file(mapping)));
        }
        let Some((mapping, file)) = last_file else { return Rule::Unknown.into() };
        let rule = match file {
            Some(file) => self.rule_in(file, mapping.offset_of(address)),
            None if mapping.inode.is_some() => return Rule::Unknown.into(),
            None => Rule::Unknown.into(),
        };
        if matches!(*rule, Rule::Unknown) && space.jit().is_some_and(|jit| jit.owns(mapping)) {
            return Rule::Generated.into();
        }
        rule
    }

    fn rule_in(&mut self, file: &CodeFile, offset: u64) -> Arc<Rule> {
        if self.rules.len() >= MAX_RULES {
            self.rules.clear();
        }
        let find = || {
            let rule = file.rule_at(offset, &self.pages, &mut self.context);
            Arc::new(rule.unwrap_or(Rule::Unknown))
        };
        self.rules.entry((file.id, offset)).or_insert_with(find).clone()
    }
}
