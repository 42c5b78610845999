//! Names the functions of call chains.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use runlag_perfdata::{Feature, Header};
use runlag_schedfile::{Recording, SharedStacks};
use runlag_symbols::{CALLERS_UNKNOWN, Finder, KernelHints, RecordingHints, Symbolizer, UNKNOWN};
use runlag_text::escape;

use crate::cli::symbol_files;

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
    pub symfs: Option<PathBuf>,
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
    finder: Finder,
    hints: RecordingHints,
    /// Made on first use, when the kernel's mapping has been read.
    symbolizer: Option<Symbolizer>,
    names: Vec<Option<Vec<String>>>,
}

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
        let (finder, hints) = (symbol_files::finder(self.symfs.as_deref()), self.hints(header));
        Some(StackNames { stacks, finder, hints, symbolizer: None, names: Vec::new() })
    }

    fn hints(&self, header: &Header) -> RecordingHints {
        let build_ids = header.build_ids().map(|it| (it.path.to_vec(), it.id.to_vec()));
        let mut hints = RecordingHints {
            build_ids: build_ids.collect(),
            kallsyms: self.kallsyms.clone(),
            ..RecordingHints::default()
        };
        hints.kernel = KernelHints {
            build_id: hints.build_ids.get(KernelHints::PATH).cloned(),
            release: header.string(Feature::OSRELEASE).map(|release| escape(release).into()),
            vmlinux: self.vmlinux.clone(),
            ..KernelHints::default()
        };
        hints
    }
}

impl StackNames {
    /// The functions of a row's `stack`, innermost first.
    pub fn get(&mut self, number: u32) -> &[String] {
        self.names.resize(self.names.len().max(number as usize + 1), None);
        self.names[number as usize].get_or_insert_with(|| {
            let mut stacks = self.stacks.lock();
            let symbolizer = self.symbolizer.get_or_insert_with(|| {
                if let Some(mapping) = stacks.kernel() {
                    self.hints.kernel.add_mapping(mapping);
                }
                Symbolizer::for_recording(self.finder.clone(), std::mem::take(&mut self.hints))
            });
            let (addresses, is_cut) = stacks.frames(number);
            let frames = symbolizer.symbolize(&addresses);
            let names = frames.iter().map(|frame| frame.name.as_deref().unwrap_or(UNKNOWN));
            let names = names.chain(is_cut.then_some(CALLERS_UNKNOWN));
            names.filter(|name| !SCHEDULER.contains(name)).map(String::from).collect()
        })
    }
}
