//! Any text as the files of a snapshot folder, which are separated by NUL and named by number.

#![no_main]

use std::io;
use std::sync::Arc;

use runlag_decode::Image;
use runlag_decode::Storage;
use runlag_decode::coresight::snapshot::{self, Folder};

struct Files<'a>(Vec<&'a str>);

impl Folder for Files<'_> {
    fn size(&self, name: &str) -> io::Result<u64> {
        Ok(self.text(name)?.len() as u64)
    }

    fn text(&self, name: &str) -> io::Result<String> {
        let file = self.0.get(name.parse().unwrap_or(0)).ok_or(io::ErrorKind::NotFound)?;
        Ok(file.to_string())
    }

    fn trace(&self, name: &str) -> io::Result<Arc<dyn Storage>> {
        Ok(Arc::new(self.text(name)?.into_bytes()))
    }

    fn image(&self, name: &str) -> Image {
        Image::from_bytes(name, self.text(name).unwrap_or_default().into_bytes())
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let text = String::from_utf8_lossy(input);
    if let Err(error) = snapshot::open(&Files(text.split('\0').collect())) {
        assert!(!error.to_string().contains(char::is_control));
    }
});
