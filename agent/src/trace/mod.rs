//! What `decode` and `dump` share, and the ways in which they print hardware trace.

mod calls;
mod functions;
pub mod input;
pub mod itrace;
mod labels;
mod log;
pub mod names;
pub mod printer;
mod ranges;
pub mod report;
mod samples;
