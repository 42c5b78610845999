//! The names of kernel functions alone. Unlike code, they can come from any boot of the same build.

use std::path::{Path, PathBuf};

use crate::{Finder, Kernel, KernelHints, Symbol};

pub struct KernelNames {
    kernel: Kernel,
    /// How much higher the recorded kernel was loaded than this one.
    shift: u64,
    /// Modules move apart from the kernel, so with a shift only its own code is named.
    end: u64,
}

impl Finder {
    /// `kallsyms` is a copy of /proc/kallsyms that the user vouches for.
    pub fn kernel_names(
        &self,
        hints: &KernelHints,
        kallsyms: Option<&Path>,
    ) -> Option<KernelNames> {
        let of_file = |path: PathBuf| KernelNames::new(Kernel::from_kallsyms(path), hints);
        if let Some(path) = kallsyms {
            return of_file(path.to_owned());
        }
        let build_id = hints.build_id.as_deref();
        KernelNames::new(self.kernel(hints), hints)
            .or_else(|| self.cached(build_id, "kallsyms").into_iter().find_map(of_file))
            .or_else(|| KernelNames::new(Kernel::running(build_id?)?, hints))
            // Under a symfs this is a copy. Otherwise only the same address shows the same kernel.
            .or_else(|| {
                let names = of_file(self.rooted("/proc/kallsyms"))?;
                let is_same = build_id.is_none() && hints.anchor.is_some() && names.shift == 0;
                (self.has_symfs() || is_same).then_some(names)
            })
    }
}

impl KernelNames {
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
        self.kernel.symbol_at(Some(address.wrapping_sub(self.shift)).filter(|at| *at < self.end)?)
    }
}
