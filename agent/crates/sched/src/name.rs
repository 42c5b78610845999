//! A task's name.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A `comm`: up to 16 bytes of any value but NUL. Empty if unknown.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name([u8; 16]);

impl Name {
    /// Takes the bytes before the first NUL.
    #[inline]
    pub fn new(bytes: &[u8]) -> Self {
        let field = bytes.first_chunk().copied().unwrap_or_else(|| {
            let mut field = [0; 16];
            field[..bytes.len()].copy_from_slice(bytes);
            field
        });
        Self(runlag_text::padded_after_nul(field))
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.0[..16 - u128::from_le_bytes(self.0).leading_zeros() as usize / 8]
    }

    /// The name, filled with NULs.
    #[inline]
    pub fn padded(&self) -> &[u8; 16] {
        &self.0
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0[0] == 0
    }

    /// The name as printable text.
    pub fn text(&self) -> Cow<'_, str> {
        runlag_text::escape(self.bytes())
    }

    /// Whether a user means this name: by the 15 bytes that the kernel keeps, as it is printed,
    /// or by a pattern.
    pub fn matches(&self, typed: &[u8]) -> bool {
        self.bytes() == &typed[..typed.len().min(15)]
            || !self.is_plain() && self.text().as_bytes() == typed
            || runlag_text::is_pattern(typed) && runlag_text::fits(self.bytes(), typed)
    }

    /// Whether the bytes stand for themselves, in text and in JSON.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        // No early exit, so that this becomes a few vector instructions.
        self.0.iter().fold(true, |plain, &byte| {
            plain & ((byte == 0) | (b' '..=b'~').contains(&byte) & (byte != b'\\') & (byte != b'"'))
        })
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.text().fmt(formatter)
    }
}
