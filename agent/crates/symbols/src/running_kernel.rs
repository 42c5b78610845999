//! The names of the running kernel's functions, which change as modules come and go.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use crate::kallsyms::{TableBuilder, for_each_line};
use crate::mapping::{Inode, Mapping};
use crate::pacer::Pacer;
use crate::table::Symbols;

const SMALLEST_PAGE: u64 = 4096;

pub(crate) struct RunningKernel {
    symbols: Symbols,
    /// The kernel's own code, whose symbols never change.
    text: Range<u64>,
    /// As they were just before `symbols` was read.
    modules: Vec<Mapping>,
}

impl RunningKernel {
    pub fn read() -> Self {
        let modules = loaded_modules();
        let (symbols, text) = match File::open("/proc/kallsyms") {
            Ok(file) => parse(BufReader::new(file)),
            Err(_) => Default::default(),
        };
        Self { symbols, text, modules }
    }

    /// Whether a module has come or gone that could matter to one of `addresses`.
    pub fn is_stale_for(&self, addresses: &[u64]) -> bool {
        addresses.iter().any(|address| !self.text.contains(address))
            && loaded_modules() != self.modules
    }

    pub fn name(&self, address: u64) -> Option<String> {
        self.symbols.at(address)?.name()
    }
}

/// Each with its name as its path. A module that is loaded again has another inode, and one that is
/// still loading has none, as it is about to lose some of its symbols.
pub fn loaded_modules() -> Vec<Mapping> {
    let parse = |line: &str| {
        let [name, size, _, _, state, address, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let start = u64::from_str_radix(address.strip_prefix("0x")?, 16).ok()?;
        let folder = fs::metadata(format!("/sys/module/{name}")).ok().filter(|_| state == "Live");
        Some(Mapping {
            span: start..start.saturating_add(size.parse().ok()?),
            path: name.into(),
            inode: folder.map(|folder| Inode { device: folder.dev(), number: folder.ino() }),
            ..Mapping::default()
        })
    };
    fs::read_to_string("/proc/modules").unwrap_or_default().lines().filter_map(parse).collect()
}

/// The functions of the kernel and its modules, and the addresses of the kernel's own code.
///
/// kallsyms gives no sizes, and other code can appear behind the last function of a module, so that
/// one is taken to end with its page. BPF programs and trampolines come and go without a sign, so
/// they get no names.
fn parse(kallsyms: impl BufRead) -> (Symbols, Range<u64>) {
    let (mut table, mut text, mut pacer) = (TableBuilder::default(), 0..0, Pacer::new());
    // Where each module's entries begin.
    let (mut firsts, mut module) = (vec![0], Vec::new());
    for_each_line(kallsyms, |line| {
        pacer.pause_if_due();
        match line.name {
            b"_stext" => text.start = line.address,
            b"_etext" => text.end = line.address,
            _ => {}
        }
        let is_freed_after_boot = line.module.is_empty() && text.end != 0;
        let is_generated = line.module == b"[bpf]" || line.module.starts_with(b"[__builtin__");
        let is_padding = line.name.starts_with(b"__pfx_");
        if is_freed_after_boot || is_generated || is_padding {
            return;
        }
        if line.module != module {
            firsts.push(table.entries.len());
            module = line.module.into();
        }
        table.add(line);
    });
    firsts.push(table.entries.len());
    for bounds in firsts.windows(2) {
        let entries = &mut table.entries[bounds[0]..bounds[1]];
        let Some(last) = entries.iter().map(|entry| entry.start).max() else { continue };
        let end = if text.contains(&last) { text.end } else { last | (SMALLEST_PAGE - 1) };
        for entry in entries {
            entry.end = entry.end.min(end);
        }
    }
    (table.finish(), text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_kallsyms_did_not_list_does_not_get_its_neighbour_s_name() {
        let kallsyms = "1000 T _stext\n1100 T last\n3000 T _etext\n4000 t early_setup\n\
                        a100 t second\t[m]\n8000 t first\t[m]\nc000 t bpf_prog_1\t[bpf]\n";
        let (symbols, text) = parse(kallsyms.as_bytes());
        let name = |address| symbols.at(address).and_then(|symbol| symbol.name());
        assert_eq!(text, 0x1000..0x3000);
        assert_eq!(
            [0x2fff, 0xa0ff, 0xa200].map(|it| name(it).unwrap()),
            ["last", "first", "second"]
        );
        assert_eq!([0x3000, 0x4001, 0xb000, 0xc001].map(name), [None, None, None, None]);
    }
}
