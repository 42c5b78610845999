//! The kernel's code and symbols.
//!
//! The kernel patches itself as it boots, so a copy of its memory is better than its vmlinux.

use std::borrow::Cow;
use std::fs;
use std::path::PathBuf;
use std::sync::OnceLock;

use object::Endianness;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::NoteIterator;

use crate::binary::is_same_build;
use crate::finder::first_of;
use crate::kcore::Kcore;
use crate::{Binary, Finder, Symbol, Symbols, hex};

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
        let is_local = hints.vmlinux.is_none() && !self.caches.is_empty();
        (hints.kcore_dir.as_ref().and_then(copy))
            .or_else(|| is_local.then(cached)?)
            .or_else(|| Kernel::running(build_id.filter(|_| is_local)?).filter(is_same_boot))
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
        let can_be_trusted = build_id.is_some() || self.has_symfs();
        let usual = usual.iter().filter(|_| can_be_trusted).map(|path| self.rooted(path));
        let places = hints.vmlinux.iter().cloned().chain(usual).chain(self.cached(build_id, "elf"));
        let binary = first_of(&places.collect::<Vec<_>>(), build_id).ok()?;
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
        let (notes, endian) = (fs::read("/sys/kernel/notes").ok()?, Endianness::default());
        let notes = NoteIterator::<FileHeader64<Endianness>>::new(endian, 4, &notes).ok()?;
        let mut notes = notes.map_while(Result::ok);
        let note =
            notes.find(|it| it.name() == ELF_NOTE_GNU && it.n_type(endian) == NT_GNU_BUILD_ID)?;
        Some(note.desc().to_vec())
    }

    /// The running kernel, if it is this build. Without privilege it has symbols at most.
    pub(crate) fn running(build_id: &[u8]) -> Option<Self> {
        let memory =
            || Kcore::open("/proc/kcore".as_ref()).map_or(Memory::Missing, Memory::Running);
        is_same_build(&Self::running_build_id()?, build_id)
            .then(|| Self::new(memory(), Some("/proc/kallsyms".into())))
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
        let text = || {
            self.kallsyms.as_ref().filter(|path| path.is_file()).and_then(|it| fs::read(it).ok())
        };
        (self.symbols.get_or_init(|| Symbols::from_kallsyms(text().unwrap_or_default())), 0)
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
