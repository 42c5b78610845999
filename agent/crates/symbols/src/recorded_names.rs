//! Names the code in a recording, from the files that a [`Finder`] finds for it.

use std::cell::OnceCell;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use lru::LruCache;
use runlag_text::escape;
use rustc_hash::FxHashMap;

use crate::binary::Binary;
use crate::finder::Finder;
use crate::frame::Naming;
use crate::jit::{CodeMap, CodeMapFormat, is_perf_map, open_for_recording};
use crate::kernel::KernelHints;
use crate::mapping::Mapping;
use crate::recorded_kernel::RecordedKernel;

const MAX_BINARIES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const MAX_PERF_MAPS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// What a recording, and its reader, say about where its symbols are.
#[derive(Clone, Debug, Default)]
pub struct RecordingHints {
    pub kernel: KernelHints,
    /// A copy of /proc/kallsyms that the user vouches for.
    pub kallsyms: Option<PathBuf>,
    /// By path, for the mappings that have no build id of their own.
    pub build_ids: FxHashMap<Vec<u8>, Vec<u8>>,
}

type PathAndBuildId = (Vec<u8>, Option<Vec<u8>>);

pub(crate) struct RecordedNames {
    finder: Finder,
    hints: RecordingHints,
    kernel: OnceCell<Option<RecordedKernel>>,
    binaries: LruCache<PathAndBuildId, Option<Binary>>,
    perf_maps: LruCache<Vec<u8>, Option<CodeMap>>,
}

impl RecordedNames {
    pub fn new(finder: Finder, hints: RecordingHints) -> Self {
        Self {
            finder,
            hints,
            kernel: OnceCell::new(),
            binaries: LruCache::new(MAX_BINARIES),
            perf_maps: LruCache::new(MAX_PERF_MAPS),
        }
    }

    pub fn build_id(&self, mapping: &Mapping) -> Option<Vec<u8>> {
        mapping.build_id.as_ref().or(self.hints.build_ids.get(&mapping.path)).cloned()
    }

    pub fn in_kernel(&self, addresses: &[u64]) -> Vec<Naming> {
        let kernel = self.kernel.get_or_init(|| {
            let RecordingHints { kernel, kallsyms, .. } = &self.hints;
            let kernel = RecordedKernel::find(&self.finder, kernel, kallsyms.as_deref());
            if kernel.is_none() {
                log::warn!("found no symbols of the recorded kernel; give --kallsyms or --vmlinux");
            }
            kernel
        });
        let name = |&address: &u64| kernel.as_ref()?.at(address)?.name();
        addresses.iter().map(name).map(Naming::from).collect()
    }

    /// A map has no times, so each address gets the last function that was there.
    fn in_perf_map(&mut self, path: &[u8], addresses: &[u64]) -> Vec<Naming> {
        let map = self.perf_maps.get_or_insert(path.into(), || {
            let Some(file) = open_for_recording(&self.finder, path) else {
                log::warn!(
                    "no names for generated code: {} is missing, or belongs to another user",
                    escape(path)
                );
                return None;
            };
            Some(CodeMap::read_whole(CodeMapFormat::PerfMap, file.into()))
        });
        let name = |&address: &u64| map.as_ref()?.name(address, u64::MAX);
        addresses.iter().map(|it| Naming { name: name(it), function: None }).collect()
    }

    pub fn in_file(&mut self, mapping: &Mapping, offsets: &[u64]) -> Vec<Naming> {
        if is_perf_map(&mapping.path) {
            return self.in_perf_map(&mapping.path, offsets);
        }
        let (path, build_id) = (&mapping.path, self.build_id(mapping));
        let binary = self.binaries.get_or_insert((path.clone(), build_id.clone()), || {
            let binary = self.finder.open(path, build_id.as_deref());
            binary.inspect_err(|error| log::warn!("no symbols for {}: {error}", escape(path))).ok()
        });
        let naming = |&offset: &u64| binary.as_ref()?.naming_at(offset);
        offsets.iter().map(|offset| naming(offset).unwrap_or_default()).collect()
    }
}
