//! Trace that stays in its file until it is decoded.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use runlag_decode::Storage;

pub struct FileStorage(pub File);

impl Storage for FileStorage {
    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read_exact_at(bytes, position)
    }
}
