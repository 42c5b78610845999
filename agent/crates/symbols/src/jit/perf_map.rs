//! A perf map is text. Each line has a function's start and size in hexadecimal, and then its name.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::pacer::Pacer;

const BYTES_PER_READ: usize = 64 << 10;
/// Of a line that is read for its name.
const MAX_LINE_BYTES: usize = 1100;

fn parse(line: &[u8]) -> Option<(Range<u64>, &[u8])> {
    let mut rest = line;
    let mut number = || {
        let word;
        (word, rest) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
        rest = rest.trim_ascii();
        u64::from_str_radix(str::from_utf8(word).ok()?.trim_start_matches("0x"), 16).ok()
    };
    let (start, size) = (number()?, number()?);
    Some((start..start.checked_add(size)?, rest))
}

/// Visits each function in `part` of the file, with its line's place. Returns how far it has read,
/// which leaves out a last line that is still being written.
pub(super) fn read(
    file: &File,
    part: Range<u64>,
    mut is_inside_line: bool,
    mut visit: impl FnMut(Range<u64>, u64),
) -> u64 {
    let (mut buffer, mut pacer, mut at) = (vec![0; BYTES_PER_READ], Pacer::new(), part.start);
    // A line that is longer than the buffer, until its end has been found.
    let mut long_line = None;
    let mut read_until = at;
    while at < part.end {
        pacer.pause_if_due();
        let buffer = &mut buffer[..BYTES_PER_READ.min((part.end - at) as usize)];
        if file.read_exact_at(buffer, at).is_err() {
            break;
        }
        let Some(last) = buffer.iter().rposition(|&byte| byte == b'\n') else {
            if !is_inside_line {
                long_line = parse(buffer).map(|(addresses, _)| (addresses, at));
            }
            (at, is_inside_line) = (at + buffer.len() as u64, true);
            continue;
        };
        for line in buffer[..=last].split_inclusive(|&byte| byte == b'\n') {
            let function = if std::mem::take(&mut is_inside_line) {
                long_line.take()
            } else {
                parse(line).map(|(addresses, _)| (addresses, at))
            };
            if let Some((addresses, place)) = function {
                visit(addresses, place);
            }
            at += line.len() as u64;
        }
        read_until = at;
    }
    read_until
}

/// `None` unless the line is still that of a function at `address`, or of any if none is given.
pub(super) fn name(file: &File, line: u64, address: Option<u64>) -> Option<Vec<u8>> {
    let mut buffer = [0; MAX_LINE_BYTES];
    let len = file.read_at(&mut buffer, line).ok()?;
    let (addresses, name) = parse(buffer[..len].split(|&byte| byte == b'\n').next()?)?;
    address.is_none_or(|address| addresses.contains(&address)).then(|| name.into())
}
