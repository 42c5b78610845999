//! The attributes that perf events are opened with.

use runlag_perfdata::constants::PERF_TYPE_SOFTWARE;
use runlag_perfdata::{Attr, AttrFlags};

const DUMMY: u64 = 9;

/// An event that starts disabled, and whose records all have the same trailer.
pub(crate) fn attr(name: &str, pmu: u32, config: u64) -> Attr {
    let attr = Attr::new(name, pmu, config, Vec::new());
    Attr { flags: attr.flags | AttrFlags::DISABLED, ..attr }
}

pub(crate) fn dummy_attr() -> Attr {
    attr("dummy", PERF_TYPE_SOFTWARE, DUMMY)
}

/// The event that reports tasks, mappings and switches. It stays on while tracing pauses.
pub(crate) fn sideband_attr(traces_kernel: bool) -> Attr {
    use AttrFlags as F;
    let mut attr = dummy_attr();
    attr.flags |= F::MMAP | F::MMAP2 | F::BUILD_ID | F::COMM | F::COMM_EXEC | F::TASK;
    attr.flags |= F::CONTEXT_SWITCH;
    attr.flags.set(F::TEXT_POKE | F::KSYMBOL, traces_kernel);
    attr
}
