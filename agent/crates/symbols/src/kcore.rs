//! /proc/kcore cannot be mapped, so its headers are read once and its code as it is needed.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::Endianness;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};

use crate::binary::Segment;

pub(crate) struct Kcore(File, Vec<Segment>);

impl Kcore {
    pub fn open(path: &Path) -> Option<Self> {
        let (file, mut headers) = (File::open(path).ok()?, Vec::new());
        (&file).take(64 << 10).read_to_end(&mut headers).ok()?;
        let header = FileHeader64::<Endianness>::parse(&headers[..]).ok()?;
        let endian = header.endian().ok()?;
        let loaded = header.program_headers(endian, &headers[..]).ok()?.iter();
        let segments = loaded.filter(|it| it.p_type(endian) == PT_LOAD).map(|it| Segment {
            address: it.p_vaddr(endian),
            offset: it.p_offset(endian),
            len: it.p_filesz(endian),
        });
        Some(Self(file, segments.collect()))
    }

    /// Up to `limit` bytes from `address` on, within its segment.
    pub fn read(&self, address: u64, limit: usize) -> Vec<u8> {
        let read = |segment: &Segment| {
            let offset = segment.offset_of(address)?;
            let rest = segment.len - (address - segment.address);
            let mut code = vec![0; rest.min(limit as u64) as usize];
            let len = self.0.read_at(&mut code, offset).ok()?;
            code.truncate(len);
            Some(code)
        };
        self.1.iter().find_map(read).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::{Finder, Kernel, KernelHints};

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
