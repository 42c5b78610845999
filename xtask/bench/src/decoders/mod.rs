//! runlag's trace decoders beside libipt, iptr-decoder, OpenCSD and perf.
//! docs/decoder-performance.md gives the method.

mod inputs;
mod libraries;
mod packets;
mod perf;
mod scaling;

pub use inputs::Input;
pub use libraries::{beside_libipt, beside_opencsd};
pub use packets::beside_iptr;
pub use perf::{coresight_beside_perf, pt_beside_perf};
pub use scaling::{memory, threads};
