//! CoreSight's defaults and limits. One configuration has to suit every CPU's trace unit.

use std::collections::BTreeMap;

use crate::sysfs::Words;
use crate::terms::Terms;
use crate::{Error, Pmu};

/// A timestamp every 256 cycles interleaves CPUs well enough, in far less trace than one per cycle.
const TIMESTAMP: u64 = 9;
const CONTEXT_IDS: [&str; 3] = ["contextid", "contextid1", "contextid2"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnitKind {
    Etm3,
    Ptm,
    Etm4,
    Ete,
}

impl UnitKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Etm3 => "ETMv3",
            Self::Ptm => "PTM",
            Self::Etm4 => "ETMv4",
            Self::Ete => "ETE",
        }
    }
}

/// One CPU's trace unit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit {
    pub kind: UnitKind,
    /// ETMCCER and ETMIDR, or TRCIDR0, 1, 2 and 8, TRCAUTHSTATUS, and for ETE TRCDEVARCH.
    registers: Vec<u64>,
    time_source: i64,
}

impl Unit {
    fn read(pmu: &Pmu, folder: &str) -> Result<Self, Error> {
        let register = |file: &str| pmu.hex(&format!("{folder}/{file}"));
        let all = |files: &[&str]| {
            let missing = |file| pmu.unreadable(&format!("{folder}/{file}"));
            files.iter().map(|file| register(file).ok_or_else(|| missing(file))).collect()
        };
        if register("trcidr/trcidr0").is_none() {
            let registers: Result<Vec<_>, _> = all(&["mgmt/etmccer", "mgmt/etmidr"]);
            let registers = registers?;
            let kind = if registers[1] & 0x300 == 0x300 { UnitKind::Ptm } else { UnitKind::Etm3 };
            return Ok(Self { kind, registers, time_source: -1 });
        }
        let ids = ["trcidr/trcidr0", "trcidr/trcidr1", "trcidr/trcidr2", "trcidr/trcidr8"];
        let mut registers = all(&[&ids[..], &["mgmt/trcauthstatus"]].concat())?;
        let ete = register("mgmt/trcdevarch").filter(|devarch| devarch & 0xffff == 0x5a13);
        if let Some(devarch) = ete {
            registers.push(devarch);
        }
        let time_source = pmu.text(&format!("{folder}/ts_source")).and_then(|it| it.parse().ok());
        let kind = if ete.is_some() { UnitKind::Ete } else { UnitKind::Etm4 };
        Ok(Self { kind, registers, time_source: time_source.unwrap_or(-1) })
    }

    fn is_v3(&self) -> bool {
        matches!(self.kind, UnitKind::Etm3 | UnitKind::Ptm)
    }

    fn field(&self, register: usize, low: u32, width: u32) -> u64 {
        self.registers[register] >> low & ((1 << width) - 1)
    }

    /// The highest value that the unit and its driver take for a term.
    fn max(&self, term: &str) -> u64 {
        match (term, self.is_v3()) {
            ("timestamp", true) => self.field(0, 22, 1),
            ("cycacc" | "retstack", true) => 1,
            ("contextid1" | "contextid2" | "branch_broadcast" | "preset", true) => 0,
            ("timestamp", false) if self.field(0, 24, 5) == 0 => 0,
            ("contextid1", false) => (self.field(2, 5, 5) == 4).into(),
            ("contextid2", false) => {
                (self.field(2, 29, 2) != 0 && self.field(2, 10, 5) >= 4).into()
            }
            ("branch_broadcast", false) => self.field(0, 5, 1),
            _ => u64::MAX,
        }
    }

    /// ETMCR or TRCCONFIGR, as the driver sets it. It drops `retstack` where the unit has none.
    fn control(&self, pmu: &Pmu, config: &Words) -> u64 {
        let (bits, has_return_stack): (&[_], _) = if self.is_v3() {
            (
                &[("cycacc", 1 << 12), ("timestamp", 1 << 28), ("retstack", 1 << 29)],
                self.field(0, 23, 1),
            )
        } else {
            const BITS: [(&str, u64); 6] = [
                ("branch_broadcast", 1 << 3),
                ("cycacc", 1 << 4),
                ("contextid1", 1 << 6),
                ("contextid2", 1 << 7 | 1 << 15),
                ("timestamp", 1 << 11),
                ("retstack", 1 << 12),
            ];
            (&BITS, self.field(0, 9, 1))
        };
        let is_set = |term| match term {
            "retstack" => pmu.get(config, term) & has_return_stack != 0,
            "contextid1" if pmu.mask(term) == 0 => pmu.get(config, "contextid") != 0,
            _ => pmu.get(config, term) != 0,
        };
        bits.iter().filter(|(term, _)| is_set(term)).map(|(_, bits)| bits).sum()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoreSight {
    pub units: BTreeMap<u32, Unit>,
    /// False with TRBE, where each CPU writes into its own ring.
    pub shares_sink: bool,
}

impl CoreSight {
    pub(crate) fn configure(
        terms: &mut Terms,
        sink: Option<&str>,
        is_per_thread: bool,
    ) -> Result<Self, Error> {
        let pmu = terms.pmu;
        let mut units = BTreeMap::new();
        for folder in pmu.list("") {
            let cpu = folder.strip_prefix("cpu").and_then(|cpu| cpu.parse::<u32>().ok());
            // The driver asks the CPU itself for the registers, and shows garbage if it is offline.
            if let Some(cpu) = cpu.filter(|cpu| !pmu.is_offline(*cpu)) {
                units.insert(cpu, Unit::read(pmu, &folder)?);
            }
        }
        let sinks = pmu.list("sinks");
        if units.is_empty() || sinks.is_empty() {
            let what = if units.is_empty() { "trace unit" } else { "sink" };
            return Err(Error::NoHardware(format!("{what} under cs_etm")));
        }
        if let Some(sink) = sink {
            let id = pmu.hex(&format!("sinks/{sink}")).ok_or_else(|| {
                Error::Term(format!("there is no sink {sink}; there are {}", sinks.join(", ")))
            })?;
            terms.choose("sinkid", id)?;
        }

        // `contextid` is another name for whichever register the kernel keeps the pid in.
        let is_at_el2 = pmu.mask("contextid") == pmu.mask("contextid2");
        let pid_register = if is_at_el2 { "contextid2" } else { "contextid1" };
        let max = |term: &str| {
            let term = if term == "contextid" { pid_register } else { term };
            units.iter().map(|(cpu, unit)| (unit.max(term), *cpu)).min().unwrap_or_default()
        };
        let is_wide = pmu.mask("timestamp").count_ones() > 1;
        terms.default_to("timestamp", max("timestamp").0.min(if is_wide { TIMESTAMP } else { 1 }));
        // A thread's own ring says whose trace it is.
        if !is_per_thread && !CONTEXT_IDS.iter().any(|term| terms.is_chosen(term)) {
            terms.default_to("contextid", max("contextid").0);
        }
        // The driver would find fault only as tracing starts, and not say with what.
        for term in pmu.fields.keys() {
            let (value, (max, cpu)) = (terms.get(term), max(term));
            if value > max {
                let kind = units[&cpu].kind.name();
                return Err(Error::Term(format!(
                    "{term}={value}: the {kind} unit of CPU {cpu} takes at most {max}"
                )));
            }
        }
        if terms.get("contextid2") != 0 && !is_at_el2 {
            return Err(Error::Term("contextid2 needs a kernel that runs at EL2".into()));
        }

        let id = terms.get("sinkid");
        let is_used = |sink: &&String| id == 0 || pmu.hex(&format!("sinks/{sink}")) == Some(id);
        let own_sinks = sinks.iter().filter(is_used).filter(|it| it.starts_with("trbe")).count();
        let shares_sink = own_sinks < if id == 0 { units.len() } else { 1 };
        Ok(Self { units, shares_sink })
    }

    pub fn has_kernel_time(&self) -> bool {
        self.units.values().all(|unit| unit.time_source == 1)
    }

    /// The words of perf's `AUXTRACE_INFO`, version 2.
    pub(crate) fn info(
        &self,
        pmu: &Pmu,
        config: &Words,
        cpus: &[u32],
        is_snapshot: bool,
    ) -> Vec<u64> {
        let units = Vec::from_iter(self.units.iter().filter(|(cpu, _)| cpus.contains(cpu)));
        let mut words = vec![2, u64::from(pmu.number) << 32 | units.len() as u64];
        words.push(is_snapshot.into());
        for (&cpu, unit) in units {
            let magic = match unit.kind {
                UnitKind::Etm3 | UnitKind::Ptm => 0x3030_3030_3030_3030,
                UnitKind::Etm4 => 0x4040_4040_4040_4040,
                UnitKind::Ete => 0x5050_5050_5050_5050,
            };
            // Kernels that assign trace ids themselves announce them in records.
            let trace_id = 0x10 + 2 * u64::from(cpu);
            let mut block = [&[unit.control(pmu, config), trace_id][..], &unit.registers].concat();
            if !unit.is_v3() {
                block.push(unit.time_source as u64);
            }
            words.extend([magic, cpu.into(), block.len() as u64]);
            words.extend(block);
        }
        words
    }
}
