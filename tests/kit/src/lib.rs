//! What runlag's tests and benchmarks share.

pub mod paths;
pub mod tools;
