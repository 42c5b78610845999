//! Names the functions of call chains.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use runlag_perfdata::{Feature, Header};
use runlag_schedfile::{Frame, Mapping, Recording, SharedStacks};
use runlag_symbols::{Binary, Finder, KernelHints, KernelNames};
use runlag_text::escape;
use rustc_hash::FxHashMap;

const KERNEL: &[u8] = b"[kernel.kallsyms]";
/// Every chain begins with two of these, so perf reads two frames more and leaves them out.
const SCHEDULER: [&str; 3] = ["__schedule", "schedule", "preempt_schedule"];

#[derive(clap::Args)]
#[command(next_help_heading = "Call chains")]
pub struct StackArgs {
    /// Show the call chains that `perf sched record -g` recorded [default]
    #[arg(short = 'g', long, overrides_with = "no_call_graph")]
    call_graph: bool,
    /// Leave them out
    #[arg(long)]
    no_call_graph: bool,
    /// How many functions to show
    #[arg(long, value_name = "N", default_value_t = 5)]
    max_stack: u32,
    /// Look for programs and libraries below this folder
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
    /// The recorded kernel, with its symbols
    #[arg(short = 'k', long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
    /// A copy of the recorded kernel's /proc/kallsyms
    #[arg(long, value_name = "FILE")]
    kallsyms: Option<PathBuf>,
}

/// Looks each chain up once.
pub struct StackNames {
    stacks: SharedStacks,
    symbols: Symbols,
    names: Vec<Option<Vec<String>>>,
}

struct Symbols {
    finder: Finder,
    hints: KernelHints,
    build_ids: FxHashMap<Vec<u8>, Vec<u8>>,
    kallsyms: Option<PathBuf>,
    /// Looked for on first use.
    kernel: Option<Option<KernelNames>>,
    binaries: FxHashMap<PathAndBuildId, Option<Binary>>,
}

type PathAndBuildId = (Vec<u8>, Option<Vec<u8>>);

impl StackArgs {
    /// How many frames to read, if any.
    pub fn depth(&self) -> Result<Option<usize>> {
        for path in [&self.symfs, &self.vmlinux, &self.kallsyms].into_iter().flatten() {
            ensure!(
                path.exists(),
                "{} does not exist",
                escape(path.as_os_str().as_encoded_bytes())
            );
        }
        Ok((!self.no_call_graph).then_some(self.max_stack as usize + 2))
    }

    /// `None` if there are no chains to show.
    pub fn names(&self, recording: Option<&Recording>) -> Option<StackNames> {
        let found = recording.and_then(|it| Some((it.stacks()?.clone(), it.header())));
        if found.is_none() && self.call_graph {
            log::warn!("there are no call chains; `perf sched record -g` records them");
        }
        let (stacks, header) = found?;
        Some(StackNames { stacks, symbols: self.symbols(header), names: Vec::new() })
    }

    fn symbols(&self, header: &Header) -> Symbols {
        let build_ids = header.build_ids().map(|it| (it.path.to_vec(), it.id.to_vec()));
        let build_ids: FxHashMap<_, _> = build_ids.collect();
        let hints = KernelHints {
            build_id: build_ids.get(KERNEL).cloned(),
            release: header.string(Feature::OSRELEASE).map(|release| escape(release).into()),
            vmlinux: self.vmlinux.clone(),
            ..KernelHints::default()
        };
        let finder = Finder::new(self.symfs.as_deref());
        Symbols {
            finder,
            hints,
            build_ids,
            kallsyms: self.kallsyms.clone(),
            kernel: None,
            binaries: FxHashMap::default(),
        }
    }
}

impl StackNames {
    /// The functions of a row's `stack`, innermost first.
    pub fn get(&mut self, number: u32) -> &[String] {
        self.names.resize(self.names.len().max(number as usize + 1), None);
        self.names[number as usize].get_or_insert_with(|| {
            let stacks = self.stacks.lock();
            let name = |frame| self.symbols.name(frame, stacks.kernel());
            let names = stacks.frames(number).into_iter().map(name);
            let names = names.map(|name| name.unwrap_or_else(|| "[unknown]".into()));
            names.filter(|name| !SCHEDULER.contains(&name.as_str())).collect()
        })
    }
}

impl Symbols {
    fn name(&mut self, frame: Frame, kernel: Option<&Mapping>) -> Option<String> {
        if frame.is_kernel {
            return self.kernel(kernel)?.at(frame.address)?.name();
        }
        let mapping = frame.mapping?;
        let binary = self.binary(mapping)?;
        let offset = (frame.address - mapping.address).checked_add(mapping.file_offset)?;
        binary.symbols().at(binary.address_of(offset)?)?.name()
    }

    fn kernel(&mut self, mapping: Option<&Mapping>) -> Option<&KernelNames> {
        let find = || {
            let hints = &mut self.hints;
            hints.anchor = mapping
                .and_then(|it| Some((it.path.strip_prefix(KERNEL)?.to_vec(), it.file_offset)));
            hints.build_id = hints.build_id.take().or_else(|| mapping?.build_id.clone());
            let kernel = self.finder.kernel_names(hints, self.kallsyms.as_deref());
            if kernel.is_none() {
                log::warn!("found no symbols of the recorded kernel; give --kallsyms or --vmlinux");
            }
            kernel
        };
        self.kernel.get_or_insert_with(find).as_ref()
    }

    fn binary(&mut self, Mapping { path, build_id, .. }: &Mapping) -> Option<&Binary> {
        let build_id = build_id.as_ref().or(self.build_ids.get(path));
        let open = || {
            let binary = self.finder.open(path, build_id.map(Vec::as_slice));
            binary.inspect_err(|error| log::warn!("no symbols for {}: {error}", escape(path))).ok()
        };
        self.binaries.entry((path.clone(), build_id.cloned())).or_insert_with(open).as_ref()
    }
}
