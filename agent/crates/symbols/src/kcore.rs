//! /proc/kcore cannot be mapped, so its headers are read once and its code as it is needed.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::Endianness;
use object::elf::FileHeader64;

use crate::sections::Segment;

pub(crate) struct Kcore(File, Vec<Segment>);

impl Kcore {
    pub fn open(path: &Path) -> Option<Self> {
        let (file, mut headers) = (File::open(path).ok()?, Vec::new());
        (&file).take(64 << 10).read_to_end(&mut headers).ok()?;
        Some(Self(file, Segment::all::<FileHeader64<Endianness>>(&headers[..])?))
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
