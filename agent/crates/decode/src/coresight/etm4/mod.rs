//! ETMv4, and ETE, which extends it.

mod config;
mod decoder;
mod elements;
mod packet;
mod parse;
mod speculation;

pub use config::{Config, Registers};
pub(super) use decoder::decode;
pub(super) use parse::Parser;
