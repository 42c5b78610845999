//! The Arm decoders, on code and packets small enough to read together.

mod etm3;
mod etm4;
mod frames;
mod harness;
mod perf;
mod splits;
mod threads;
