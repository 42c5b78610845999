//! The pod and container in a cgroup's path, as the kubelet and the runtimes lay them out.
//!
//! | Driver | Pod | Container |
//! |---|---|---|
//! | cgroupfs | `podUID` | `ID`, or `crio-ID` |
//! | systemd | `kubepods-…podUID.slice` | `cri-containerd-ID.scope`, `crio-ID.scope`, `docker-ID.scope` |
//! | systemd's names under cgroupfs | `kubepods-…podUID.slice:cri-containerd:ID` | the same folder |

/// The uid of the pod that a folder stands for, with `_` for `-` under systemd.
pub fn uid_of_folder(name: &str) -> Option<&str> {
    let uid = match name.split(':').next()?.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1,
        None => name.strip_prefix("pod")?,
    };
    // A static pod's uid is a hash without dashes.
    (matches!(uid.len(), 32 | 36) && uid.chars().all(|c| c.is_ascii_hexdigit() || "-_".contains(c)))
        .then_some(uid)
}

/// The outermost, which is this node's: a pod can hold a cluster of its own.
pub fn pod_uid(path: &str) -> Option<String> {
    Some(path.split('/').find_map(uid_of_folder)?.replace('_', "-"))
}

/// The outermost container of the pod, or of the path if it has no pod.
pub fn container_id(path: &str) -> Option<&str> {
    let pod = path.split('/').position(|name| uid_of_folder(name).is_some());
    path.split('/').skip(pod.unwrap_or(0)).find_map(|name| {
        let name = name.strip_suffix(".scope").unwrap_or(name);
        let (runtime, id) = name.rsplit_once(['-', ':']).unwrap_or(("", name));
        // CRI-O's monitor has the container's id, but is not in it.
        (id.len() == 64
            && id.chars().all(|c| c.is_ascii_hexdigit())
            && !runtime.ends_with("conmon"))
        .then_some(id)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0a1b2c3d-1111-2222-3333-444455556666";

    #[test]
    fn every_runtime_is_read_under_both_drivers() {
        let (id, slice) = ("c0".repeat(32), UID.replace('-', "_"));
        let cgroupfs = format!("/kubepods/burstable/pod{UID}");
        let systemd =
            format!("/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{slice}.slice");
        for path in [
            format!("{cgroupfs}/{id}"),
            format!("{cgroupfs}/crio-{id}"),
            format!("{systemd}/cri-containerd-{id}.scope"),
            format!("{systemd}/crio-{id}.scope/container"),
            format!("{systemd}/docker-{id}.scope"),
            format!(
                "/system.slice/containerd.service/kubepods-pod{slice}.slice:cri-containerd:{id}"
            ),
            format!("/docker/{}{cgroupfs}/{id}", "ab".repeat(32)),
        ] {
            assert_eq!((pod_uid(&path).as_deref(), container_id(&path)), (Some(UID), Some(&*id)));
        }
        assert_eq!(container_id(&format!("{systemd}/crio-conmon-{id}.scope")), None);
        assert_eq!(container_id(&systemd), None);
    }

    #[test]
    fn a_container_needs_no_pod_and_other_names_are_neither() {
        let id = "c0".repeat(32);
        for path in [format!("/docker/{id}"), format!("/system.slice/docker-{id}.scope")] {
            assert_eq!((pod_uid(&path), container_id(&path)), (None, Some(&*id)));
        }
        let path = "/podman/pod-1.slice/docker-abc.scope";
        assert_eq!((pod_uid(path), container_id(path)), (None, None));
    }
}
