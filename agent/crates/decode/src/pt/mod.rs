//! Intel Processor Trace, as chapter 34 of Intel's Software Developer's Manual, volume 3, has it.
//!
//! The errata that change decoding all show in the packets, so none depends on the CPU's model:
//!
//! | Erratum | What the CPU does | Handled in |
//! |---|---|---|
//! | BDM64 | gives a wrong branch target just before an abort | `Decoder::abort_at` |
//! | BDM70, APL12 | sends a FUP in PSB+, or after OVF, while tracing is off | `Decoder::resume_at` |
//! | SKD007 | cuts a CYC short with an OVF | `packet::cycles` |
//! | SKD010 | drops the FUP after an OVF | `Decoder::target` |
//! | SKD022 | sends a FUP for a VM entry that stops tracing | `Decoder::disable` |
//! | SKL014 | omits the target of a direct branch out of a filter | `Decoder::leave_filter` |
//! | SKL168 | drops a CYC before a PSB | `Timer::tsc` |
//! | APL11 | sends TIP.PGD after an OVF | `Decoder::disable` |

mod config;
mod decoder;
mod describe;
mod flow;
mod hot_loop;
mod packet;
mod ptwrite;
mod quick;
mod state;
mod stream;
mod sync;
mod timer;

pub use config::{Config, Conversion, Filter};
pub use decoder::Decoder;
pub use packet::{Fault, Ip, Packet, Parser};
pub use stream::{Boundary, Buffer, PtStream, time_at};
pub use sync::{find_sync, overlap};
