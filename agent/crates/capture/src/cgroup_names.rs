//! Cgroups' paths, from the kernel side's notices.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// Names of removed cgroups are kept for the records that still mention them, up to this much.
const REMOVED_BYTES: usize = 2 << 20;

/// The id and name of each directory, from the cgroup up to the root.
#[derive(Debug)]
pub(crate) struct Levels(Vec<(u32, Box<[u8]>)>);

impl Levels {
    /// Reads a notice after its first word. A level that was cut short is left out.
    pub fn parse(mut bytes: &[u8]) -> Self {
        let mut levels = Vec::new();
        while let Some((id, rest)) = bytes.split_first_chunk()
            && let Some(end) = rest.iter().position(|&byte| byte == 0)
        {
            levels.push((u32::from_ne_bytes(*id), rest[..end].into()));
            bytes = &rest[end + 1..];
        }
        Self(levels)
    }

    pub fn id(&self) -> Option<u32> {
        self.0.first().map(|&(id, _)| id)
    }

    /// `None` if the cgroup is so deep that the notice did not reach the root.
    fn path(&self) -> Option<Vec<u8>> {
        self.path_from(0)
    }

    /// The path of the ancestor so many levels up.
    fn path_from(&self, level: usize) -> Option<Vec<u8>> {
        let ((_, root), below) = self.0[level..].split_last()?;
        let names: Vec<&[u8]> = below.iter().rev().map(|(_, name)| &**name).collect();
        root.is_empty().then(|| [b"/", &*names.join(&b'/')].concat())
    }

    fn bytes(&self) -> usize {
        64 + self.0.iter().map(|(_, name)| 48 + name.len()).sum::<usize>()
    }
}

#[derive(Default)]
pub(crate) struct Names {
    by_id: FxHashMap<u32, Levels>,
    removed: VecDeque<(u32, usize)>,
    removed_bytes: usize,
}

impl Names {
    pub fn insert(&mut self, levels: Levels) {
        if let Some(id) = levels.id() {
            self.by_id.insert(id, levels);
        }
    }

    /// Renames a directory, in every path that passes through it.
    pub fn rename(&mut self, renamed: &Levels) {
        let Some((id, name)) = renamed.0.first() else { return };
        let levels = self.by_id.values_mut().flat_map(|levels| &mut levels.0);
        levels.filter(|level| level.0 == *id).for_each(|level| level.1 = name.clone());
    }

    pub fn retire(&mut self, id: u32) {
        let bytes = self.by_id.get(&id).map_or(0, Levels::bytes);
        self.removed.push_back((id, bytes));
        self.removed_bytes += bytes;
        while self.removed_bytes > REMOVED_BYTES
            && let Some((oldest, bytes)) = self.removed.pop_front()
        {
            self.by_id.remove(&oldest);
            self.removed_bytes -= bytes;
        }
    }

    pub fn paths(&self) -> Vec<Vec<u8>> {
        self.by_id.values().filter_map(Levels::path).collect()
    }

    pub fn path(&self, id: u32) -> Option<Vec<u8>> {
        if let Some(levels) = self.by_id.get(&id) {
            return levels.path();
        }
        // A cgroup with no tasks of its own is known only as an ancestor.
        if id == 0 {
            return None;
        }
        self.by_id
            .values()
            .find_map(|levels| levels.path_from(levels.0.iter().position(|level| level.0 == id)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn notice(levels: &[(u32, &str)]) -> Vec<u8> {
        let level = |&(id, name): &(u32, &str)| [&id.to_ne_bytes(), name.as_bytes(), &[0]].concat();
        levels.iter().flat_map(level).collect()
    }

    #[test]
    fn a_rename_reaches_descendants() {
        let mut names = Names::default();
        names.insert(Levels::parse(&notice(&[(1, "")])));
        names.insert(Levels::parse(&notice(&[(9, "leaf"), (5, "old"), (1, "")])));
        names.rename(&Levels::parse(&notice(&[(5, "new")])));
        assert_eq!(names.path(1).unwrap(), b"/");
        assert_eq!(names.path(9).unwrap(), b"/new/leaf");
        assert_eq!(names.path(5).unwrap(), b"/new");
    }

    #[test]
    fn a_notice_cut_anywhere_gives_no_path() {
        let whole = notice(&[(9, "leaf"), (5, "mid"), (1, "")]);
        for length in 0..whole.len() {
            assert_eq!(Levels::parse(&whole[..length]).path(), None);
        }
    }

    #[test]
    fn only_the_newest_removed_names_are_kept() {
        let mut names = Names::default();
        for id in 2..100_000 {
            names.insert(Levels::parse(&notice(&[(id, "job"), (1, "")])));
            names.retire(id);
        }
        assert!(names.by_id.len() < 20_000);
        assert_eq!(names.path(99_999).unwrap(), b"/job");
    }
}
