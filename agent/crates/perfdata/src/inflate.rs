//! The records inside `perf record -z`'s compressed records.
//!
//! All compressed records form one zstd stream, and a record may begin in one and end in the next.

use std::io;

use zstd::stream::raw::{Decoder, Operation};

use crate::window::Window;

pub(crate) struct Inflater {
    decoder: Decoder<'static>,
    compressed: Vec<u8>,
    used: usize,
    pub window: Window,
    /// Where the compressed record is in the file.
    pub offset: u64,
}

impl Inflater {
    pub fn new() -> io::Result<Self> {
        let decoder = Decoder::new()?;
        Ok(Self { decoder, compressed: Vec::new(), used: 0, window: Window::new(), offset: 0 })
    }

    pub fn feed(&mut self, compressed: &[u8], offset: u64) {
        self.compressed.drain(..self.used);
        self.compressed.extend_from_slice(compressed);
        (self.used, self.offset) = (0, offset);
    }

    /// Inflates at most one window's worth. False once everything fed has come out.
    pub fn refill(&mut self) -> io::Result<bool> {
        self.window.refill(|space| {
            loop {
                let step = self.decoder.run_on_buffers(&self.compressed[self.used..], space)?;
                self.used += step.bytes_read;
                if step.bytes_written > 0 || self.used == self.compressed.len() {
                    return Ok(step.bytes_written);
                }
            }
        })
    }
}
