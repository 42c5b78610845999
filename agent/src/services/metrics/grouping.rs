//! Decides which label a cgroup is counted under.

use runlag_host::CgroupLevel;
use wildmatch::WildMatch;

pub struct Grouping {
    level: CgroupLevel,
    include: Vec<WildMatch>,
    exclude: Vec<WildMatch>,
}

impl Grouping {
    pub fn new(level: CgroupLevel, include: &[String], exclude: &[String]) -> Self {
        let compile =
            |patterns: &[String]| patterns.iter().map(|text| WildMatch::new(text)).collect();
        Self { level, include: compile(include), exclude: compile(exclude) }
    }

    /// `None` if the patterns deny this cgroup series of its own.
    pub fn label(&self, path: &[u8]) -> Option<String> {
        let label = self.level.group(path);
        let matches =
            |patterns: &[WildMatch]| patterns.iter().any(|pattern| pattern.matches(&label));
        ((self.include.is_empty() || matches(&self.include)) && !matches(&self.exclude))
            .then_some(label)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(level: CgroupLevel, path: &str) -> String {
        Grouping::new(level, &[], &[]).label(path.as_bytes()).unwrap()
    }

    #[test]
    fn pods_are_found_under_both_drivers() {
        for pod in [
            "/kubepods/burstable/pod0a1b2c3d-1111-2222-3333-444455556666",
            "/kubepods.slice/kubepods-pod0a1b2c3d_1111_2222_3333_444455556666.slice",
            "/system.slice/k3s.service/kubepods/pod0a1b2c3d111122223333444455556666",
        ] {
            let leaf = format!("{pod}/cri-containerd-abc.scope/inner");
            assert_eq!(label(CgroupLevel::Workload, &leaf), pod);
            assert_eq!(
                label(CgroupLevel::Container, &leaf),
                format!("{pod}/cri-containerd-abc.scope")
            );
            assert_eq!(label(CgroupLevel::Container, pod), pod);
            assert_eq!(label(CgroupLevel::Leaf, &leaf), leaf);
        }
    }

    #[test]
    fn units_take_in_what_is_below_them_and_other_paths_stay_whole() {
        let workload = |path| label(CgroupLevel::Workload, path);
        assert_eq!(
            workload("/user.slice/user@1.service/app.slice/a.scope"),
            "/user.slice/user@1.service"
        );
        assert_eq!(workload("/podman/jobs/7"), "/podman/jobs/7");
        assert_eq!(workload("/"), "/");
    }

    #[test]
    fn exclusion_beats_inclusion() {
        let grouping = Grouping::new(CgroupLevel::Workload, &["/a*".into()], &["*.scope".into()]);
        assert_eq!(grouping.label(b"/a/b.service/c.scope").unwrap(), "/a/b.service");
        assert_eq!(grouping.label(b"/a/b.scope"), None);
        assert_eq!(grouping.label(b"/b"), None);
    }
}
