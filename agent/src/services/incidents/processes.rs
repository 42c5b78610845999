//! Names the addresses in the stacks of running processes.

use std::sync::Arc;

use runlag_capture::{Capture, StackSample, host};
use runlag_symbols::{
    Address, CALLERS_UNKNOWN, Frame, Mapping, Symbolizer, ThreadStack, loaded_modules,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::programs::Unloads;
use super::sampler::{Sampler, UnwoundStack};

/// Samples can be of thousands of processes. Those past this are named only if they are known already.
const MAX_PROGRAM_READS: usize = 48;

/// Frames are innermost first, and so the kernel's come first.
pub struct NamedStack {
    pub frames: Vec<Frame>,
    pub kernel_frames: usize,
}

pub struct Processes {
    pub sampler: Arc<Sampler>,
    symbolizer: Symbolizer,
    modules: Vec<Mapping>,
    unloaded_modules: Unloads,
}

impl Processes {
    pub fn new(sampler: Arc<Sampler>) -> Self {
        Self {
            sampler,
            symbolizer: Symbolizer::live(),
            modules: loaded_modules(),
            unloaded_modules: Unloads::default(),
        }
    }

    pub fn expire(&mut self) {
        self.sampler.programs.expire();
        self.sampler.runtimes.expire();
        self.symbolizer.release_unused();
        self.follow_modules();
    }

    fn follow_modules(&mut self) {
        let before = std::mem::replace(&mut self.modules, loaded_modules());
        self.unloaded_modules.compare(&before, &self.modules, host::now());
    }

    pub fn name_samples<'a>(
        &mut self,
        capture: &Capture,
        samples: impl Iterator<Item = &'a StackSample>,
    ) -> Vec<NamedStack> {
        self.sampler.catch_up(capture);
        let (mut stacks, mut tids, mut read) = (Vec::new(), Vec::new(), FxHashSet::default());
        for sample in samples {
            let local_pid = || {
                let may_read = read.len() < MAX_PROGRAM_READS && read.insert(sample.pid);
                if may_read { capture.local_id(sample.pid) } else { None }
            };
            stacks.push((self.sampler.stack(sample, local_pid), sample.time));
            tids.push(sample.tid);
        }
        let stacks = Vec::from_iter(stacks.iter().map(|(stack, time)| (&**stack, *time)));
        let (mut named, mut comms) = (self.name_code_in_files(&stacks), FxHashMap::default());
        self.name_generated_code(&stacks, &mut named, |index| {
            let comm =
                |&tid: &u32| Some(runlag_text::escape(capture.task(tid)?.name()).into_owned());
            comms.entry(tids[index]).or_insert_with_key(comm).clone()
        });
        named
    }

    /// Each stack comes with when it was taken, on the events' clock. Each file's symbols are read
    /// once at most.
    pub fn symbolize(&mut self, stacks: &[(&UnwoundStack, u64)]) -> Vec<NamedStack> {
        let mut named = self.name_code_in_files(stacks);
        self.name_generated_code(stacks, &mut named, |_| None);
        named
    }

    /// `comm` gives the name of a stack's thread, by the stack's place.
    fn name_generated_code(
        &mut self,
        stacks: &[(&UnwoundStack, u64)],
        named: &mut [NamedStack],
        mut comm: impl FnMut(usize) -> Option<String>,
    ) {
        let mut by_program = FxHashMap::default();
        for (index, (&(stack, time), named)) in stacks.iter().zip(named).enumerate() {
            let Some(program) = &stack.program else { continue };
            let new = || (self.sampler.runtimes.jit_process(program), Vec::new());
            if let (Some(_), own) = by_program.entry(program.key).or_insert_with(new) {
                own.push(ThreadStack { time, comm: comm(index), frames: &mut named.frames });
            }
        }
        for (process, mut own) in by_program.into_values() {
            if let Some(process) = process {
                self.symbolizer.name_generated_code(&process, &mut own, host::now());
            }
        }
    }

    fn name_code_in_files(&mut self, stacks: &[(&UnwoundStack, u64)]) -> Vec<NamedStack> {
        if stacks.iter().any(|(stack, _)| !stack.kernel.is_empty()) {
            self.follow_modules();
        }
        let locations: Vec<_> = stacks
            .iter()
            .map(|&(stack, time)| locate(stack, time, &self.unloaded_modules))
            .collect();

        let mut files = FxHashMap::default();
        for ((stack, _), locations) in stacks.iter().zip(&locations) {
            for location in locations {
                if let (Some(program), Address::Mapped { mapping, .. }) = (&stack.program, location)
                {
                    let open = || self.sampler.programs.open(program, mapping);
                    files.entry((Arc::as_ptr(program), mapping.inode)).or_insert_with(open);
                }
            }
        }
        let mut addresses = Vec::new();
        for ((stack, _), locations) in stacks.iter().zip(&locations) {
            for mut location in locations.iter().copied() {
                if let (Some(program), Address::Mapped { mapping, file, .. }) =
                    (&stack.program, &mut location)
                {
                    *file =
                        files[&(Arc::as_ptr(program), mapping.inode)].as_ref().map(|it| &*it.file);
                }
                addresses.push(location);
            }
        }
        let mut frames = self.symbolizer.symbolize(&addresses).into_iter();
        let name = |(stack, _): &(&UnwoundStack, u64)| {
            let kernel_frames = stack.kernel.len();
            let mut frames =
                Vec::from_iter(frames.by_ref().take(kernel_frames + stack.user.addresses.len()));
            if stack.user.is_cut {
                frames.push(Frame { name: Some(CALLERS_UNKNOWN.into()), ..Frame::default() });
            }
            if let Some(python) = &stack.python {
                let user = python.replace_interpreter(&frames.split_off(kernel_frames));
                frames.extend(user);
            }
            NamedStack { frames, kernel_frames }
        };
        stacks.iter().map(name).collect()
    }
}

/// What was mapped at each of a stack's addresses when it was taken, as far as that is known.
fn locate<'a>(stack: &'a UnwoundStack, time: u64, modules: &Unloads) -> Vec<Address<'a>> {
    let mut locations = Vec::new();
    for (depth, address) in stack.kernel.iter().enumerate() {
        // A return address lies just past its call, which may be a function's last instruction.
        let address = address.saturating_sub(u64::from(depth > 0));
        locations.push(if modules.may_have_changed(address, time) {
            Address::Unmapped(address)
        } else {
            Address::Kernel(address)
        });
    }
    for &address in &stack.user.addresses {
        let mapping = stack.program.as_ref().and_then(|it| it.mapping_at(address, time));
        locations.push(match mapping {
            Some(mapping) => Address::Mapped { address, mapping, file: None },
            None => Address::Unmapped(address),
        });
    }
    locations
}

/// Each frame's name, or what stands for it. Recursion shows as one frame.
pub fn labels(frames: &[Frame]) -> Vec<String> {
    let mut labels: Vec<_> = frames.iter().map(Frame::to_string).collect();
    labels.dedup();
    labels
}

#[cfg(test)]
mod tests {
    use runlag_capture::ProgramId;

    use super::*;

    #[inline(never)]
    fn landmark() -> u64 {
        std::hint::black_box(landmark as fn() -> u64 as usize as u64)
    }

    #[test]
    fn an_address_is_named_only_from_the_program_in_which_it_was_sampled() {
        let mut processes = Processes::new(Arc::default());
        let ours = processes.sampler.programs.read(7, std::process::id()).unwrap().key.id;
        let [named, earlier] = [ours, ProgramId::new(1, 2, 0)].map(|program| {
            let (kernel, user) = (Vec::new(), vec![landmark(), 8]);
            let sample = StackSample { time: 0, cpu: 0, tid: 7, pid: 7, program, kernel, user };
            let stack = processes.sampler.stack(&sample, || Some(std::process::id()));
            labels(&processes.symbolize(&[(&stack, 0)])[0].frames)
        });
        assert!(matches!(&named[..], [name, _] if name.ends_with("tests::landmark")));
        assert_eq!(earlier, ["[unknown]", CALLERS_UNKNOWN]);
    }
}
