//! A bare PT buffer, with images that the user places.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use runlag_decode::pt::{Buffer, Config, PtStream};
use runlag_decode::{Clock, Image, ImageSpan, Source, Storage};
use runlag_symbols::Binary;
use runlag_text::escape;

use crate::images::FileImage;
use crate::storage::FileStorage;
use crate::{Error, Input};

/// A file whose bytes were in memory from `address` on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RawImage {
    pub path: PathBuf,
    pub address: u64,
}

/// `path` may be `-` for standard input. Later images cover earlier ones.
pub fn open_raw_pt(path: &Path, images: &[RawImage], config: Config) -> Result<Input, Error> {
    let (storage, len) = storage(path)?;
    let mut input = Input { protocol: "intel_pt", bytes: Some(len), ..Input::default() };
    for RawImage { path, address } in images {
        let (name, binary) = (escape(path.as_os_str().as_encoded_bytes()), Binary::open(path)?);
        let len = binary.bytes().len() as u64;
        let image = input.sideband.add_image(Image::from_contents(name, FileImage(binary)));
        input.sideband.map(None, 0, ImageSpan { start: *address, len, offset: 0, image });
    }
    let source = Source { name: "raw".into(), cpu: None, thread: None, clock: Clock::Relative };
    let buffers = vec![Buffer { len, ..Buffer::default() }];
    input.streams.push(Box::new(PtStream::new(source, Arc::new(config), storage, buffers)));
    Ok(input)
}

fn storage(path: &Path) -> io::Result<(Arc<dyn Storage>, u64)> {
    let mut file = File::open(if path == Path::new("-") { "/dev/stdin".as_ref() } else { path })?;
    let mut metadata = file.metadata()?;
    if !metadata.is_file() {
        let mut copy = tempfile::tempfile()?;
        io::copy(file.by_ref(), &mut copy)?;
        (metadata, file) = (copy.metadata()?, copy);
    }
    Ok((Arc::new(FileStorage(file)), metadata.len()))
}
