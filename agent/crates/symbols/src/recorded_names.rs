//! Names the code in a recording, from the files that a [`Finder`] finds for it.

use std::cell::OnceCell;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use lru::LruCache;
use runlag_text::escape;
use rustc_hash::FxHashMap;

use crate::binary::Binary;
use crate::finder::Finder;
use crate::kernel::KernelHints;
use crate::live_names::Name;
use crate::mapping::Mapping;
use crate::recorded_kernel::RecordedKernel;

const MAX_BINARIES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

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
}

impl RecordedNames {
    pub fn new(finder: Finder, hints: RecordingHints) -> Self {
        Self { finder, hints, kernel: OnceCell::new(), binaries: LruCache::new(MAX_BINARIES) }
    }

    pub fn build_id(&self, mapping: &Mapping) -> Option<Vec<u8>> {
        mapping.build_id.as_ref().or(self.hints.build_ids.get(&mapping.path)).cloned()
    }

    pub fn in_kernel(&self, addresses: &[u64]) -> Vec<Name> {
        let kernel = self.kernel.get_or_init(|| {
            let RecordingHints { kernel, kallsyms, .. } = &self.hints;
            let kernel = RecordedKernel::find(&self.finder, kernel, kallsyms.as_deref());
            if kernel.is_none() {
                log::warn!("found no symbols of the recorded kernel; give --kallsyms or --vmlinux");
            }
            kernel
        });
        let name = |&address: &u64| kernel.as_ref()?.at(address)?.name().map(Arc::from);
        addresses.iter().map(name).collect()
    }

    pub fn in_file(&mut self, mapping: &Mapping, offsets: &[u64]) -> Vec<Name> {
        let (path, build_id) = (&mapping.path, self.build_id(mapping));
        let binary = self.binaries.get_or_insert((path.clone(), build_id.clone()), || {
            let binary = self.finder.open(path, build_id.as_deref());
            binary.inspect_err(|error| log::warn!("no symbols for {}: {error}", escape(path))).ok()
        });
        let name = |&offset: &u64| binary.as_ref()?.name_at_offset(offset).map(Arc::from);
        offsets.iter().map(name).collect()
    }
}
