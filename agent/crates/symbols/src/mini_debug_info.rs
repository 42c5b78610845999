//! MiniDebugInfo: a small ELF file of symbols, compressed into a stripped file's `.gnu_debugdata`.
//! It lists only the functions that the dynamic symbols lack. Fedora and its relatives use it.

use std::ops::Range;
use std::sync::Arc;

use object::read::ReadRef;
use xz4rust::{XzDecoder, XzNextBlockResult};

use crate::file::Bytes;
use crate::pacer::Pacer;
use crate::read_at::ReadAt;
use crate::sections::{Header, Sections};

pub(crate) const SECTION: &str = ".gnu_debugdata";
/// Of the unpacked file.
const MAX_BYTES: usize = 8 << 20;
/// That of `xz -9`. Only as much of it is touched as is unpacked.
const MAX_DICTIONARY_BYTES: usize = 64 << 20;
const BYTES_PER_STEP: usize = 16 << 10;

pub(crate) fn unpack<'a, Elf: Header>(
    sections: &Sections<'a, Elf, impl ReadRef<'a>>,
    file: &dyn ReadAt,
) -> Option<Bytes> {
    let Range { mut start, end } = sections.offsets(sections.named(SECTION)?)?;
    if end - start > MAX_BYTES as u64 {
        return None;
    }
    let mut decoder = XzDecoder::in_heap_with_alloc_dict_size(0, MAX_DICTIONARY_BYTES);
    let (mut input, mut output) = (vec![0; BYTES_PER_STEP], vec![0; BYTES_PER_STEP]);
    let (mut unpacked, mut pacer) = (Vec::new(), Pacer::new());
    while unpacked.len() <= MAX_BYTES {
        pacer.pause_if_due();
        let input = &mut input[..BYTES_PER_STEP.min((end - start) as usize)];
        file.fill(input, start)?;
        match decoder.decode(input, &mut output).ok()? {
            XzNextBlockResult::NeedMoreData(0, 0) => return None,
            XzNextBlockResult::NeedMoreData(read, written) => {
                start += read as u64;
                unpacked.extend_from_slice(&output[..written]);
            }
            XzNextBlockResult::EndOfStream(_, written) => {
                unpacked.extend_from_slice(&output[..written]);
                unpacked.shrink_to_fit();
                return Some(Arc::new(unpacked));
            }
        }
    }
    None
}
