//! What runlag's tests and benchmarks share.

pub mod ebpf_sources;
pub mod guest;
pub mod paths;
pub mod tools;
