//! Any bytes as an ELF file, loaded and scanned, and as kallsyms.

#![no_main]

use std::io::Write;

use runlag_symbols::{Address, Binary, Mapping, Symbolizer, Symbols, VersionedFile};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (binary, kallsyms) = (Binary::from_bytes(bytes.to_vec()), Symbols::from_kallsyms(bytes));
    let offsets = (0..bytes.len() as u64).step_by(61);
    for offset in offsets.clone() {
        let address = binary.address_of(offset).unwrap_or(offset);
        let _ = binary.at_address(address);
        let _ = [binary.symbols(), &kallsyms].map(|symbols| symbols.at(address)?.name());
    }

    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let mapping = &Mapping { path: b"/none/app".into(), ..Mapping::default() };
    let file = VersionedFile::new(file);
    let addresses =
        offsets.map(|address| Address::Mapped { address, mapping, file: file.as_ref() });
    Symbolizer::live().symbolize(&addresses.collect::<Vec<_>>());
});
