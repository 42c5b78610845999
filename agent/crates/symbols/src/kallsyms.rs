//! The format of /proc/kallsyms.

use std::io::BufRead;
use std::sync::Arc;

use crate::table::{Binding, Entry, Symbols};

/// No kernel function is this long, but the last of a module has nothing behind it.
const LONGEST_FUNCTION: u64 = 1 << 20;

/// `ADDRESS TYPE NAME [MODULE]`.
pub(crate) struct Line<'a> {
    pub address: u64,
    binding: Binding,
    pub name: &'a [u8],
    /// In its brackets. Empty for the kernel itself.
    pub module: &'a [u8],
}

impl<'a> Line<'a> {
    /// `None` for data, and for addresses that were hidden as 0.
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.split(u8::is_ascii_whitespace);
        let digits = fields.next()?;
        let binding = match fields.next()? {
            b"T" => Binding::Global,
            b"t" => Binding::Local,
            b"W" | b"w" => Binding::Weak,
            _ => return None,
        };
        let address = u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?;
        let (name, module) = (fields.next()?, fields.next().unwrap_or_default());
        (address != 0).then_some(Self { address, binding, name, module })
    }
}

/// Visits the symbols of code.
pub(crate) fn for_each_line(mut kallsyms: impl BufRead, mut visit: impl FnMut(&Line)) {
    let mut text = Vec::new();
    while kallsyms.read_until(b'\n', &mut text).is_ok_and(|len| len > 0) {
        if let Some(line) = Line::parse(&text) {
            visit(&line);
        }
        text.clear();
    }
}

#[derive(Default)]
pub(crate) struct TableBuilder {
    pub entries: Vec<Entry>,
    text: Vec<u8>,
}

impl TableBuilder {
    pub fn add(&mut self, line: &Line) {
        let Ok(name) = self.text.len().try_into() else { return };
        self.text.extend_from_slice(line.name);
        self.text.push(0);
        let (start, index, mut binding) = (line.address, self.entries.len() as u32, line.binding);
        // Among a kernel's aliases perf takes the last: __x64_sys_vfork, not __ia32_sys_vfork.
        if let Some(alias) = self.entries.last_mut().filter(|last| last.start == start) {
            (alias.binding, binding) = (Binding::Weak, Binding::Global);
        }
        let end = start.saturating_add(LONGEST_FUNCTION);
        self.entries.push(Entry { start, end, name, index, is_sized: false, binding });
    }

    pub fn finish(mut self) -> Symbols {
        self.entries.shrink_to_fit();
        self.text.shrink_to_fit();
        Symbols::new(self.entries, Arc::new(self.text), 0)
    }
}

impl Symbols {
    /// Reads the text of /proc/kallsyms. Addresses that were hidden as 0 are left out.
    pub fn from_kallsyms(text: impl BufRead) -> Self {
        let mut table = TableBuilder::default();
        for_each_line(text, |line| table.add(line));
        table.finish()
    }
}
