//! What a process that does nothing but decode can do to start faster.

use crate::{Isa, scan};

/// Has glibc grow its heaps in large steps, and keep what is freed. It would otherwise change the
/// process's mappings for every few pages, and each change stalls the other threads' page faults.
///
/// Call this before starting any thread.
pub fn keep_heaps() {
    #[cfg(target_env = "gnu")]
    for setting in [libc::M_TOP_PAD, libc::M_MMAP_THRESHOLD] {
        #[expect(unsafe_code)]
        // SAFETY: it takes only numbers, and these settings change no memory that is in use.
        unsafe {
            libc::mallopt(setting, 16 << 20)
        };
    }
}

/// Builds the x86 classifier's tables. That takes over a millisecond, for which every decoding
/// thread would otherwise wait.
pub fn warm_up() {
    scan(Isa::X86_64.into(), 0, &[], |_| false);
}
