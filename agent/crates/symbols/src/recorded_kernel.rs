//! The names of kernel functions alone. Unlike code, they can come from any boot of the same build.

use std::path::{Path, PathBuf};

use crate::finder::Finder;
use crate::kernel::{Kernel, KernelHints};
use crate::symbol::Symbol;

pub(crate) struct RecordedKernel {
    kernel: Kernel,
    /// How much higher the recorded kernel was loaded than this one.
    shift: u64,
    /// Modules move apart from the kernel, so with a shift only its own code is named.
    end: u64,
}

impl RecordedKernel {
    /// `kallsyms` is a copy of /proc/kallsyms that the user vouches for.
    pub fn find(finder: &Finder, hints: &KernelHints, kallsyms: Option<&Path>) -> Option<Self> {
        let of_file = |path: PathBuf| Self::new(Kernel::from_kallsyms(path), hints);
        if let Some(path) = kallsyms {
            return of_file(path.to_owned());
        }
        let build_id = hints.build_id.as_deref();
        Self::new(finder.kernel(hints), hints)
            .or_else(|| finder.cached(build_id, "kallsyms").into_iter().find_map(of_file))
            .or_else(|| Self::new(Kernel::running(build_id?)?, hints))
            // Under a symfs this is a copy. Otherwise only the same address shows the same kernel.
            .or_else(|| {
                let names = of_file(finder.rooted("/proc/kallsyms"))?;
                let is_same = build_id.is_none() && hints.anchor.is_some() && names.shift == 0;
                (finder.symfs().is_some() || is_same).then_some(names)
            })
    }

    /// `None` if the kernel has no symbols.
    fn new(kernel: Kernel, hints: &KernelHints) -> Option<Self> {
        let end = kernel
            .address_of(b"_etext")
            .or_else(|| kernel.address_of(b"schedule").map(|_| u64::MAX))?;
        let anchor = hints.anchor.as_ref().filter(|(_, address)| *address != 0);
        let shift = anchor.and_then(|(name, at)| Some(at.wrapping_sub(kernel.address_of(name)?)));
        let shift = shift.unwrap_or(0);
        Some(Self { kernel, shift, end: if shift == 0 { u64::MAX } else { end } })
    }

    pub fn at(&self, address: u64) -> Option<Symbol<'_>> {
        let address = address.wrapping_sub(self.shift);
        if address < self.end { self.kernel.symbol_at(address) } else { None }
    }
}
