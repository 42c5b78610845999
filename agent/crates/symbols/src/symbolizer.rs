//! Turns addresses into frames.

use rustc_hash::FxHashMap;

use crate::build_id;
use crate::finder::Finder;
use crate::frame::{Frame, Naming};
use crate::jit::{JitNames, JitProcess};
use crate::live_names::LiveNames;
use crate::mapping::Mapping;
use crate::recorded_names::{RecordedNames, RecordingHints};
use crate::runtime::Runtime;
use crate::versioned_file::VersionedFile;

/// An address, and what is known of the code there.
#[derive(Clone, Copy)]
pub enum Address<'a> {
    Kernel(u64),
    Mapped {
        address: u64,
        mapping: &'a Mapping,
        /// A running process's code is named from this alone, and never from what is at its path.
        file: Option<&'a VersionedFile>,
    },
    Unmapped(u64),
}

/// The frames of one sample, innermost first.
pub struct ThreadStack<'a> {
    /// On the monotonic clock.
    pub time: u64,
    /// The thread's name.
    pub comm: Option<String>,
    pub frames: &'a mut Vec<Frame>,
}

/// A name that it gives is right; where it cannot be sure, it gives none.
pub struct Symbolizer {
    source: Source,
    kernel_build_id: Option<Vec<u8>>,
    jit: JitNames,
}

enum Source {
    Live(Box<LiveNames>),
    Recording(Box<RecordedNames>),
}

/// The addresses that one file names, or the kernel.
#[derive(PartialEq, Eq, Hash)]
enum Group {
    Kernel,
    File(*const VersionedFile),
    Mapping(*const Mapping),
}

impl Symbolizer {
    /// For running processes and the running kernel.
    pub fn live() -> Self {
        let source = Source::Live(LiveNames::new().into());
        Self { source, kernel_build_id: build_id::of_running_kernel(), jit: JitNames::new() }
    }

    pub fn for_recording(finder: Finder, hints: RecordingHints) -> Self {
        let kernel_build_id = hints.kernel.build_id.clone();
        Self {
            source: Source::Recording(RecordedNames::new(finder, hints).into()),
            kernel_build_id,
            jit: JitNames::new(),
        }
    }

    /// A frame for each address. Ask for many at once: each call may read a file's symbol table.
    pub fn symbolize(&mut self, addresses: &[Address]) -> Vec<Frame> {
        let mut frames: Vec<_> = addresses.iter().map(|address| self.unnamed(address)).collect();
        let mut groups = FxHashMap::<_, Vec<usize>>::default();
        for (index, address) in addresses.iter().enumerate() {
            let group = match *address {
                Address::Kernel(_) => Group::Kernel,
                Address::Mapped { file: Some(file), .. } => Group::File(file),
                Address::Mapped { mapping, .. } => Group::Mapping(mapping),
                Address::Unmapped(_) => continue,
            };
            groups.entry(group).or_default().push(index);
        }
        // In the addresses' order, so that warnings come in the same order each time.
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_unstable();
        for group in groups {
            let offsets: Vec<_> = group.iter().map(|&index| frames[index].offset).collect();
            for (&index, naming) in group.iter().zip(self.names(&addresses[group[0]], &offsets)) {
                (frames[index].name, frames[index].function) = (naming.name, naming.function);
            }
        }
        frames
    }

    /// Names the generated code in stacks of one running process, from its perf map or jitdump. If it
    /// is Java or Node and has neither, each stack gets an outermost frame that says what its thread is for.
    pub fn name_generated_code(
        &mut self,
        process: &JitProcess,
        stacks: &mut [ThreadStack],
        now: u64,
    ) {
        let runtime = process.runtime;
        let mut wanted = Vec::new();
        for stack in stacks.iter() {
            let generated = stack.frames.iter().filter(|frame| frame.may_be_generated());
            wanted.extend(generated.map(|frame| (frame.offset, stack.time)));
        }
        if wanted.is_empty() && runtime.is_none() {
            return;
        }
        let names = self.jit.names(process, &wanted, now);
        let (has_map, mut names) = (names.is_some(), names.into_iter().flatten());
        for stack in stacks {
            for frame in stack.frames.iter_mut().filter(|frame| frame.may_be_generated()) {
                let label = runtime.filter(|_| frame.file.is_some()).map(Runtime::code_label);
                frame.name = names.next().flatten().or(label.map(Into::into));
            }
            if let Some(runtime) = runtime.filter(|_| !has_map)
                && let Some(label) = runtime.thread_label(stack.comm.as_deref(), stack.frames)
            {
                stack.frames.push(Frame { name: Some(label.into()), ..Frame::default() });
            }
        }
    }

    /// Frees what has not been needed for ten minutes. Call it now and then.
    pub fn release_unused(&mut self) {
        if let Source::Live(live) = &mut self.source {
            live.release_unused();
        }
        self.jit.release_unused();
    }

    fn unnamed(&self, address: &Address) -> Frame {
        let (file, build_id, offset) = match *address {
            Address::Kernel(address) => {
                (Some(b"[kernel]".into()), self.kernel_build_id.clone(), address)
            }
            Address::Mapped { address, mapping, file } => {
                let build_id = match &self.source {
                    Source::Live(_) => file.and_then(|it| it.version().build_id()).map(Vec::from),
                    Source::Recording(recorded) => recorded.build_id(mapping),
                };
                let offset =
                    if mapping.is_generated() { address } else { mapping.offset_of(address) };
                (Some(mapping.path.clone()), build_id, offset)
            }
            Address::Unmapped(address) => (None, None, address),
        };
        Frame { name: None, file, build_id, offset, function: None }
    }

    /// The names at `offsets` in the same file as `first`.
    fn names(&mut self, first: &Address, offsets: &[u64]) -> Vec<Naming> {
        match (&mut self.source, *first) {
            (Source::Live(live), Address::Kernel(_)) => live.in_kernel(offsets),
            (_, Address::Mapped { mapping, .. }) if mapping.is_generated() => Vec::new(),
            (Source::Live(live), Address::Mapped { mapping, file: Some(file), .. }) => {
                live.in_file(file, &mapping.path, offsets)
            }
            (Source::Live(live), Address::Mapped { mapping, .. }) => live.in_vdso(mapping, offsets),
            (Source::Recording(recorded), Address::Kernel(_)) => recorded.in_kernel(offsets),
            (Source::Recording(recorded), Address::Mapped { mapping, .. }) => {
                recorded.in_file(mapping, offsets)
            }
            (_, Address::Unmapped(_)) => Vec::new(),
        }
    }
}
