//! Any bytes as each section that a stripped file's names come from, in an ELF file that is otherwise
//! sound: Go's table, MiniDebugInfo, the debug link and the unwind tables.

#![no_main]

use std::io::Write;

use runlag_symbols::{Address, Binary, Mapping, Symbolizer, VersionedFile};

const SECTIONS: [&[&str]; 5] = [
    &[".gopclntab", ".go.module"],
    &[".data.rel.ro", ".go.buildinfo"],
    &[".gnu_debugdata"],
    &[".gnu_debuglink"],
    &[".eh_frame_hdr", ".eh_frame"],
];
const CODE_BYTES: u64 = 4096;

/// The headers count as its code, and all of `sections` hold `contents`.
fn elf(sections: &[&str], contents: &[u8]) -> Vec<u8> {
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0".to_vec();
    let mut put = |words: &[u64]| file.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    let count = sections.len() as u64 + 3;
    put(&[0, 64, 120, 64 << 32 | 56 << 48, 1 | 64 << 16 | count << 32 | 1 << 48]);
    put(&[1 | 5 << 32, 0, 0, 0, CODE_BYTES, CODE_BYTES, 1]);
    put(&[0; 8]);
    let (mut names, names_at) = (b"\0.text\0".to_vec(), CODE_BYTES / 2);
    put(&[3 << 32, 0, 0, names_at, 256, 0, 1, 0]);
    put(&[1 | 1 << 32, 6, 0, 0, CODE_BYTES, 0, 1, 0]);
    for name in sections {
        put(&[
            names.len() as u64 | 1 << 32,
            2,
            CODE_BYTES,
            CODE_BYTES,
            contents.len() as u64,
            0,
            1,
            0,
        ]);
        names.extend(name.bytes().chain([0]));
    }
    file.resize(names_at as usize, 0);
    file.extend(names);
    file.resize(CODE_BYTES as usize, 0);
    file.extend(contents);
    file
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((kind, contents)) = bytes.split_first() else { return };
    let bytes = elf(SECTIONS[usize::from(*kind) % SECTIONS.len()], contents);
    let offsets = (0..CODE_BYTES).step_by(251);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&bytes).unwrap();
    let (file, binary) = (VersionedFile::new(file), Binary::from_bytes(bytes));
    assert_eq!(binary.address_of(1), Some(1));
    offsets.clone().for_each(|offset| drop(binary.name_at_offset(offset)));
    let mapping = &Mapping { path: b"/none/app".into(), ..Mapping::default() };
    let addresses =
        offsets.map(|address| Address::Mapped { address, mapping, file: file.as_ref() });
    Symbolizer::live().symbolize(&addresses.collect::<Vec<_>>());
});
