//! ETMv3, and PTM (program flow trace), which derives from it.

mod config;
mod decoder;
mod packet;
mod parse;

pub use config::{Config, Registers};
pub(super) use decoder::decode;
pub(super) use parse::Parser;
