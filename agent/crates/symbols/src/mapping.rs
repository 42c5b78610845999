//! A range of addresses that holds code, as /proc/PID/maps or a recording describes it.

use std::io::{self, BufRead};
use std::ops::Range;

/// A process can have 65,000 mappings, each with a long path. Code past these limits is unknown.
const MAX_FILE_MAPPING_BYTES: usize = 1 << 20;
const MAX_ANONYMOUS_MAPPINGS: usize = 1024;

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

    /// Whether a runtime has made the code, which is then in no file.
    pub fn is_generated(&self) -> bool {
        is_generated(&self.path)
    }

    pub(crate) fn file_name(&self) -> &[u8] {
        let path = self.path.strip_suffix(b" (deleted)").unwrap_or(&self.path);
        path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
    }

    /// Puts it among mappings that are in order of address, in place of whatever it covers.
    pub fn add_to(self, mappings: &mut Vec<Self>) {
        let first = mappings.partition_point(|old| old.span.end <= self.span.start);
        let end = mappings.partition_point(|old| old.span.start < self.span.end).max(first);
        let part = |old: &Self, span: Range<u64>| {
            let offset = if old.inode.is_some() { old.offset_of(span.start) } else { 0 };
            (!span.is_empty()).then(|| Self { span, offset, ..old.clone() })
        };
        let covered = &mappings[first..end];
        let before = covered.first().and_then(|old| part(old, old.span.start..self.span.start));
        let after = covered.last().and_then(|old| part(old, self.span.end..old.span.end));
        mappings.splice(first..end, [before, Some(self), after].into_iter().flatten());
    }

    /// The executable mappings among the lines of `maps`.
    pub fn of_code(maps: &[u8]) -> impl Iterator<Item = Self> {
        Self::lines(maps).filter(|(_, is_code)| *is_code).map(|(mapping, _)| mapping)
    }

    /// The same in bounded memory.
    pub(crate) fn read_code(maps: impl BufRead) -> io::Result<Vec<Self>> {
        let (mut mappings, mut file_bytes, mut anonymous) = (Vec::new(), 0, 0);
        for line in maps.split(b'\n') {
            let Some((mapping, true)) = Self::parse(&line?) else { continue };
            let has_room = if mapping.path.is_empty() {
                anonymous += 1;
                anonymous <= MAX_ANONYMOUS_MAPPINGS
            } else {
                file_bytes += mapping.heap_bytes();
                file_bytes <= MAX_FILE_MAPPING_BYTES
            };
            if has_room {
                mappings.push(mapping);
            }
        }
        Ok(mappings)
    }

    /// Roughly the memory that it takes in a list.
    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.path.len()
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

pub(crate) fn is_generated(path: &[u8]) -> bool {
    let prefixes =
        ["//anon", "[anon", "[heap]", "/anon_hugepage", "/dev/zero", "/memfd:doublemapper"];
    path.is_empty() || prefixes.iter().any(|prefix| path.starts_with(prefix.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_mapping_leaves_the_ends_of_those_that_it_covers() {
        let inode = Some(Inode { device: 1, number: 2 });
        let file = |span, offset| Mapping { span, offset, inode, ..Mapping::default() };
        let mut mappings = vec![file(10..30, 0), file(30..40, 100), file(50..70, 200)];
        file(20..60, 7).add_to(&mut mappings);
        assert_eq!(mappings, [file(10..20, 0), file(20..60, 7), file(60..70, 210)]);
    }

    #[test]
    fn a_flood_of_generated_code_does_not_crowd_out_the_libraries() {
        let maps = "1000-2000 r-xp 00000000 00:00 0 \n".repeat(60_000)
            + "3000-4000 r-xp 00001000 fe:01 7    /lib/libc.so.6\n";
        let mappings = Mapping::read_code(maps.as_bytes()).unwrap();
        assert_eq!(mappings.len(), MAX_ANONYMOUS_MAPPINGS + 1);
        assert_eq!(mappings.last().unwrap().path, b"/lib/libc.so.6");
    }
}
