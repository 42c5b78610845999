//! The tracing data feature: where each tracepoint of the recorded kernel keeps its fields.

use runlag_text::until_nul;

use crate::bytes::Put;
use crate::{Cursor, Endianness, Feature, Header};

const MAGIC: &[u8] = b"\x17\x08\x44tracing";

/// A tracepoint's `format` file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Format {
    pub system: String,
    pub name: String,
    /// The `config` of its events.
    pub id: u64,
    fields: Vec<(String, Field)>,
    /// What follows `print fmt: `.
    pub print: String,
}

/// A place in a sample's raw data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub offset: u16,
    pub size: u16,
    pub storage: Storage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Inline,
    /// `__data_loc`: the field holds the value's length, and its offset in the raw data.
    Absolute,
    /// `__rel_loc`: the same, with the offset counted from the field's end.
    Relative,
}

impl Field {
    /// The value of an integer field, sign-extended.
    #[inline(always)]
    pub fn integer(&self, raw: &[u8], endian: Endianness) -> Option<i64> {
        let mut cursor = Cursor::new(raw.get(self.offset.into()..)?, endian);
        // Nearly every field is an `int`, and a jump table would be slower.
        if self.size == 4 {
            return cursor.i32().map(i64::from);
        }
        match self.size {
            8 => cursor.u64().map(|value| value as i64),
            2 => cursor.u16().map(|value| (value as i16).into()),
            1 => cursor.u8().map(|value| (value as i8).into()),
            _ => None,
        }
    }

    /// The bytes of an array or string field, padding included.
    #[inline(always)]
    pub fn bytes<'a>(&self, raw: &'a [u8], endian: Endianness) -> Option<&'a [u8]> {
        let (offset, size) = (usize::from(self.offset), usize::from(self.size));
        let base = match self.storage {
            Storage::Inline => return raw.get(offset..offset + size),
            Storage::Absolute => 0,
            Storage::Relative => offset + size,
        };
        let place = self.integer(raw, endian)? as u32 as usize;
        raw.get(base + (place & 0xffff)..)?.get(..place >> 16)
    }
}

impl Format {
    pub fn parse(system: &str, text: &str) -> Option<Self> {
        let value = |key| text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        Some(Self {
            system: system.to_owned(),
            name: value("name:")?.to_owned(),
            id: value("ID:")?.parse().ok()?,
            fields: text.lines().filter_map(parse_field).collect(),
            print: text.split_once("print fmt:").map_or("", |(_, print)| print.trim()).to_owned(),
        })
    }

    pub fn field(&self, name: &str) -> Option<Field> {
        self.fields.iter().find(|(known, _)| known == name).map(|(_, field)| *field)
    }
}

/// Reads `field:char prev_comm[16]; offset:8; size:16; signed:0;`.
fn parse_field(line: &str) -> Option<(String, Field)> {
    let value = |key| line.split(';').find_map(|part| part.trim().strip_prefix(key));
    let declaration = value("field:")?;
    let without_length = match declaration.strip_suffix(']') {
        Some(array) => array.rsplit_once('[')?.0,
        None => declaration,
    };
    let name = without_length.rsplit([' ', '*']).next()?;
    let storage = match declaration.split(' ').next()? {
        "__data_loc" => Storage::Absolute,
        "__rel_loc" => Storage::Relative,
        _ => Storage::Inline,
    };
    let (offset, size) = (value("offset:")?.parse().ok()?, value("size:")?.parse().ok()?);
    Some((name.to_owned(), Field { offset, size, storage }))
}

impl Header {
    /// The recorded tracepoints' formats. `None` if the feature is missing or damaged.
    pub fn tracepoint_formats(&self) -> Option<Vec<Format>> {
        let mut data = self.cursor(self.feature(Feature::TRACING_DATA)?.strip_prefix(MAGIC)?);
        let (_version, _machine) = (data.c_string()?, data.take(6)?);
        for _ring_layout in ["header_page", "header_event"] {
            data.c_string()?;
            file(&mut data)?;
        }
        for _ftrace_format in 0..data.u32()? {
            file(&mut data)?;
        }
        let mut formats = Vec::new();
        for _ in 0..data.u32()? {
            let system = String::from_utf8_lossy(data.c_string().filter(|name| name.len() < 256)?);
            for _ in 0..data.u32()? {
                let text = String::from_utf8_lossy(until_nul(file(&mut data)?));
                formats.extend(Format::parse(&system, &text));
            }
        }
        Some(formats)
    }

    /// Stores the `format` files of one system's tracepoints, for a 64-bit kernel.
    pub fn set_tracepoint_formats(&mut self, system: &str, formats: &[impl AsRef<str>]) {
        const PAGE: &str = "\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n\
            \tfield: local_t commit;\toffset:8;\tsize:8;\tsigned:1;\n\
            \tfield: int overwrite;\toffset:8;\tsize:1;\tsigned:1;\n\
            \tfield: char data;\toffset:16;\tsize:4080;\tsigned:0;\n";
        let (is_big_endian, long_size, page_size) = (0, 8, 4096);
        let mut data = MAGIC.to_vec();
        data.bytes(b"0.6\0").bytes(&[is_big_endian, long_size]).u32(page_size);
        data.bytes(b"header_page\0").u64(PAGE.len() as u64).bytes(PAGE.as_bytes());
        data.bytes(b"header_event\0").u64(0);
        let (ftrace_formats, systems) = (0, 1);
        data.u32(ftrace_formats).u32(systems).bytes(system.as_bytes()).bytes(&[0]);
        data.u32(formats.len() as u32);
        for format in formats.iter().map(AsRef::as_ref) {
            data.u64(format.len() as u64).bytes(format.as_bytes());
        }
        let (kallsyms, printk_formats, command_lines) = (0, 0, 0);
        data.u32(kallsyms).u32(printk_formats).u64(command_lines);
        self.set_feature(Feature::TRACING_DATA, data);
    }
}

fn file<'a>(data: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let size = data.u64()?;
    data.take(size)
}
