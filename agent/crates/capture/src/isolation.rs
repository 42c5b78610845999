//! The CPUs that their owners have set aside to run without interruption.

use std::fs;

/// `isolcpus=`, `nohz_full=`, and isolated cpuset partitions, which can change at any time.
const LISTS: [&str; 3] = [
    "/sys/devices/system/cpu/isolated",
    "/sys/devices/system/cpu/nohz_full",
    "/sys/fs/cgroup/cpuset.cpus.isolated",
];

pub struct IsolatedCpus(Vec<String>);

impl IsolatedCpus {
    pub fn read() -> Self {
        Self(LISTS.iter().filter_map(|path| fs::read_to_string(path).ok()).collect())
    }

    pub fn contains(&self, cpu: u32) -> bool {
        self.0.iter().any(|list| list_contains(list, cpu))
    }
}

/// `list` is like `1,4-7`. Where `nohz_full` is not set, some kernels write `(null)`.
fn list_contains(list: &str, cpu: u32) -> bool {
    list.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        matches!((first.parse(), last.parse()), (Ok(first), Ok(last)) if (first..=last).contains(&cpu))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_have_single_cpus_ranges_or_nothing() {
        let cpus = |list| Vec::from_iter((0..12).filter(|&cpu| list_contains(list, cpu)));
        assert_eq!(cpus("1,4-6,10\n"), [1, 4, 5, 6, 10]);
        assert!(cpus("\n").is_empty() && cpus("   (null)\n").is_empty());
    }
}
