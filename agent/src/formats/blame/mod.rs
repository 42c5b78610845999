//! A delay profile as text, JSON, folded stacks, pprof and a flame graph.

pub mod flame_graph;
pub mod folded;
pub mod json;
pub mod pprof;
pub mod summary;
pub mod text;

const MINOR_BLOCKERS: &str = "[minor blockers]";
const UNKNOWN: &str = runlag_symbols::UNKNOWN;
