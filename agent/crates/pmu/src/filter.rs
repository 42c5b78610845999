//! Address filters: from perf's syntax, which has symbols, to the kernel's, which has offsets.

use std::fs;
use std::path::Path;

use runlag_symbols::{Binary, Symbols};
use runlag_text::escape;

use crate::spec::number;
use crate::{Error, Plan};

/// Resolves `ACTION START [/ SIZE] [@ FILE]`, several with commas between. `START` is a number, a
/// symbol, or `*` for a whole file; `SIZE` is a number, or the last symbol to include.
pub(crate) fn resolve(text: &str, plan: &Plan, is_per_task: bool) -> Result<String, Error> {
    let filters = text.split(',').map(str::trim).filter(|filter| !filter.is_empty());
    let resolve = |filter: &str| {
        let failure = |why| Error::Filter(format!("{}: {why}", escape(filter.as_bytes())));
        resolve_one(filter, plan, is_per_task).map_err(failure)
    };
    let filters = filters.map(resolve).collect::<Result<Vec<_>, _>>()?;
    let most = plan.pmu.decimal("nr_addr_filters").unwrap_or(0);
    if filters.len() > most as usize {
        return Err(Error::Filter(format!("this hardware has room for {most}")));
    }
    Ok(filters.join(","))
}

fn resolve_one(filter: &str, plan: &Plan, is_per_task: bool) -> Result<String, String> {
    let (rest, file) = filter.split_once('@').map_or((filter, None), |(it, file)| (it, Some(file)));
    let (action, span) = rest.split_once(' ').unwrap_or((rest, ""));
    let (action, is_range) = match action {
        "filter" => (action, true),
        "tracestop" => ("stop", true),
        "start" | "stop" => (action, false),
        _ => return Err("expected filter, tracestop, start or stop, then what and @FILE".into()),
    };
    let (start, size) = span.split_once('/').map_or((span, None), |(it, size)| (it, Some(size)));
    let Some(file) = file else {
        if !plan.traces_kernel() {
            return Err("without @FILE it is about the kernel, which is not being traced".into());
        }
        let symbols = Symbols::from_kallsyms(fs::read("/proc/kallsyms").unwrap_or_default());
        let span = locate(start.trim(), size.map(str::trim), is_range, &symbols, Some)?;
        return Ok(format!("{action} {span}"));
    };
    if !is_per_task {
        return Err("the kernel filters by file only for chosen processes".into());
    }
    let path = Path::new(file.trim()).canonicalize().map_err(|error| error.to_string())?;
    let name = path.to_str().filter(|name| !name.contains([' ', ',', '\n']));
    let name = name.ok_or("the kernel takes no path with a space or a comma in it")?;
    let binary = Binary::open(&path).map_err(|error| error.to_string())?;
    let span = match start.trim() {
        "*" if is_range => format!("0x0/{:#x}", binary.bytes().len()),
        start => {
            let offset_of = |address| binary.offset_of(address);
            locate(start, size.map(str::trim), is_range, binary.symbols(), offset_of)?
        }
    };
    Ok(format!("{action} {span}@{name}"))
}

fn locate(
    start: &str,
    size: Option<&str>,
    is_range: bool,
    symbols: &Symbols,
    offset_of: impl Fn(u64) -> Option<u64>,
) -> Result<String, String> {
    let function = |name: &str| {
        let symbol = symbols.address_of(name.as_bytes()).and_then(|address| symbols.at(address));
        let span = symbol.and_then(|it| Some((offset_of(it.start)?, it.end - it.start)));
        span.ok_or_else(|| format!("there is no function {}", escape(name.as_bytes())))
    };
    let (start, own_size) =
        number(start).map_or_else(|| function(start), |start| Ok((start, 0)))?;
    let size = match size.map(|size| number(size).ok_or(size)) {
        _ if !is_range => return Ok(format!("{start:#x}")),
        None => own_size,
        Some(Ok(size)) => size,
        Some(Err(last)) => function(last).map(|(at, size)| (at + size).saturating_sub(start))?,
    };
    if size == 0 {
        return Err("the range is empty; give its size after a /".into());
    }
    Ok(format!("{start:#x}/{size:#x}"))
}
