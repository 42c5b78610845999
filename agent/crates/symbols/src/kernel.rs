//! The kernel's code and symbols.
//!
//! The kernel patches itself as it boots, so a copy of its memory is better than its vmlinux.

use std::borrow::Cow;
use std::fs;
use std::io::BufReader;
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::binary::Binary;
use crate::build_id::{self, hex, is_same_build};
use crate::file::open_regular;
use crate::finder::{Finder, first_of};
use crate::kcore::Kcore;
use crate::mapping::Mapping;
use crate::symbol::Symbol;
use crate::table::Symbols;

/// What a recording says of its kernel.
#[derive(Clone, Debug, Default)]
pub struct KernelHints {
    pub build_id: Option<Vec<u8>>,
    pub release: Option<String>,
    /// A symbol, and where it was. That shows how far the kernel had been moved at boot.
    pub anchor: Option<(Vec<u8>, u64)>,
    /// The `kcore_dir` of `perf record --kcore`.
    pub kcore_dir: Option<PathBuf>,
    pub vmlinux: Option<PathBuf>,
}

impl KernelHints {
    /// What perf calls the kernel's own code. A mapping record adds the name of a symbol.
    pub const PATH: &[u8] = b"[kernel.kallsyms]";

    /// Takes what a mapping record says, if it is that of the kernel's own code.
    pub fn add_mapping(&mut self, mapping: &Mapping) {
        let Some(symbol) = mapping.path.strip_prefix(Self::PATH) else { return };
        self.anchor = (!symbol.is_empty()).then(|| (symbol.to_vec(), mapping.offset));
        if mapping.build_id.is_some() {
            self.build_id.clone_from(&mapping.build_id);
        }
    }
}

enum Memory {
    Missing,
    Copied(Binary),
    Running(Kcore),
    /// And what to add to its addresses.
    Vmlinux(Binary, u64),
}

pub struct Kernel {
    memory: Memory,
    kallsyms: Option<PathBuf>,
    symbols: OnceLock<Symbols>,
}

impl Finder {
    pub fn kernel(&self, hints: &KernelHints) -> Kernel {
        let build_id = hints.build_id.as_deref();
        let copy = |folder: &PathBuf| {
            let memory = Memory::Copied(Binary::open(&folder.join("kcore")).ok()?);
            Some(Kernel::new(memory, Some(folder.join("kallsyms"))))
        };
        let is_same_boot = |kernel: &Kernel| {
            let anchor = hints.anchor.as_ref();
            anchor.is_some_and(|(name, address)| kernel.address_of(name) == Some(*address))
        };
        let cached = || {
            let of_build = self.caches.iter().filter_map(|cache| {
                fs::read_dir(cache.join("[kernel.kcore]").join(hex(build_id?))).ok()
            });
            let mut folders: Vec<_> = of_build.flatten().flatten().map(|it| it.path()).collect();
            folders.sort();
            folders.iter().rev().filter_map(copy).find(is_same_boot)
        };
        let symbols_only = || {
            let kallsyms = self.cached(build_id, "kallsyms").into_iter();
            kallsyms.map(|path| Kernel::new(Memory::Missing, Some(path))).find(is_same_boot)
        };
        let local = || {
            if hints.vmlinux.is_some() || self.caches.is_empty() {
                return None;
            }
            cached().or_else(|| Kernel::running(build_id?).filter(is_same_boot))
        };
        (hints.kcore_dir.as_ref().and_then(copy))
            .or_else(local)
            .or_else(|| self.vmlinux(hints))
            .or_else(symbols_only)
            .unwrap_or_else(|| Kernel::new(Memory::Missing, None))
    }

    fn vmlinux(&self, hints: &KernelHints) -> Option<Kernel> {
        let (build_id, release) =
            (hints.build_id.as_deref(), hints.release.as_deref().unwrap_or(""));
        let usual = [
            "vmlinux".into(),
            "[kernel.kallsyms]".into(),
            format!("boot/vmlinux-{release}"),
            format!("usr/lib/debug/boot/vmlinux-{release}"),
            format!("usr/lib/debug/lib/modules/{release}/vmlinux"),
            format!("lib/modules/{release}/build/vmlinux"),
        ];
        let mut places = Vec::from_iter(hints.vmlinux.clone());
        let can_be_trusted = build_id.is_some() || self.symfs().is_some();
        if can_be_trusted {
            places.extend(usual.iter().map(|path| self.rooted(path)));
        }
        places.extend(self.cached(build_id, "elf"));
        let binary = first_of(&places, build_id).ok()?;
        let shift = hints.anchor.as_ref().and_then(|(name, address)| {
            Some(address.wrapping_sub(binary.symbols().address_of(name)?))
        });
        Some(Kernel::new(Memory::Vmlinux(binary, shift.unwrap_or(0)), None))
    }
}

impl Kernel {
    fn new(memory: Memory, kallsyms: Option<PathBuf>) -> Self {
        Self { memory, kallsyms, symbols: OnceLock::new() }
    }

    pub(crate) fn from_kallsyms(path: PathBuf) -> Self {
        Self::new(Memory::Missing, Some(path))
    }

    pub fn running_build_id() -> Option<Vec<u8>> {
        build_id::of_running_kernel()
    }

    /// The running kernel, if it is this build. Without privilege it has symbols at most.
    pub(crate) fn running(build_id: &[u8]) -> Option<Self> {
        if !is_same_build(&Self::running_build_id()?, build_id) {
            return None;
        }
        let memory = Kcore::open("/proc/kcore".as_ref()).map_or(Memory::Missing, Memory::Running);
        Some(Self::new(memory, Some("/proc/kallsyms".into())))
    }

    /// Whether the code is as it ran, modules and generated code included.
    pub fn is_memory(&self) -> bool {
        matches!(self.memory, Memory::Copied(_) | Memory::Running(..))
    }

    pub fn has_code(&self) -> bool {
        !matches!(self.memory, Memory::Missing)
    }

    /// Up to `limit` bytes from `address` on.
    pub fn read(&self, address: u64, limit: usize) -> Cow<'_, [u8]> {
        let code = match &self.memory {
            Memory::Missing => &[],
            Memory::Copied(copy) => copy.at_address(address),
            Memory::Vmlinux(vmlinux, shift) => vmlinux.at_address(address.wrapping_sub(*shift)),
            Memory::Running(kcore) => return Cow::Owned(kcore.read(address, limit)),
        };
        Cow::Borrowed(&code[..code.len().min(limit)])
    }

    /// The table, and what to add to its addresses.
    fn symbols(&self) -> (&Symbols, u64) {
        if let Memory::Vmlinux(vmlinux, shift) = &self.memory {
            return (vmlinux.symbols(), *shift);
        }
        let read = || {
            let file = self.kallsyms.as_deref().and_then(open_regular);
            file.map(|file| Symbols::from_kallsyms(BufReader::new(file))).unwrap_or_default()
        };
        (self.symbols.get_or_init(read), 0)
    }

    pub fn symbol_at(&self, address: u64) -> Option<Symbol<'_>> {
        let (symbols, shift) = self.symbols();
        let symbol = symbols.at(address.wrapping_sub(shift))?;
        let [start, end, entry] =
            [symbol.start, symbol.end, symbol.entry].map(|it| it.wrapping_add(shift));
        Some(Symbol { start, end, entry, ..symbol })
    }

    pub fn address_of(&self, name: &[u8]) -> Option<u64> {
        let (symbols, shift) = self.symbols();
        Some(symbols.address_of(name)?.wrapping_add(shift))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use object::elf::PT_LOAD;

    use super::*;

    const TEXT: u64 = 0xffff_ffff_8100_0000;
    const MODULE: u64 = 0xffff_ffff_c000_0000;

    /// A core file with four bytes of `fill` at `TEXT`, and `module` at `MODULE`, and its symbols.
    fn write_copy(folder: &Path, fill: u8, shift: u64) {
        let mut words = vec![0x0001_0102_464c_457f, 0, 1 << 32 | 62 << 16 | 4, 0, 64, 0];
        words.extend([56 << 48 | 64 << 32, 2]);
        for (address, offset, len) in [(TEXT + shift, 176, 4), (MODULE, 180, 6)] {
            words.extend([5 << 32 | u64::from(PT_LOAD), offset, address, 0, len, len, 1]);
        }
        let headers = Vec::from_iter(words.into_iter().flat_map(u64::to_le_bytes));
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join("kcore"), [&headers[..], &[fill; 4], b"module"].concat()).unwrap();
        let symbols = format!("{:x} T _stext\n{MODULE:x} t probe\t[driver]\n", TEXT + shift);
        fs::write(folder.join("kallsyms"), symbols).unwrap();
    }

    fn name(kernel: &Kernel, address: u64) -> Option<String> {
        kernel.symbol_at(address)?.name()
    }

    #[test]
    fn a_read_ends_with_its_segment() {
        let folder = tempfile::tempdir().unwrap();
        write_copy(folder.path(), 7, 0);
        let kcore = Kcore::open(&folder.path().join("kcore")).unwrap();
        let reads = [(TEXT + 1, 64), (MODULE + 1, 2), (TEXT + 4, 64)];
        assert_eq!(reads.map(|(at, limit)| kcore.read(at, limit)), [&[7; 3][..], b"od", b""]);
        assert!(Kcore::open(&folder.path().join("kallsyms")).is_none());
    }

    #[test]
    fn a_recording_s_own_copy_has_the_kernel_and_its_modules() {
        let folder = tempfile::tempdir().unwrap();
        let hints = KernelHints { kcore_dir: Some(folder.path().into()), ..KernelHints::default() };
        let find = || Finder::confined(folder.path()).kernel(&hints);
        assert!(!find().has_code());
        write_copy(folder.path(), 7, 0);
        let kernel = find();
        assert!(kernel.is_memory());
        assert_eq!([kernel.read(TEXT, 64), kernel.read(MODULE, 3)], [&[7; 4][..], b"mod"]);
        assert_eq!(name(&kernel, MODULE + 2).as_deref(), Some("probe"));
    }

    #[test]
    fn of_the_copies_in_perf_s_cache_only_that_of_the_same_boot_is_taken() {
        let symfs = tempfile::tempdir().unwrap();
        for (date, fill, shift) in [("01", 1, 0x1000), ("02", 2, 0x1000), ("03", 3, 0x2000)] {
            write_copy(&symfs.path().join(".debug/[kernel.kcore]/abcd").join(date), fill, shift);
        }
        let code = |build_id: [u8; 2], shift| {
            let (build_id, anchor) =
                (Some(build_id.into()), Some((b"_stext".into(), TEXT + shift)));
            let hints = KernelHints { build_id, anchor, ..KernelHints::default() };
            let kernel = Finder::new(Some(symfs.path())).kernel(&hints);
            kernel.has_code().then(|| kernel.read(TEXT + shift, 1).to_vec())
        };
        assert_eq!(code([0xab, 0xcd], 0x1000), Some(vec![2]));
        assert_eq!(code([0xab, 0xcd], 0x2000), Some(vec![3]));
        assert_eq!([code([0xab, 0xcd], 0), code([0xab, 0xce], 0x1000)], [None, None]);
    }
}
