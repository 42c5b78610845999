//! Arm's snapshot folders, as Arm Development Studio, CSAL and OpenCSD's tests have them.
//!
//! `snapshot.ini` lists device files and names `trace.ini`. A device is a core, with dumps of its
//! memory, or a trace source, with its registers. `trace.ini` lists buffers, and says which source
//! writes to which buffer and traces which core.

mod ini;
mod memory;

use std::io;
use std::sync::Arc;

use runlag_text::escape;

use self::ini::{Ini, Section};
use self::memory::Memory;
use super::{
    Buffer, Capture, Framing, Identity, Opened, Protocol, Recent, Setup, ThreadIds, Timebase, Unit,
    UnitStream, UnknownIds, Unsupported, etm3, etm4,
};
use crate::{Image, Sideband, Source, Storage, Stream};

/// Real snapshots have some tens of devices.
const MAX_DEVICES: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}", shown(.file))]
    Read { file: String, source: io::Error },
    #[error("{}: line {line} is neither a [section] nor a key=value in one", shown(.file))]
    Syntax { file: String, line: usize },
    #[error("{} has no {}", shown(.file), shown(.what))]
    Missing { file: String, what: String },
    #[error("{}: {} cannot be '{}'", shown(.file), shown(.key), shown(.value))]
    Invalid { file: String, key: String, value: String },
    #[error("{}: {cause}", shown(.device))]
    Unsupported { device: String, cause: Unsupported },
    #[error("a snapshot may have at most {1} {0}")]
    TooMany(&'static str, usize),
}

fn shown(name: &str) -> String {
    escape(name.as_bytes()).to_string()
}

/// A snapshot's files, by the names that it gives them.
pub trait Folder {
    fn size(&self, name: &str) -> io::Result<u64>;
    fn text(&self, name: &str) -> io::Result<String>;
    fn trace(&self, name: &str) -> io::Result<Arc<dyn Storage>>;
    fn image(&self, name: &str) -> Image;
}

struct Device {
    name: String,
    /// In upper case.
    kind: String,
    is_core: bool,
    ini: Ini,
}

/// The snapshot's memory, and a stream for each source that has a buffer.
pub fn open(folder: &impl Folder) -> Result<(Sideband, Opened), Error> {
    let load = |file: &str| Ini::parse(file, &folder.text(file).map_err(unreadable(file))?);
    let index = load("snapshot.ini")?;
    let files = &index.section("device_list")?.entries;
    if files.len() > MAX_DEVICES {
        return Err(Error::TooMany("devices", MAX_DEVICES));
    }
    let devices = files.iter().map(|(_, file)| Device::new(load(file)?));
    let devices = devices.collect::<Result<Vec<_>, _>>()?;
    let trace = load(index.section("trace")?.text("metadata")?)?;
    let (mut notes, mut unknown_ids, recent) =
        (Vec::new(), UnknownIds::default(), Arc::new(Recent::default()));
    let mut memory = Memory::new(folder, devices.iter().filter(|it| it.is_core), &mut notes)?;
    let mut streams: Vec<Box<dyn Stream>> = Vec::new();

    let sections = trace.section("trace_buffers")?.text("buffers")?.split(',').map(str::trim);
    let sections = sections.filter(|name| !name.is_empty());
    let sections: Vec<_> = sections.map(|name| trace.section(name)).collect::<Result<_, _>>()?;
    if sections.len() > MAX_DEVICES {
        return Err(Error::TooMany("buffers", MAX_DEVICES));
    }
    let assigned = trace.entries("source_buffers");
    for section in &sections {
        let (name, file) = (section.text("name")?, section.text("file")?);
        let writes_here = |device: &&Device| match assigned {
            [] => sections.len() == 1,
            _ => assigned.iter().any(|(source, buffer)| *source == device.name && buffer == name),
        };
        let (mut units, mut known) = (Vec::new(), 0);
        for source in devices.iter().filter(|it| !it.is_core).filter(writes_here) {
            let pairs = trace.entries("core_trace_sources").iter();
            let mut cores = pairs.filter(|(_, traced_by)| *traced_by == source.name);
            let core = cores.find_map(|(core, _)| devices.iter().find(|it| it.name == *core));
            if let Some(unit) = source.unit(core)? {
                known |= 1 << unit.trace_id;
                units.push((unit, core));
            } else {
                known |= source.software_trace_id().map_or(u128::MAX, |id| 1 << id);
                let (name, kind) = (shown(&source.name), shown(&source.kind));
                notes.push(format!("{name} is left out: {kind} is not instruction trace"));
            }
        }
        if units.is_empty() {
            continue;
        }
        let size = folder.size(file).map_err(unreadable(file))?;
        let storage = folder.trace(file).map_err(unreadable(file))?;
        let mut start = vec![0; size.min(4096) as usize];
        storage.read_at(0, &mut start).map_err(unreadable(file))?;
        let buffer = Arc::new(Buffer::new(storage, 0..size, framing(section, &start)?));
        unknown_ids.watch(&buffer, known);
        for (unit, core) in units {
            let identity = Identity { ids: ThreadIds::ContextId, processes: memory.of(core) };
            let timebase =
                if unit.protocol.has_timestamps() { Timebase::Relative } else { Timebase::None };
            let setup = Setup { identity, timebase, is_tolerant: true };
            let name =
                format!("{}:{:x}", shown(file).replace(char::is_whitespace, "_"), unit.trace_id);
            let capture = Capture {
                buffer: buffer.clone(),
                unit,
                thread: None,
                time: None,
                is_truncated: false,
            };
            let source = Source { name, ..Source::default() };
            streams.push(Box::new(UnitStream::new(source, setup, &recent, [capture].into_iter())));
        }
    }
    if streams.is_empty() {
        notes.push("no ETM, PTM or ETE source of the snapshot writes to one of its buffers".into());
    }
    Ok((memory.into_sideband(), Opened { streams, notes, unknown_ids }))
}

fn unreadable(file: &str) -> impl Fn(io::Error) -> Error {
    |source| Error::Read { file: file.to_owned(), source }
}

fn framing(buffer: &Section, start: &[u8]) -> Result<Option<Framing>, Error> {
    match buffer.text("format")?.to_ascii_lowercase().as_str() {
        "source_data" => Ok(None),
        "coresight" => Ok(Some(Framing::of(start))),
        "dstream_coresight" => Ok(Some(Framing::Dstream)),
        _ => Err(buffer.invalid("format")),
    }
}

impl Device {
    fn new(ini: Ini) -> Result<Self, Error> {
        let device = ini.section("device")?;
        Ok(Self {
            name: device.text("name")?.to_owned(),
            kind: device.get("type").unwrap_or_default().to_ascii_uppercase(),
            is_core: !device.get("class").is_some_and(|it| it.eq_ignore_ascii_case("trace_source")),
            ini,
        })
    }

    fn is_m_profile(&self) -> bool {
        let architecture = self.kind.starts_with("ARMV") && self.kind.contains("-M");
        architecture || self.kind.starts_with("CORTEX-M")
    }

    /// `None` for a source that does not trace instructions.
    fn unit(&self, core: Option<&Device>) -> Result<Option<Unit>, Error> {
        let is = |prefixes: &[&str]| prefixes.iter().any(|prefix| self.kind.starts_with(prefix));
        let (is_ete, is_etm4) = (is(&["ETE"]), is(&["ETM4", "ETMV4"]));
        if !is_ete && !is(&["ETM", "PTM", "PFT"]) {
            return Ok(None);
        }
        let registers = self.ini.section("regs")?;
        let needed = |name| registers.number(name).map(|value| value as u32);
        let optional =
            |name, default| Ok(registers.optional_number(name)?.unwrap_or(default) as u32);
        let (trace_id, protocol) = if core.is_some_and(Self::is_m_profile) {
            (0, Err(Unsupported::MProfile))
        } else if is_ete || is_etm4 {
            let config = etm4::Config::new(etm4::Registers {
                configr: needed("TRCCONFIGR")?,
                idr0: needed("TRCIDR0")?,
                idr1: optional("TRCIDR1", if is_ete { 0xff0 } else { 0x400 })?,
                idr2: needed("TRCIDR2")?,
                idr8: optional("TRCIDR8", 0)?,
                devarch: optional("TRCDEVARCH", 0)?,
            });
            (needed("TRCTRACEIDR")?, config.map(Protocol::Etm4))
        } else {
            let (control, ccer, idr) = (needed("ETMCR")?, needed("ETMCCER")?, needed("ETMIDR")?);
            let config = etm3::Config::new(etm3::Registers { control, ccer, idr });
            (needed("ETMTRACEIDR")?, config.map(Protocol::Etm3))
        };
        let protocol =
            protocol.map_err(|cause| Error::Unsupported { device: self.name.clone(), cause })?;
        Ok(Some(Unit { trace_id: trace_id as u8 & 0x7f, protocol }))
    }

    /// The id of an ITM or STM.
    fn software_trace_id(&self) -> Option<u64> {
        let registers = self.ini.find("regs")?;
        let control = ["ITMTCR", "STMTCSR"].iter().find_map(|name| registers.number(name).ok())?;
        Some(control >> 16 & 0x7f)
    }
}
