//! Recognises a recording, and makes a [`Reader`] for it.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::Path;

use crate::header::{FILE_HEADER_SIZE, PIPE_HEADER_SIZE};
use crate::window::{Input, Source};
use crate::{Cursor, Endianness, Error, Feature, Header, Reader, Result};

const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";

impl Reader<'static> {
    /// Opens a file, a folder made by `perf record --threads` or `--kcore`, or `-` for standard
    /// input.
    pub fn open(path: &Path) -> Result<Self> {
        let file = open_data(path)?;
        let mut reader =
            if file.metadata()?.is_file() { Self::new(file) } else { Self::from_stream(file) }?;
        if reader.header().feature(Feature::DIR_FORMAT).is_some() {
            let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
            let parts = (0..).map(|number| folder.join(format!("data.{number}")));
            reader.add_parts(parts.take_while(|part| part.exists()).collect())?;
        }
        Ok(reader)
    }
}

impl<'a> Reader<'a> {
    /// Reads a file, or bytes in an [`io::Cursor`].
    pub fn new(mut file: impl Read + Seek + Send + 'a) -> Result<Self> {
        let length = file.seek(SeekFrom::End(0))?;
        file.rewind()?;
        let start = read_start(&mut file)?;
        match recognise(&start)? {
            Format::Zstd => Self::from_zstd(start, file),
            Format::Pipe(endian) => {
                let input = Input::new(Source::Seekable(Box::new(file)), PIPE_HEADER_SIZE..length)?;
                Self::for_pipe(input, endian, Some(length))
            }
            Format::File(endian) => {
                let (header, layout) = Header::read_file(&mut file, endian)?;
                let input = Input::new(Source::Seekable(Box::new(file)), layout.data)?;
                let mut reader = Self::for_file(input, header, length, layout.cut);
                reader.read_leading_formats()?;
                Ok(reader)
            }
        }
    }

    /// Reads the pipe format as it arrives. The file format keeps its description at its end, so
    /// that goes through a temporary file.
    pub fn from_stream(mut stream: impl Read + Send + 'a) -> Result<Self> {
        let start = read_start(&mut stream)?;
        if start.starts_with(ZSTD_MAGIC) {
            return Self::from_zstd(start, stream);
        }
        Self::from_plain_stream(&start, Box::new(stream))
    }

    fn from_zstd(start: Vec<u8>, rest: impl Read + Send + 'a) -> Result<Self> {
        let mut stream = zstd::Decoder::new(io::Cursor::new(start).chain(rest))?;
        Self::from_plain_stream(&read_start(&mut stream)?, Box::new(stream))
    }

    fn from_plain_stream(start: &[u8], rest: Box<dyn Read + Send + 'a>) -> Result<Self> {
        match recognise(start)? {
            Format::Zstd => Err(Error::Foreign("an archive that was compressed twice")),
            Format::Pipe(endian) => {
                let input = Input::new(Source::Stream(rest), PIPE_HEADER_SIZE..u64::MAX)?;
                Self::for_pipe(input, endian, None)
            }
            Format::File(_) => Self::new(copy_to_temporary_file(start.chain(rest))?),
        }
    }
}

/// What [`Reader::open`] would read, as a regular file that can be mapped and in which
/// [`Record::offset`](crate::Record::offset) holds: pipes and `.zst` files are copied to a
/// temporary one.
pub fn seekable(path: &Path) -> Result<File> {
    let mut file = open_data(path)?;
    let start = read_start(&mut file)?;
    let format = recognise(&start)?;
    let is_regular = file.metadata()?.is_file();
    let whole = start.chain(&mut file);
    match format {
        Format::Zstd => copy_to_temporary_file(zstd::Decoder::new(whole)?),
        _ if is_regular => Ok(file),
        _ => copy_to_temporary_file(whole),
    }
}

fn open_data(path: &Path) -> Result<File> {
    if path == Path::new("-") {
        return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    if !path.is_dir() {
        return Ok(File::open(path)?);
    }
    let data = path.join("data");
    if data.is_file() { Ok(File::open(data)?) } else { Err(Error::Foreign("a folder")) }
}

fn copy_to_temporary_file(mut stream: impl Read) -> Result<File> {
    let mut file = tempfile::tempfile()?;
    match io::copy(&mut stream, &mut file) {
        // What a cut archive holds is a cut recording, and is reported as one.
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error.into()),
        _ => Ok(file),
    }
}

enum Format {
    File(Endianness),
    Pipe(Endianness),
    Zstd,
}

fn read_start(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    source.take(PIPE_HEADER_SIZE).read_to_end(&mut start)?;
    Ok(start)
}

fn recognise(start: &[u8]) -> Result<Format> {
    let endian = match start.get(..8).unwrap_or(start) {
        [] => return Err(Error::Empty),
        magic if magic.starts_with(ZSTD_MAGIC) => return Ok(Format::Zstd),
        magic if b"PERFILE2".starts_with(magic) => Endianness::LittleEndian,
        b"2ELIFREP" => Endianness::BigEndian,
        _ => return Err(Error::Foreign(describe(start))),
    };
    match start.get(8..).and_then(|size| Cursor::new(size, endian).u64()) {
        None => Err(Error::Truncated { offset: start.len() as u64 }),
        Some(PIPE_HEADER_SIZE) => Ok(Format::Pipe(endian)),
        Some(FILE_HEADER_SIZE..) => Ok(Format::File(endian)),
        Some(_) => Err(Error::Damaged { offset: 8, what: "header size" }),
    }
}

fn describe(start: &[u8]) -> &'static str {
    const KNOWN: &[(&[u8], &str)] = &[
        (b"PERFFILE", "a recording from before Linux 3.4"),
        (b"\x7fELF", "an ELF program"),
        (b"\x1f\x8b", "a gzip archive, to be unpacked first"),
        (b"\xfd7zXZ", "an xz archive, to be unpacked first"),
        (b"BZh", "a bzip2 archive, to be unpacked first"),
        (b"PK\x03\x04", "a zip archive, to be unpacked first"),
        (b"\x17\x08\x44tracing", "trace-cmd's trace.dat"),
    ];
    match KNOWN.iter().find(|(magic, _)| start.starts_with(magic)) {
        Some((_, name)) => name,
        None if start.iter().all(|c| c.is_ascii_graphic() || c.is_ascii_whitespace()) => "text",
        None => "binary data of another kind",
    }
}
