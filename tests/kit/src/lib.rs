//! What runlag's tests and benchmarks share.

pub mod agent;
pub mod binary;
pub mod cgroup;
pub mod credentials;
pub mod ebpf_sources;
pub mod guest;
pub mod kubernetes;
pub mod metrics;
pub mod paths;
pub mod perf;
pub mod programs;
pub mod relay;
pub mod skip;
pub mod steal;
pub mod tools;
pub mod workload;
