//! Names of any bytes as unambiguous, printable text.
//!
//! Tasks, cgroups, files and symbols are named by their users. Every such name passes through
//! [`escape`] once, and the result is what labels, JSON and the terminal show.

use std::borrow::Cow;
use std::fmt::Write;

/// Keeps printable UTF-8, doubles backslashes, and writes every other byte as `\xNN`.
///
/// Different names always give different text.
pub fn escape(name: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(name)
        && !text.chars().any(|c| c == '\\' || is_unprintable(c))
    {
        return Cow::Borrowed(text);
    }
    let mut text = String::with_capacity(name.len() + 8);
    for chunk in name.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\\' => text.push_str(r"\\"),
                c if is_unprintable(c) => {
                    push_hex(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes())
                }
                c => text.push(c),
            }
        }
        push_hex(&mut text, chunk.invalid());
    }
    Cow::Owned(text)
}

/// The bytes of a fixed-size C string, such as a task's `comm`.
pub fn until_nul(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or(field)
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

    fn unescape(mut text: &[u8]) -> Vec<u8> {
        let mut name = Vec::new();
        loop {
            let (byte, rest) = match text {
                [] => return name,
                [b'\\', b'\\', rest @ ..] => (b'\\', rest),
                [b'\\', b'x', high, low, rest @ ..] => {
                    let hex = String::from_utf8(vec![*high, *low]).unwrap();
                    (u8::from_str_radix(&hex, 16).unwrap(), rest)
                }
                [byte, rest @ ..] => (*byte, rest),
            };
            name.push(byte);
            text = rest;
        }
    }

    #[test]
    fn readable_names_stay_readable() {
        assert_eq!(escape("kworker/0:1 \"日本\"".as_bytes()), "kworker/0:1 \"日本\"");
        assert_eq!(escape(b"a\n\x1b[2J\xff\\x41"), r"a\x0a\x1b[2J\xff\\x41");
        assert_eq!(escape(&"日本".as_bytes()[..5]), r"日\xe6\x9c");
        assert_eq!(escape("\u{202e}".as_bytes()), r"\xe2\x80\xae");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_name_is_printable_and_recoverable(
            name in prop::collection::vec(prop_oneof![any::<u8>(), Just(b'\\'), Just(b'x')], 0..24)
        ) {
            let text = escape(&name);
            prop_assert!(!text.chars().any(char::is_control));
            prop_assert_eq!(unescape(text.as_bytes()), name.clone());
        }
    }
}
