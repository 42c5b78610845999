//! Puts the running kernel's field offsets into the programs' load instructions.

use object::{Object, ObjectSection, SectionKind};
use runlag_layout::Field;

use crate::Error;
use crate::error::During;

/// `dst = *(size *)(src + offset)`, once the size bits are masked off.
const LOAD: u8 = 0x61;
const SIZE_BITS: u8 = 0x18;

pub fn relocate(object: &[u8], offsets: &[(Field, u32)]) -> Result<Vec<u8>, Error> {
    const ACTION: &str = "fit the eBPF programs to this kernel";
    let file = object::File::parse(object).map_err(|error| error.to_string()).during(ACTION)?;
    let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
    let mut patched = object.to_vec();
    for (start, size) in code.filter_map(|section| section.file_range()) {
        for instruction in patched[start as usize..][..size as usize].chunks_exact_mut(8) {
            let placeholder = i16::from_le_bytes([instruction[2], instruction[3]]);
            if instruction[0] & !SIZE_BITS != LOAD || placeholder < Field::FIRST_PLACEHOLDER {
                continue;
            }
            // A field that this kernel lacks is read only in code that the verifier finds dead.
            let known = offsets.iter().find(|(field, _)| field.placeholder() == placeholder);
            let offset = i16::try_from(known.map_or(0, |&(_, offset)| offset)).during(ACTION)?;
            instruction[2..4].copy_from_slice(&offset.to_le_bytes());
        }
    }
    Ok(patched)
}
