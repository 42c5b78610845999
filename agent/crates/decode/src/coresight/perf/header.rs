//! The words of a CoreSight `AUXTRACE_INFO` record, as Linux perf and simpleperf write them.
//!
//! Three words give the version, the number of CPUs and whether this is a snapshot. Each CPU then
//! has a magic number, its own number, from version 1 a count, and that many registers.

use std::collections::BTreeMap;

use super::Error;
use crate::coresight::{Protocol, Unit, Unsupported, etm3, etm4};

const ETM3: u64 = 0x3030_3030_3030_3030;
const ETM4: u64 = 0x4040_4040_4040_4040;
const ETE: u64 = 0x5050_5050_5050_5050;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub unit: Unit,
    /// Timestamps come from the counter that the kernel's clock uses.
    pub has_kernel_time: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub is_snapshot: bool,
    pub cpus: BTreeMap<u32, Cpu>,
}

impl Header {
    pub fn parse(mut words: &[u64]) -> Result<Self, Error> {
        let mut take = |count: u64| {
            let count = usize::try_from(count).ok();
            count.and_then(|count| words.split_off(..count)).ok_or(Error::Short)
        };
        let global = take(3)?;
        let (version, count) = (global[0], global[1] as u32);
        if version > 2 {
            return Err(Error::Version(version));
        }
        let mut cpus = BTreeMap::new();
        for _ in 0..count {
            let start = take(2)?;
            let (magic, cpu) = (start[0], start[1] as u32);
            let needed = match magic {
                ETM3 => 4,
                ETM4 => 7,
                ETE => 8,
                _ => return Err(Error::Magic(magic)),
            };
            let present = if version == 0 { needed } else { take(1)?[0] };
            let registers = take(present)?;
            if present < needed {
                return Err(Error::Short);
            }
            let parsed = Cpu::new(magic, cpu, registers);
            cpus.insert(cpu, parsed.map_err(|cause| Error::Unsupported { cpu, cause })?);
        }
        Ok(Self { is_snapshot: global[2] != 0, cpus })
    }
}

impl Cpu {
    fn new(magic: u64, cpu: u32, words: &[u64]) -> Result<Self, Unsupported> {
        let register = |index: usize| words[index] as u32;
        let (protocol, time_source) = if magic == ETM3 {
            let (control, ccer, idr) = (register(0), register(2), register(3));
            (Protocol::Etm3(etm3::Config::new(etm3::Registers { control, ccer, idr })?), None)
        } else {
            let [configr, idr0, idr1, idr2, idr8] = [0, 2, 3, 4, 5].map(register);
            let devarch = if magic == ETE { register(7) } else { 0 };
            let registers = etm4::Registers { configr, idr0, idr1, idr2, idr8, devarch };
            let time_source = words.get(if magic == ETE { 8 } else { 7 });
            (Protocol::Etm4(etm4::Config::new(registers)?), time_source)
        };
        let trace_id = match register(1) as u8 & 0x7f {
            0 => (cpu as u8).wrapping_mul(2).wrapping_add(0x10) & 0x7f,
            id => id,
        };
        Ok(Self { unit: Unit { trace_id, protocol }, has_kernel_time: time_source == Some(&1) })
    }
}
