//! Names of any bytes as unambiguous, printable text.
//!
//! Tasks, cgroups, files and symbols are named by their users. Every such name passes through
//! [`escape`] once, and the result is what labels, JSON and the terminal show.

use std::borrow::Cow;
use std::fmt::Write;

/// Keeps printable UTF-8, and writes every other byte as `\xNN`.
///
/// Different names always give different text: a backslash that would read as such an escape
/// becomes `\x5c`. Others stay, so systemd's `\x2d` looks as it does everywhere else.
pub fn escape(name: &[u8]) -> Cow<'_, str> {
    let needs_escape = |text: &str, (at, c): (usize, char)| {
        is_unprintable(c) || c == '\\' && escaped_byte(&text.as_bytes()[at..]).is_some()
    };
    if let Ok(text) = str::from_utf8(name)
        && !text.char_indices().any(|c| needs_escape(text, c))
    {
        return Cow::Borrowed(text);
    }
    let mut text = String::with_capacity(name.len() + 8);
    for chunk in name.utf8_chunks() {
        for (at, c) in chunk.valid().char_indices() {
            if needs_escape(chunk.valid(), (at, c)) {
                push_hex(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(c);
            }
        }
        push_hex(&mut text, chunk.invalid());
    }
    Cow::Owned(text)
}

/// The name that [`escape`] made this text from.
pub fn unescape(text: &str) -> Vec<u8> {
    let (mut name, mut text) = (Vec::new(), text.as_bytes());
    while let Some(&first) = text.first() {
        let (byte, length) = escaped_byte(text).map_or((first, 1), |byte| (byte, 4));
        name.push(byte);
        text = &text[length..];
    }
    name
}

/// The byte that `text` starts with an escape of, if [`escape`] could have written it.
fn escaped_byte(text: &[u8]) -> Option<u8> {
    let [b'\\', b'x', high, low, ..] = *text else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let byte = (digit(high)? * 16 + digit(low)?) as u8;
    (byte == b'\\' || !(b' '..=b'~').contains(&byte)).then_some(byte)
}

/// Whether a user typed a pattern, in which `*` stands for any text and `?` for one character.
#[inline]
pub fn is_pattern(typed: &[u8]) -> bool {
    typed.iter().any(|byte| matches!(byte, b'*' | b'?'))
}

/// Whether a name fits what a user typed, by its bytes or as it is printed.
pub fn fits(name: &[u8], typed: &[u8]) -> bool {
    let pattern = wildmatch::WildMatch::new(&escape(&unescape(&String::from_utf8_lossy(typed))));
    name == typed || pattern.matches(&escape(name))
}

/// The bytes of a fixed-size C string, such as a task's `comm`.
pub fn until_nul(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or(field)
}

/// The same for a `comm`, filled with NULs.
#[inline]
pub fn padded_after_nul(field: [u8; 16]) -> [u8; 16] {
    const ONES: u128 = u128::MAX / 0xff;
    let word = u128::from_le_bytes(field);
    // The lowest bit set here is the top bit of the first NUL.
    let nuls = word.wrapping_sub(ONES) & !word & (ONES << 7);
    (word & (nuls ^ nuls.wrapping_sub(1))).to_le_bytes()
}

/// Controls, and the characters that hide, break or reorder the text around them.
fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

fn push_hex(text: &mut String, bytes: &[u8]) {
    for byte in bytes {
        let _ = write!(text, r"\x{byte:02x}");
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn readable_names_stay_readable() {
        assert_eq!(escape("kworker/0:1 \"日本\"".as_bytes()), "kworker/0:1 \"日本\"");
        assert_eq!(escape(br"a\b\x2dc"), r"a\b\x2dc");
        assert_eq!(escape(b"a\n\x1b[2J\xff\\xff"), r"a\x0a\x1b[2J\xff\x5cxff");
        assert_eq!(escape(&"日本".as_bytes()[..5]), r"日\xe6\x9c");
        assert_eq!(escape("\u{202e}".as_bytes()), r"\xe2\x80\xae");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_name_is_printable_and_recoverable(
            name in prop::collection::vec(
                prop_oneof![1 => any::<u8>(), 6 => prop::sample::select(&br"\\xx5cf"[..])],
                0..64,
            )
        ) {
            let text = escape(&name);
            prop_assert!(!text.chars().any(char::is_control));
            prop_assert_eq!(unescape(&text), name.clone());
        }
    }
}
