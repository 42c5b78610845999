//! The Intel PT decoder. Most tests show code, packets and the expected flow together.

mod apx;
mod errata;
mod flow;
mod harness;
mod machine;
mod packets;
mod properties;
mod ptwrite;
mod scripts;
mod sideband;
mod stacks;
mod time;
