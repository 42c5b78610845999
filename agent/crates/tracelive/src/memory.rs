//! How much more memory this process's cgroup allows it.

use std::fs;
use std::path::{Path, PathBuf};

/// The files with a cgroup's limit and usage, and the prefix of the totals in its `memory.stat`.
const V2: [&str; 3] = ["memory.max", "memory.current", ""];
const V1: [&str; 3] = ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_"];

/// `None` if no limit can be seen.
pub(crate) fn headroom() -> Option<u64> {
    headroom_in("/sys/fs/cgroup".as_ref(), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

fn headroom_in(root: &Path, memberships: &str) -> Option<u64> {
    let of_hierarchy = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let (root, files): (PathBuf, _) = match controllers {
            "" => (root.into(), V2),
            "memory" => (root.join("memory"), V1),
            _ => return None,
        };
        Path::new(path).ancestors().filter_map(|path| of_cgroup(&root.join(path), files)).min()
    };
    memberships.lines().filter_map(of_hierarchy).min()
}

fn of_cgroup(folder: &Path, [limit, usage, prefix]: [&str; 3]) -> Option<u64> {
    let read = |file| fs::read_to_string(folder.join(file)).ok();
    let number = |file| read(file)?.trim().parse::<u64>().ok();
    let (limit, usage, stat) = (number(limit)?, number(usage)?, read("memory.stat")?);
    // The kernel drops cached files before it kills.
    let cached =
        stat.lines().filter_map(|line| match line.strip_prefix(prefix)?.split_once(' ')? {
            ("active_file" | "inactive_file", bytes) => bytes.parse::<u64>().ok(),
            _ => None,
        });
    Some(limit.saturating_sub(usage.saturating_sub(cached.sum())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_ancestor_counts_and_cached_files_do_not() {
        let root = tempfile::tempdir().unwrap();
        for (path, limit) in [("pod", "100"), ("pod/agent", "max")] {
            let folder = root.path().join(path);
            fs::create_dir(&folder).unwrap();
            let stat = "anon 40\nactive_file 20\ninactive_file 10\n";
            for (file, text) in [(V2[0], limit), (V2[1], "70\n"), ("memory.stat", stat)] {
                fs::write(folder.join(file), text).unwrap();
            }
        }
        assert_eq!(headroom_in(root.path(), "1:cpu:/x\n0::/pod/agent\n"), Some(60));
        assert_eq!(headroom_in(root.path(), "0::/other\n"), None);
    }
}
