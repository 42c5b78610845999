//! A buffer over a stream, from which records are lent without a copy.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

/// Several of the largest records, yet small enough to stay in the CPU's cache.
const CAPACITY: usize = 256 << 10;

pub(crate) trait ReadSeek: Read + Seek + Send {}
impl<T: Read + Seek + Send> ReadSeek for T {}

pub(crate) enum Source<'a> {
    Seekable(Box<dyn ReadSeek + 'a>),
    Stream(Box<dyn Read + Send + 'a>),
}

pub(crate) struct Window {
    pub buffer: Box<[u8]>,
    pub unread: Range<usize>,
}

impl Window {
    pub fn new() -> Self {
        Self { buffer: vec![0; CAPACITY].into(), unread: 0..0 }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    /// Marks `count` bytes as read, and gives their place in the buffer.
    #[inline]
    pub fn consume(&mut self, count: usize) -> Range<usize> {
        self.unread.start += count;
        self.unread.start - count..self.unread.start
    }

    /// Appends what `read` gives. False if that is nothing.
    pub fn refill(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<bool> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let count = read(&mut self.buffer[self.unread.end..])?;
        self.unread.end += count;
        Ok(count > 0)
    }
}

/// The bytes of a source between two offsets.
pub(crate) struct Input<'a> {
    source: Source<'a>,
    pub window: Window,
    /// The offset of the byte after the window's last.
    filled_to: u64,
    start: u64,
    end: u64,
}

impl<'a> Input<'a> {
    /// A stream must already stand at the start of `range`.
    pub fn new(mut source: Source<'a>, range: Range<u64>) -> io::Result<Self> {
        if let Source::Seekable(file) = &mut source {
            file.seek(SeekFrom::Start(range.start))?;
        }
        let Range { start, end } = range;
        Ok(Self { source, window: Window::new(), filled_to: start, start, end })
    }

    pub fn rewind(&mut self) -> io::Result<()> {
        let Source::Seekable(file) = &mut self.source else {
            return Err(io::ErrorKind::NotSeekable.into());
        };
        self.window.unread = 0..0;
        self.filled_to = file.seek(SeekFrom::Start(self.start))?;
        Ok(())
    }

    #[inline]
    pub fn offset(&self) -> u64 {
        self.filled_to - self.window.unread.len() as u64
    }

    /// Reads more. False at the end.
    pub fn refill(&mut self) -> io::Result<bool> {
        let source: &mut dyn Read = match &mut self.source {
            Source::Seekable(file) => file,
            Source::Stream(stream) => stream,
        };
        let mut source = source.take(self.end - self.filled_to);
        self.window.refill(|space| {
            loop {
                match source.read(space) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    // A compressed stream that was cut: the caller sees where.
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                        self.end = self.filled_to;
                        return Ok(0);
                    }
                    result => return result.inspect(|&count| self.filled_to += count as u64),
                }
            }
        })
    }

    /// Passes `count` bytes, appending them to `keep` if given. False if fewer are left.
    pub fn pass(&mut self, mut count: u64, mut keep: Option<&mut Vec<u8>>) -> io::Result<bool> {
        loop {
            let piece = self.window.consume(count.min(self.window.unread.len() as u64) as usize);
            count -= piece.len() as u64;
            match (&mut keep, &mut self.source) {
                (Some(kept), _) => kept.extend_from_slice(&self.window.buffer[piece]),
                (None, Source::Seekable(file)) if count > 0 => {
                    let skipped = count.min(self.end - self.filled_to);
                    self.filled_to = file.seek(SeekFrom::Start(self.filled_to + skipped))?;
                    count -= skipped;
                }
                (None, _) => {}
            }
            if count == 0 || !self.refill()? {
                return Ok(count == 0);
            }
        }
    }
}
