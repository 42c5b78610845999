//! Bounds-checked integers and strings in a recording's byte order.

use runlag_text::until_nul;

use crate::Endianness;

/// Reads from the front of a slice. Each method gives `None` if too few bytes are left.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a> {
    rest: &'a [u8],
    endian: Endianness,
}

macro_rules! integers {
    ($($int:ident)*) => {$(
        #[inline]
        pub fn $int(&mut self) -> Option<$int> {
            let (bytes, rest) = self.rest.split_first_chunk()?;
            self.rest = rest;
            Some(match self.endian {
                Endianness::LittleEndian => $int::from_le_bytes(*bytes),
                Endianness::BigEndian => $int::from_be_bytes(*bytes),
            })
        }
    )*};
}

impl<'a> Cursor<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], endian: Endianness) -> Self {
        Self { rest: bytes, endian }
    }

    integers!(u8 u16 u32 i32 u64);

    #[inline]
    pub fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        self.rest.split_off(..usize::try_from(length).ok()?)
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// The remaining bytes as 64-bit words.
    pub fn words(mut self) -> impl Iterator<Item = u64> + 'a {
        std::iter::from_fn(move || self.u64())
    }

    pub(crate) fn c_string(&mut self) -> Option<&'a [u8]> {
        let text = until_nul(self.rest);
        self.take(text.len() as u64 + 1).map(|_| text)
    }

    /// A string of a feature section: its padded length, then its bytes.
    pub(crate) fn sized_string(&mut self) -> Option<&'a [u8]> {
        let length = self.u32()?;
        self.take(length.into()).map(until_nul)
    }
}

/// Appends little-endian fields.
pub(crate) trait Put {
    fn u16(&mut self, value: u16) -> &mut Self;
    fn u32(&mut self, value: u32) -> &mut Self;
    fn u64(&mut self, value: u64) -> &mut Self;
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self;
    /// `bytes`, cut or filled with zeros to `length`.
    fn fixed(&mut self, bytes: &[u8], length: usize) -> &mut Self;

    fn words(&mut self, words: &[u64]) -> &mut Self {
        words.iter().fold(self, |out, &word| out.u64(word))
    }

    fn padded_string(&mut self, text: &[u8]) -> &mut Self {
        self.fixed(text, (text.len() + 1).next_multiple_of(8))
    }

    fn sized_string(&mut self, text: &[u8]) -> &mut Self {
        self.u32((text.len() + 1).next_multiple_of(8) as u32).padded_string(text)
    }
}

impl Put for Vec<u8> {
    fn u16(&mut self, value: u16) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_le_bytes())
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.extend_from_slice(bytes);
        self
    }

    fn fixed(&mut self, bytes: &[u8], length: usize) -> &mut Self {
        let end = self.len() + length;
        self.bytes(bytes).resize(end, 0);
        self
    }
}
