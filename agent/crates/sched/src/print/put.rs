//! Appends numbers, names and padding. `write!` would take most of `timehist`'s time.

use std::fmt;
use std::io::Write;

use crate::Name;

/// "000" to "999".
static TRIPLES: [[u8; 3]; 1000] = {
    let mut triples = [[b'0'; 3]; 1000];
    let mut n = 0;
    while n < 1000 {
        triples[n] = [b'0' + (n / 100) as u8, b'0' + (n / 10 % 10) as u8, b'0' + (n % 10) as u8];
        n += 1;
    }
    triples
};

pub trait Put {
    fn text(&mut self, text: &str) -> &mut Self;
    /// The first `length` of `bytes`. Copying all and cutting back is faster than a `memcpy` call.
    fn prefix<const N: usize>(&mut self, bytes: &[u8; N], length: usize) -> &mut Self;
    fn formatted(&mut self, arguments: fmt::Arguments) -> &mut Self;
    fn json(&mut self, value: &impl serde::Serialize) -> &mut Self;
    /// What `write` appends, filled with spaces on the right to `width` bytes.
    fn column(&mut self, width: usize, write: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self;

    #[inline(always)]
    fn spaces(&mut self, count: usize) -> &mut Self {
        for _ in 0..count / 32 {
            self.prefix(&[b' '; 32], 32);
        }
        self.prefix(&[b' '; 32], count % 32)
    }

    #[inline(always)]
    fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.text(itoa::Buffer::new().format(number))
    }

    /// A number on the right of `width` columns.
    #[inline(always)]
    fn aligned(&mut self, number: u64, width: usize) -> &mut Self {
        let (digits, length) = digits(number);
        match length {
            Some(length) => self.spaces(width.saturating_sub(length)).prefix(&digits, length),
            None => self.formatted(format_args!("{number:width$}")),
        }
    }

    /// The last three digits.
    #[inline(always)]
    fn triple(&mut self, number: u64) -> &mut Self {
        self.prefix(&TRIPLES[(number % 1000) as usize], 3)
    }

    /// perf's milliseconds: `width` columns, three decimals and a space.
    #[inline(always)]
    fn milliseconds(&mut self, nanoseconds: u64, width: usize) -> &mut Self {
        self.aligned(nanoseconds / 1_000_000, width).text(".").triple(nanoseconds / 1000).text(" ")
    }

    /// The same, with `-` for what is unknown.
    #[inline(always)]
    fn known_milliseconds(&mut self, nanoseconds: Option<u64>, width: usize) -> &mut Self {
        match nanoseconds {
            Some(nanoseconds) => self.milliseconds(nanoseconds, width),
            None => self.spaces(width + 3).text("- "),
        }
    }

    #[inline(always)]
    fn name(&mut self, name: &Name) -> &mut Self {
        if name.is_plain() {
            self.prefix(name.padded(), name.bytes().len())
        } else {
            self.text(&name.text())
        }
    }
}

/// The digits of a number that has at most eight, and how many they are.
#[inline(always)]
fn digits(number: u64) -> ([u8; 8], Option<usize>) {
    if number < 10 {
        return ((number | u64::from(b'0')).to_le_bytes(), Some(1));
    }
    if number >= 100_000_000 {
        return ([0; 8], None);
    }
    let [_, a, b] = TRIPLES[(number / 1_000_000) as usize];
    let [c, d, e] = TRIPLES[(number / 1000 % 1000) as usize];
    let [f, g, h] = TRIPLES[(number % 1000) as usize];
    let word = u64::from_le_bytes([a, b, c, d, e, f, g, h]);
    let zeros = (word ^ u64::from_le_bytes([b'0'; 8])).trailing_zeros() / 8;
    ((word >> (zeros * 8)).to_le_bytes(), Some(8 - zeros as usize))
}

impl Put for Vec<u8> {
    #[inline(always)]
    fn text(&mut self, text: &str) -> &mut Self {
        self.extend_from_slice(text.as_bytes());
        self
    }

    #[inline(always)]
    fn prefix<const N: usize>(&mut self, bytes: &[u8; N], length: usize) -> &mut Self {
        let end = self.len() + length;
        self.extend_from_slice(bytes);
        self.truncate(end);
        self
    }

    fn formatted(&mut self, arguments: fmt::Arguments) -> &mut Self {
        // A vector takes everything.
        let _ = self.write_fmt(arguments);
        self
    }

    fn json(&mut self, value: &impl serde::Serialize) -> &mut Self {
        let _ = serde_json::to_writer(&mut *self, value);
        self
    }

    #[inline(always)]
    fn column(&mut self, width: usize, write: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let end = self.len() + width;
        write(self);
        self.spaces(end.saturating_sub(self.len()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn milliseconds_are_printf_s(time in any::<u64>(), shift in 0..64, width in 0..40_usize) {
            let time: u64 = time >> shift;
            let expected = format!("{:width$}.{:03} ", time / 1_000_000, time / 1000 % 1000);
            let mut out = Vec::new();
            out.milliseconds(time, width);
            prop_assert_eq!(out, expected.as_bytes());
        }

        #[test]
        fn names_are_cut_at_their_nul_and_escaped(
            field in prop::collection::vec(prop_oneof![any::<u8>(), 0..2_u8, 32..127_u8], 0..17)
        ) {
            let expected = runlag_text::escape(runlag_text::until_nul(&field));
            let mut out = Vec::new();
            out.name(&Name::new(&field));
            prop_assert_eq!(out, expected.as_bytes());
        }
    }
}
