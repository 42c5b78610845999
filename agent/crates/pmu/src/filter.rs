//! Address filters: from perf's syntax, which has symbols, to the kernel's, which has offsets.

use std::fs;
use std::path::Path;

use runlag_symbols::{Binary, Symbols};
use runlag_text::escape;

use crate::spec::number;
use crate::{Error, Kind, Plan};

/// `ACTION START [/ SIZE] [@ FILE]`. `START` is a number, a symbol, or `*` for a whole file; `SIZE`
/// is a number, or the last symbol to include.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter<'a> {
    /// As the kernel calls it.
    action: &'a str,
    is_range: bool,
    start: &'a str,
    size: Option<&'a str>,
    file: Option<&'a str>,
}

/// Resolves filters with commas between them.
pub(crate) fn resolve(text: &str, plan: &Plan, is_per_task: bool) -> Result<String, Error> {
    let filters = text.split(',').map(str::trim).filter(|filter| !filter.is_empty());
    let resolve = |filter: &str| {
        let failure = |why| Error::Filter(format!("{}: {why}", escape(filter.as_bytes())));
        Filter::parse(filter).and_then(|it| it.resolve(plan, is_per_task)).map_err(failure)
    };
    let parsed = filters.clone().filter_map(|filter| Filter::parse(filter).ok());
    let are_ranges = Vec::from_iter(parsed.map(|filter| filter.is_range));
    let filters = filters.map(resolve).collect::<Result<Vec<_>, _>>()?;
    if are_ranges.contains(&true) && are_ranges.contains(&false) {
        return Err(Error::Filter("the kernel does not take filter beside start or stop".into()));
    }
    let max = plan.pmu.decimal("nr_addr_filters").unwrap_or(0);
    if filters.len() > max as usize {
        return Err(Error::Filter(format!("too many filters: this hardware supports {max}")));
    }
    Ok(filters.join(","))
}

fn split(text: &str, at: impl Fn(char) -> bool) -> (&str, Option<&str>) {
    text.split_once(at).map_or((text.trim(), None), |(it, rest)| (it.trim(), Some(rest.trim())))
}

impl<'a> Filter<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let (rest, file) = split(text, |it| it == '@');
        let (action, span) = split(rest, char::is_whitespace);
        let (start, size) = split(span.unwrap_or_default(), |it| it == '/');
        let (action, is_range) = match action {
            "filter" if !start.is_empty() => (action, true),
            "tracestop" if !start.is_empty() => ("stop", true),
            "start" | "stop" if !start.is_empty() => (action, false),
            _ => {
                return Err("expected filter, tracestop, start or stop, then a function or address, as in 'filter main @ /bin/ls'".into());
            }
        };
        if size.is_some() && (!is_range || start == "*") {
            return Err("only a range from an address or a function takes a size".into());
        }
        Ok(Self { action, is_range, start, size, file })
    }

    fn resolve(&self, plan: &Plan, is_per_task: bool) -> Result<String, String> {
        match (plan.pmu.kind, self.action, self.is_range) {
            (Kind::IntelPt, _, false) => {
                return Err("Intel PT has only filter and tracestop".into());
            }
            (Kind::CoreSight, "stop", true) => {
                return Err("CoreSight has only filter, start and stop".into());
            }
            _ => {}
        }
        let Some(file) = self.file else {
            if !plan.traces_kernel() {
                return Err(
                    "without @FILE it applies to the kernel, which is not being traced; add @FILE"
                        .into(),
                );
            }
            let symbols =
                Symbols::from_kallsyms(&fs::read("/proc/kallsyms").unwrap_or_default()[..]);
            return self.locate(&symbols, Some);
        };
        if !is_per_task {
            return Err(
                "the kernel filters by file only for chosen processes; select some by pid".into()
            );
        }
        let path = Path::new(file).canonicalize().map_err(|error| error.to_string())?;
        let name = path.to_str().filter(|name| !name.contains([' ', ',', '\n']));
        let name =
            name.ok_or("the kernel does not accept a path that contains a space or a comma")?;
        let binary = Binary::open(&path).map_err(|error| error.to_string())?;
        let located = match self.start {
            "*" if self.is_range => format!("{} 0x0/{:#x}", self.action, binary.bytes().len()),
            _ => self.locate(binary.symbols(), |address| binary.offset_of(address))?,
        };
        Ok(format!("{located}@{name}"))
    }

    /// The filter in the kernel's syntax, without its file.
    pub fn locate(
        &self,
        symbols: &Symbols,
        offset_of: impl Fn(u64) -> Option<u64>,
    ) -> Result<String, String> {
        let function = |name: &str| {
            let symbol = symbols.address_of(name.as_bytes()).and_then(|it| symbols.at(it));
            let span = symbol.and_then(|it| Some((offset_of(it.start)?, it.end - it.start)));
            span.ok_or_else(|| format!("there is no function {}", escape(name.as_bytes())))
        };
        let (start, own_size) =
            number(self.start).map_or_else(|| function(self.start), |start| Ok((start, 0)))?;
        let size = match self.size.map(|size| number(size).ok_or(size)) {
            _ if !self.is_range => return Ok(format!("{} {start:#x}", self.action)),
            None => own_size,
            Some(Ok(size)) => size,
            Some(Err(last)) => {
                function(last).map(|(at, size)| at.saturating_add(size).saturating_sub(start))?
            }
        };
        match size.checked_sub(1).map(|last| start.checked_add(last)) {
            None => Err("the range is empty; give its size after a /".into()),
            Some(None) => Err("the range goes past the last address".into()),
            Some(Some(_)) => Ok(format!("{} {start:#x}/{size:#x}", self.action)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_located_or_its_mistake_is_named() {
        let symbols = Symbols::from_kallsyms(b"1000 T a\n1040 T b\n1100 T c\n".as_slice());
        for (text, expected) in [
            ("filter a", "filter 0x1000/0x40"),
            ("filter\ta / b @ /bin/x", "filter 0x1000/0x100"),
            ("tracestop 0x10/32", "stop 0x10/0x20"),
            ("start b", "start 0x1040"),
            ("filter", "expected filter"),
            ("stop a/b", "only a range"),
            ("filter d", "there is no function d"),
            ("filter b/a", "the range is empty"),
            ("filter b/0xffffffffffffffff", "the range goes past"),
        ] {
            let (Ok(found) | Err(found)) =
                Filter::parse(text).and_then(|it| it.locate(&symbols, Some));
            assert!(found.starts_with(expected), "{text}: {found}");
        }
    }
}
