//! Events take descriptors for each CPU or thread, which soon exceeds the usual soft limit.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit on open files to the hard limit if it can, and gives the hard limit.
pub fn raise_descriptor_limit() -> Option<u64> {
    let max = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: max, maximum: max });
    max
}
