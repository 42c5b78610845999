//! Names the addresses in the stacks of running processes.

use std::sync::Arc;

use runlag_capture::{Capture, StackSample, host};
use runlag_symbols::{Address, Frame, Mapping, Symbolizer, VersionedFile, loaded_modules};
use rustc_hash::{FxHashMap, FxHashSet};

use super::programs::{Program, ProgramKey, Programs, Unloads};

/// Samples can be of thousands of processes. Those past this are named only if they were read before.
const MAX_PROGRAM_READS: usize = 48;

/// Addresses are innermost first.
pub struct RawStack<'a> {
    pub program: Option<ProgramKey>,
    /// When it was taken, on the events' clock.
    pub time: u64,
    pub kernel: &'a [u64],
    pub user: &'a [u64],
}

pub struct Processes {
    pub programs: Programs,
    symbolizer: Symbolizer,
    modules: Vec<Mapping>,
    unloaded_modules: Unloads,
}

impl Processes {
    pub fn new() -> Self {
        Self {
            programs: Programs::new(),
            symbolizer: Symbolizer::live(),
            modules: loaded_modules(),
            unloaded_modules: Unloads::default(),
        }
    }

    pub fn expire(&mut self) {
        self.programs.expire();
        self.symbolizer.release_unused();
        self.follow_modules();
    }

    fn follow_modules(&mut self) {
        let before = std::mem::replace(&mut self.modules, loaded_modules());
        self.unloaded_modules.compare(&before, &self.modules, host::now());
    }

    /// Reads the sampled processes, and gives the frames of each sample, innermost first.
    pub fn name_samples<'a>(
        &mut self,
        capture: &Capture,
        samples: impl Iterator<Item = &'a StackSample>,
    ) -> Vec<Vec<Frame>> {
        let (mut stacks, mut pids) = (Vec::new(), FxHashSet::default());
        for sample in samples {
            let StackSample { pid, program, time, ref kernel, ref user, .. } = *sample;
            if !user.is_empty()
                && pids.len() < MAX_PROGRAM_READS
                && pids.insert(pid)
                && let Some(local_pid) = capture.local_id(pid)
            {
                self.programs.read(pid, local_pid);
            }
            stacks.push(RawStack {
                program: Some(ProgramKey { pid, id: program }),
                time,
                kernel,
                user,
            });
        }
        self.symbolize(&stacks)
    }

    /// The frames of each stack, innermost first, from the programs that have been [read](Programs::read).
    /// Each file's symbols are read once at most.
    pub fn symbolize(&mut self, stacks: &[RawStack]) -> Vec<Vec<Frame>> {
        if stacks.iter().any(|stack| !stack.kernel.is_empty()) {
            self.follow_modules();
        }
        let programs: Vec<_> = stacks.iter().map(|it| self.programs.get(it.program?)).collect();
        let locations: Vec<_> = (stacks.iter().zip(&programs))
            .map(|(stack, program)| locate(stack, program.as_deref(), &self.unloaded_modules))
            .collect();

        let mut files = FxHashMap::<_, Option<Arc<VersionedFile>>>::default();
        for (program, locations) in programs.iter().zip(&locations) {
            for location in locations {
                if let (Some(program), Address::Mapped { mapping, .. }) = (program, location) {
                    let open = || self.programs.open(program, mapping);
                    files.entry((program.key, mapping.inode)).or_insert_with(open);
                }
            }
        }
        let mut addresses = Vec::new();
        for (stack, locations) in stacks.iter().zip(&locations) {
            for mut location in locations.iter().copied() {
                if let (Some(key), Address::Mapped { mapping, file, .. }) =
                    (stack.program, &mut location)
                {
                    *file = files[&(key, mapping.inode)].as_deref();
                }
                addresses.push(location);
            }
        }
        let mut frames = self.symbolizer.symbolize(&addresses).into_iter();
        locations.iter().map(|locations| frames.by_ref().take(locations.len()).collect()).collect()
    }
}

/// What was mapped at each of a stack's addresses when it was taken, as far as that is known.
fn locate<'a>(
    stack: &RawStack,
    program: Option<&'a Program>,
    modules: &Unloads,
) -> Vec<Address<'a>> {
    // A return address lies just past its call, which may be a function's last instruction.
    let inside = |(depth, address): (usize, &u64)| address.saturating_sub(u64::from(depth > 0));
    let mut locations = Vec::new();
    for address in stack.kernel.iter().enumerate().map(inside) {
        let is_stale = modules.may_have_changed(address, stack.time);
        locations.push(if is_stale {
            Address::Unmapped(address)
        } else {
            Address::Kernel(address)
        });
    }
    for (depth, address) in stack.user.iter().enumerate().map(inside).enumerate() {
        let known = program.filter(|it| !it.unloads.may_have_changed(address, stack.time));
        let Some(mapping) = known.and_then(|it| it.process.mapping_at(address)) else {
            // The first address is code for certain. Without frame pointers, later ones may be anything.
            if depth == 0 {
                locations.push(Address::Unmapped(address));
            }
            break;
        };
        locations.push(Address::Mapped { address, mapping, file: None });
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
        let mut processes = Processes::new();
        let ours = processes.programs.read(7, std::process::id()).unwrap().key;
        let earlier = ProgramKey { id: ProgramId::new(1, 2, 0), ..ours };
        let user = &[landmark(), 8];
        let stacks =
            [ours, earlier].map(|key| RawStack { program: Some(key), time: 0, kernel: &[], user });
        let stacks = processes.symbolize(&stacks);
        assert!(matches!(&labels(&stacks[0])[..], [name] if name.ends_with("tests::landmark")));
        assert_eq!(labels(&stacks[1]), ["[unknown]"]);
    }
}
