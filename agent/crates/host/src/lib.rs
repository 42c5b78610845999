//! What a cgroup, pod or process is called, and what privileges a process has.

pub mod cgroup;
mod pod_directory;
pub mod pod_path;
mod pod_pattern;
mod process;
mod similar;
pub mod tier;

pub use cgroup::CgroupLevel;
pub use pod_directory::{NoSuchPod, Pod, PodDirectory, PodNames};
pub use pod_pattern::PodPattern;
pub use process::read_task;
pub use similar::Similar;
