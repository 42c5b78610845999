//! Any bytes as an ELF file, and as kallsyms.

#![no_main]

use runlag_symbols::{Binary, Symbols};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let (binary, kallsyms) =
        (Binary::from_bytes(file.to_vec()), Symbols::from_kallsyms(file.to_vec()));
    for offset in (0..file.len() as u64).step_by(61) {
        let address = binary.address_of(offset).unwrap_or(offset);
        let _ = binary.at_address(address);
        let _ = [binary.symbols(), &kallsyms].map(|symbols| symbols.at(address)?.name());
    }
});
