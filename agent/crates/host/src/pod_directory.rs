//! Pods by uid: those that exist, and for a while those that did.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::{PodPattern, Similar, pod_path};

/// A deleted pod's processes, and its part of the flight recorder, outlive it.
const LINGER: Duration = Duration::from_secs(600);
/// Past this, deleted pods are forgotten at once, and then new ones go unnamed.
const MAX_PODS: usize = 10_000;
/// As `docker ps` and `crictl ps` show it.
const SHORT_ID: usize = 12;

pub struct Pod {
    /// As its cgroup has it.
    pub uid: String,
    /// `NAMESPACE/NAME`.
    pub name: String,
    /// Names by id.
    pub containers: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
#[error("this node has no pod {pattern}; {hint}")]
pub struct NoSuchPod {
    pattern: PodPattern,
    hint: String,
}

/// What is known of a cgroup.
#[derive(Debug, Default, PartialEq)]
pub struct PodNames {
    /// `NAMESPACE/NAME`.
    pub pod: Option<String>,
    /// Its name or, failing that, its short id.
    pub container: Option<String>,
}

impl PodNames {
    /// `NAMESPACE/NAME`, and then `/CONTAINER` if the cgroup is one's.
    pub fn label(self) -> Option<String> {
        Some(self.pod? + &self.container.map(|name| format!("/{name}")).unwrap_or_default())
    }
}

#[derive(Default)]
pub struct PodDirectory {
    /// Each with the time of its deletion.
    pods: FxHashMap<String, (Pod, Option<Instant>)>,
}

impl PodDirectory {
    pub fn put(&mut self, pod: Pod) {
        if self.pods.len() >= MAX_PODS {
            self.pods.retain(|_, (_, deleted)| deleted.is_none());
        }
        if self.pods.len() < MAX_PODS || self.pods.contains_key(&pod.uid) {
            self.pods.insert(pod.uid.clone(), (pod, None));
        }
    }

    pub fn delete(&mut self, uid: &str, now: Instant) {
        if let Some((_, deleted)) = self.pods.get_mut(uid) {
            *deleted = Some(now);
        }
    }

    /// Takes a fresh list. The pods that it lacks were deleted while nobody watched.
    pub fn replace(&mut self, pods: impl Iterator<Item = Pod>, now: Instant) {
        self.pods.values_mut().for_each(|(_, deleted)| _ = deleted.get_or_insert(now));
        pods.for_each(|pod| self.put(pod));
    }

    pub fn expire(&mut self, now: Instant) {
        self.pods.retain(|_, (_, deleted)| deleted.is_none_or(|time| now < time + LINGER));
    }

    pub fn names(&self, cgroup: &str) -> PodNames {
        let pod = pod_path::pod_uid(cgroup).and_then(|uid| self.pods.get(&uid)).map(|(pod, _)| pod);
        let container = pod_path::container_id(cgroup).map(|id| {
            pod.and_then(|pod| pod.containers.get(id))
                .map_or(&id[..SHORT_ID], String::as_str)
                .into()
        });
        PodNames { pod: pod.map(|pod| pod.name.clone()), container }
    }

    /// The uids of the pods that match.
    pub fn find(&self, patterns: &[PodPattern]) -> Vec<String> {
        patterns.iter().flat_map(|it| self.matching(it)).map(|pod| pod.uid.clone()).collect()
    }

    /// Fails if a pattern matches no pod.
    pub fn check(&self, patterns: &[PodPattern]) -> Result<(), NoSuchPod> {
        let Some(pattern) = patterns.iter().find(|it| self.matching(it).next().is_none()) else {
            return Ok(());
        };
        let mut similar = Similar::default();
        self.pod_names().for_each(|name| similar.offer(&pattern.to_string(), name));
        let replica = self.matching(&pattern.widened()).map(|pod| pod.name.clone()).min();
        let hint = replica.map(|name| format!("did you mean {name}?")).or(similar.question());
        let hint = hint.unwrap_or_else(|| "`kubectl get pods -o wide` says which has".into());
        Err(NoSuchPod { pattern: pattern.clone(), hint })
    }

    pub fn pod_names(&self) -> impl Iterator<Item = &str> {
        self.pods.values().map(|(pod, _)| pod.name.as_str())
    }

    fn matching(&self, pattern: &PodPattern) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(|(pod, _)| pod).filter(|pod| pattern.matches(&pod.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn uid(number: usize) -> String {
        format!("{number:032x}")
    }

    fn pod(number: usize) -> Pod {
        let containers = [("c0".repeat(32), "web".into())].into();
        Pod { uid: uid(number), name: format!("shop/api-{number}"), containers }
    }

    fn name(directory: &PodDirectory, number: usize) -> Option<String> {
        directory.names(&format!("/kubepods/pod{}", uid(number))).pod
    }

    #[test]
    fn a_container_has_its_name_or_else_its_short_id() {
        let mut directory = PodDirectory::default();
        directory.put(pod(1));
        let container = |number, id: &str| {
            directory.names(&format!("/pod{}/{}", uid(number), id.repeat(32))).container.unwrap()
        };
        assert_eq!(container(1, "c0"), "web");
        assert_eq!([container(1, "d1"), container(2, "c0")], ["d1d1d1d1d1d1", "c0c0c0c0c0c0"]);
    }

    #[test]
    fn a_deleted_pod_lingers_whether_or_not_its_deletion_was_seen() {
        let (mut directory, now) = (PodDirectory::default(), Instant::now());
        directory.replace((1..=3).map(pod), now);
        directory.delete(&uid(1), now);
        directory.replace([pod(3)].into_iter(), now);
        directory.expire(now + LINGER / 2);
        assert!((1..=3).all(|number| name(&directory, number).is_some()));
        directory.expire(now + LINGER);
        assert_eq!([1, 2, 3].map(|it| name(&directory, it)), [None, None, Some(pod(3).name)]);
    }

    #[test]
    fn deleted_pods_make_room_for_new_ones() {
        let (mut directory, now) = (PodDirectory::default(), Instant::now());
        for number in 0..3 * MAX_PODS {
            directory.put(pod(number));
            assert!(name(&directory, number).is_some() && directory.pods.len() <= MAX_PODS);
            directory.delete(&uid(number), now);
        }
    }

    #[test]
    fn a_pattern_finds_pods_and_a_near_miss_is_named() {
        let mut directory = PodDirectory::default();
        directory.put(pod(7));
        let patterns = |text: &str| [text.parse().unwrap()];
        assert_eq!(directory.find(&patterns("shop/api-*")), [uid(7)]);
        let error = directory.check(&patterns("default/api")).unwrap_err();
        assert!(error.to_string().ends_with("did you mean shop/api-7?"), "{error}");
        assert!("api".parse::<PodPattern>().is_err());
    }
}
