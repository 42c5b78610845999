//! The code in /proc/PID/maps.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub span: Range<u64>,
    pub offset: u64,
    /// Its device and inode. The inode is 0 where there is no file.
    pub file: (u64, u64),
    /// Empty for anonymous memory.
    pub path: Vec<u8>,
}

impl Mapping {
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
        let span = Some(hex(start)?..hex(end)?).filter(|span| !span.is_empty())?;
        let is_code = text()?.contains('x');
        let (offset, (major, minor)) = (hex(text()?)?, text()?.split_once(':')?);
        let file = (hex(major)? << 32 | hex(minor)?, text()?.parse().ok()?);
        let path = fields.next().unwrap_or_default().trim_ascii_start().into();
        Some((Self { span, offset, file, path }, is_code))
    }
}
