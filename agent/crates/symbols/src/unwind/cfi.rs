//! Reads the one record of `.eh_frame` that describes an address.

use std::ops::Range;
use std::sync::OnceLock;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, EndianSlice, FrameDescriptionEntry,
    LittleEndian, RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
};

use super::pages::Reader;
use super::rule::{Cfa, Expression, Frame, Rule, Saved};
use super::snapshot::{Arch, Registers};
use super::stubs;
use crate::eh_frame::INDEX_HEADER;
use crate::pacer::Pacer;
use crate::read_at::{ReadAt, last_at_most};

const MAX_RECORD_BYTES: u32 = 64 << 10;
/// Real ones take up to 11 bytes.
const MAX_EXPRESSION_BYTES: usize = 32;
/// The most functions of a file without `.eh_frame_hdr`, at 8 bytes each.
const MAX_LISTED: usize = 32 << 10;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

pub(super) enum Index {
    /// The address of `.eh_frame_hdr`.
    Header(u64),
    /// Static programs may have none. Then each function's address and its record's place in
    /// `section` are listed on first use.
    Missing { section: Range<u64>, list: OnceLock<Vec<(u32, u32)>> },
}

/// A function's record (FDE) after the common one (CIE) that it refers to: a small `.eh_frame`.
struct Records {
    bytes: Vec<u8>,
    function: usize,
    bases: BaseAddresses,
}

impl Index {
    pub fn missing(section: Range<u64>) -> Self {
        Self::Missing { section, list: OnceLock::new() }
    }

    pub fn rule_at(
        &self,
        arch: Arch,
        address: u64,
        reader: &Reader,
        context: &mut UnwindContext<usize>,
    ) -> Option<Rule> {
        let records = Records::read(self.record_for(address, reader)?, reader)?;
        let (section, function) = records.parse()?;
        if !function.contains(address) {
            return None;
        }
        if function.is_signal_trampoline() {
            let is_usual = stubs::is_signal_return(arch, reader.file.offset_of(address)?, reader);
            return Some(if is_usual { Rule::SignalReturn } else { Rule::Unknown });
        }
        let row = function.unwind_info_for_address(&section, &records.bases, context, address);
        let returns_by = function.cie().return_address_register().0;
        let rule = row.ok().and_then(|row| rule_of(arch, row, returns_by, &section));
        Some(rule.unwrap_or(Rule::Unknown))
    }

    /// The address of the record of the last function that starts at or before `address`.
    fn record_for(&self, address: u64, reader: &Reader) -> Option<u64> {
        match self {
            Self::Header(header) => {
                let offset = reader.file.offset_of(*header)?;
                let INDEX_HEADER = reader.array(offset)? else { return None };
                let cell = |row: u64, column: u64| {
                    let distance = reader.u32(offset + 12 + row * 8 + column * 4)? as i32;
                    Some(header.wrapping_add_signed(distance.into()))
                };
                cell(last_at_most(reader.u32(offset + 8)?.into(), address, |row| cell(row, 0))?, 1)
            }
            Self::Missing { section, list } => {
                let list = list.get_or_init(|| list_functions(section, reader));
                let next = list.partition_point(|&(start, _)| u64::from(start) <= address);
                section.start.checked_add(list[next.checked_sub(1)?].1.into())
            }
        }
    }
}

fn list_functions(section: &Range<u64>, reader: &Reader) -> Vec<(u32, u32)> {
    let (mut list, mut record, mut pacer) = (Vec::new(), section.start, Pacer::new());
    for _ in 0..MAX_LISTED {
        let length = reader.file.offset_of(record).and_then(|offset| reader.u32(offset));
        let Some(length @ 1..) = length.filter(|_| record < section.end) else { break };
        if let Some(records) = Records::read(record, reader)
            && let Some((_, function)) = records.parse()
            && let Ok(start) = function.initial_address().try_into()
        {
            list.push((start, (record - section.start) as u32));
        }
        record = record.saturating_add(4 + u64::from(length));
        pacer.pause_if_due();
    }
    list.sort_unstable();
    list
}

impl Records {
    fn read(address: u64, reader: &Reader) -> Option<Self> {
        let offset = reader.file.offset_of(address)?;
        let pointer = offset.checked_add(4)?;
        let common = pointer.checked_sub(reader.u32(pointer).filter(|&it| it != 0)?.into())?;
        let mut bytes = Vec::new();
        let mut append = |offset| {
            let (start, length) = (bytes.len(), reader.u32(offset)?);
            if !(4..MAX_RECORD_BYTES).contains(&length) {
                return None;
            }
            bytes.resize(start + 4 + length as usize, 0);
            reader.fill(&mut bytes[start..], offset).map(|()| start)
        };
        let function = append(common).and_then(|_| append(offset))?;
        bytes[function + 4..][..4].copy_from_slice(&(function as u32 + 4).to_le_bytes());
        let bases = BaseAddresses::default().set_eh_frame(address.wrapping_sub(function as u64));
        Some(Self { bytes, function, bases })
    }

    fn parse(&self) -> Option<(EhFrame<Slice<'_>>, FrameDescriptionEntry<Slice<'_>>)> {
        let mut section = EhFrame::new(&self.bytes, LittleEndian);
        section.set_address_size(8);
        // It adds the one instruction that says whether a return address is signed.
        section.set_vendor(gimli::Vendor::AArch64);
        let offset = EhFrameOffset(self.function);
        let function = section.fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset);
        Some((section, function.ok()?))
    }
}

fn rule_of(
    arch: Arch,
    row: &gimli::UnwindTableRow<usize>,
    returns_by: u16,
    section: &EhFrame<Slice>,
) -> Option<Rule> {
    let mut expression_bytes = 0;
    let mut expression = |expression: &UnwindExpression<usize>| {
        expression_bytes += expression.length;
        let bytes =
            expression.get(section).ok().filter(|_| expression_bytes <= MAX_EXPRESSION_BYTES);
        Some(Box::new(Expression(bytes?.0.slice().to_vec())))
    };
    let cfa = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => Cfa::Offset(register.0, *offset),
        CfaRule::Expression(value) => Cfa::Expression(expression(value)?),
    };
    if returns_by != arch.return_address() {
        return None;
    }
    let mut saved = Vec::new();
    for (register, rule) in row.registers().filter(|(register, _)| register.0 < Registers::COUNT) {
        let place = match rule {
            RegisterRule::Undefined if register.0 == returns_by => return Some(Rule::Outermost),
            RegisterRule::SameValue => continue,
            RegisterRule::Offset(distance) => Saved::At((*distance).try_into().ok()?),
            RegisterRule::Register(other) => Saved::InRegister(other.0),
            RegisterRule::Expression(at) => expression(at).map_or(Saved::Lost, Saved::AtExpression),
            _ => Saved::Lost,
        };
        saved.push((register.0, place));
    }
    let mut frame = Frame { cfa, saved: saved.into(), has_frame_pointer: false };
    let record = [arch.frame_pointer(), returns_by].map(|register| frame.distance_of(register));
    frame.has_frame_pointer = match (arch, &frame.cfa, record) {
        (Arch::X86_64, &Cfa::Offset(base, 16), [Some(-16), Some(-8)]) => {
            base == arch.frame_pointer()
        }
        // The platform's convention: these two are saved side by side to make a frame record.
        (Arch::Arm64, _, [Some(pointer), Some(link)]) => link.checked_sub(pointer) == Some(8),
        _ => false,
    };
    Some(Rule::Frame(frame))
}
