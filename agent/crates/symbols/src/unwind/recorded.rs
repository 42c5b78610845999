//! The code of a recording's processes.

use std::cell::RefCell;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use rustc_hash::FxHashMap;

use super::{AddressSpace, CodeFile, Jit};
use crate::finder::Finder;
use crate::mapping::Mapping;
use crate::mapping_history::MappingHistory;

const MAX_FILES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

type PathAndBuildId = (Vec<u8>, Option<Vec<u8>>);

pub struct RecordedCode {
    finder: Finder,
    /// By path, for the mappings that have no build id of their own.
    build_ids: FxHashMap<Vec<u8>, Vec<u8>>,
    files: RefCell<LruCache<PathAndBuildId, Option<Arc<CodeFile>>>>,
}

struct Space<'a> {
    code: &'a RecordedCode,
    /// Newest first.
    mappings: Vec<&'a Mapping>,
}

impl RecordedCode {
    pub fn new(finder: Finder, build_ids: FxHashMap<Vec<u8>, Vec<u8>>) -> Self {
        Self { finder, build_ids, files: LruCache::new(MAX_FILES).into() }
    }

    pub fn space<'a>(
        &'a self,
        history: &'a MappingHistory,
        pid: u32,
        time: u64,
    ) -> impl AddressSpace {
        Space { code: self, mappings: history.mappings(pid, time).collect() }
    }
}

impl AddressSpace for Space<'_> {
    fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        self.mappings.iter().copied().find(|mapping| mapping.span.contains(&address))
    }

    fn file(&self, mapping: &Mapping) -> Option<Arc<CodeFile>> {
        let RecordedCode { finder, build_ids, files } = self.code;
        let build_id = mapping.build_id.as_ref().or(build_ids.get(&mapping.path));
        let open = || {
            let binary = finder.open(&mapping.path, build_id.map(Vec::as_slice)).ok()?;
            Some(CodeFile::of_binary(&binary).into())
        };
        files.borrow_mut().get_or_insert((mapping.path.clone(), build_id.cloned()), open).clone()
    }

    /// A recording does not say how Java was started.
    fn jit(&self) -> Option<Jit> {
        Jit::of(self.mappings.iter().copied(), Vec::new)
    }
}
