//! A range of addresses that holds code, as /proc/PID/maps or a recording describes it.

use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub span: Range<u64>,
    /// In the file. For a recorded kernel, the address of the symbol that ends `path`.
    pub offset: u64,
    /// Empty for anonymous memory.
    pub path: Vec<u8>,
    /// Known for the files of running processes.
    pub inode: Option<Inode>,
    /// Known in some recordings.
    pub build_id: Option<Vec<u8>>,
}

/// Identifies a file only while something has it open or mapped, and says nothing of its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

impl Mapping {
    /// Where in the file `address` is.
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.span.start).wrapping_add(self.offset)
    }

    /// The executable mappings among the lines of `maps`.
    pub fn of_code(maps: &[u8]) -> impl Iterator<Item = Self> {
        Self::lines(maps).filter(|(_, is_code)| *is_code).map(|(mapping, _)| mapping)
    }

    pub(crate) fn all(maps: &[u8]) -> impl Iterator<Item = Self> {
        Self::lines(maps).map(|(mapping, _)| mapping)
    }

    fn lines(maps: &[u8]) -> impl Iterator<Item = (Self, bool)> {
        maps.split(|&byte| byte == b'\n').filter_map(Self::parse)
    }

    /// Also says whether the mapping is executable.
    fn parse(line: &[u8]) -> Option<(Self, bool)> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || str::from_utf8(fields.next()?).ok();
        let hex = |number: &str| u64::from_str_radix(number, 16).ok();
        let (start, end) = text()?.split_once('-')?;
        let span = hex(start)?..hex(end)?;
        let is_code = text()?.contains('x');
        let (offset, (major, minor)) = (hex(text()?)?, text()?.split_once(':')?);
        let device = libc::makedev(hex(major)? as u32, hex(minor)? as u32);
        let number = text()?.parse().ok()?;
        let inode = (number != 0).then_some(Inode { device, number });
        let path = fields.next().unwrap_or_default().trim_ascii_start().into();
        Some((Self { span, offset, path, inode, build_id: None }, is_code))
    }
}
