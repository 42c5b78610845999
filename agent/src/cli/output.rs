//! Standard output, written in large pieces.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result};

/// What a pipe holds.
const FLUSH_BYTES: usize = 64 << 10;

pub struct Output {
    pub buffer: Vec<u8>,
    /// Not `Stdout`, which would search each piece for its last line.
    file: File,
}

impl Output {
    pub fn new() -> Result<Self> {
        let file = io::stdout().as_fd().try_clone_to_owned()?.into();
        Ok(Self { buffer: Vec::with_capacity(2 * FLUSH_BYTES), file })
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= FLUSH_BYTES
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.write_all(&self.buffer).context("cannot write the output")?;
        self.buffer.clear();
        Ok(())
    }
}
