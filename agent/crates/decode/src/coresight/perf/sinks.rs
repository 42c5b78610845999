//! Which trace id means which CPU.
//!
//! Since Linux 6.3 the kernel assigns ids as it needs them and tells in `AUX_OUTPUT_HW_ID` records.
//! From version 0.1 of those, an id is unique only among the CPUs of one sink.

use std::collections::BTreeMap;

use super::Error;
use super::header::Header;
use crate::coresight::Unit;

/// `None` stands for all sinks, where ids are global.
type Sink = Option<u32>;

pub struct Sinks {
    /// Every CPU of the header, with its sink if it has an id.
    cpus: BTreeMap<u32, (Unit, Option<Sink>)>,
    /// A bit for each id in use.
    ids: BTreeMap<Sink, u128>,
}

impl Sinks {
    pub fn new(header: &Header, records: &[(Option<u32>, u64)]) -> Result<Self, Error> {
        let from_header = records.is_empty().then_some(None);
        let units = header.cpus.iter().map(|(&cpu, it)| (cpu, (it.unit, from_header)));
        let mut cpus: BTreeMap<_, _> = units.collect();
        for &(cpu, word) in records {
            if word >> 60 != 0 {
                return Err(Error::IdVersion(word >> 60));
            }
            let cpu = cpu.ok_or(Error::IdWithoutCpu)?;
            let Some((unit, sink)) = cpus.get_mut(&cpu) else { continue };
            let trace_id = word as u8 & 0x7f;
            if sink.is_some() && unit.trace_id != trace_id {
                return Err(Error::IdChanged(cpu));
            }
            unit.trace_id = trace_id;
            *sink = Some((word >> 56 != 0).then_some((word >> 8) as u32));
        }
        let mut ids = BTreeMap::new();
        for (unit, sink) in cpus.values().filter_map(|&(unit, sink)| Some((unit, sink?))) {
            *ids.entry(sink).or_default() |= 1 << unit.trace_id;
        }
        Ok(Self { cpus, ids })
    }

    pub fn of(&self, cpu: Option<u32>) -> Sink {
        self.cpus.get(&cpu?)?.1?
    }

    pub fn ids(&self, sink: Sink) -> u128 {
        self.ids.get(&sink).copied().unwrap_or(0)
    }

    /// `None` if no frames can be told to be this CPU's.
    pub fn unit(&self, cpu: u32) -> Option<Unit> {
        let &(unit, sink) = self.cpus.get(&cpu)?;
        sink.map(|_| unit)
    }

    /// The CPUs whose trace may be in a buffer that `cpu` closed. That CPU is the last.
    pub fn units(&self, cpu: Option<u32>, is_framed: bool) -> Vec<(u32, Unit)> {
        let own = cpu.and_then(|cpu| self.cpus.get_key_value(&cpu));
        let unit = |(&cpu, &(unit, _)): (&u32, &(Unit, _))| (cpu, unit);
        if !is_framed {
            return Vec::from_iter(own.or(self.cpus.first_key_value()).map(unit));
        }
        let sink = Some(self.of(cpu));
        let mut units = Vec::from_iter(self.cpus.iter().filter(|(_, it)| it.1 == sink).map(unit));
        units.sort_by_key(|&(other, _)| Some(other) == cpu);
        units
    }
}
