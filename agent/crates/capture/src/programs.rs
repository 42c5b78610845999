//! Finds the programs and maps of a loaded eBPF object.

use aya::Ebpf;
use aya::maps::{Map, MapError};
use aya::programs::{Program, ProgramError};

use crate::Error;
use crate::error::During;

/// Replaces the verifier's log by what it means.
pub(crate) fn shortened(error: ProgramError) -> Box<dyn std::error::Error + Send + Sync> {
    match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            log::debug!("{log}");
            crate::error::load_failure(io_error, &log)
        }
        other => other.into(),
    }
}

pub(crate) fn take_map<M>(programs: &mut Ebpf, name: &str) -> Result<M, Error>
where
    M: TryFrom<Map, Error = MapError>,
{
    let action = format!("open the map {name}");
    let map = programs.take_map(name).ok_or("the eBPF object has no such map").during(&action)?;
    map.try_into().during(&action)
}

pub(crate) fn program<'a, P>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut P, Error>
where
    &'a mut P: TryFrom<&'a mut Program>,
{
    let found = programs.program_mut(name).and_then(|program| program.try_into().ok());
    found.ok_or("the eBPF object has no such program").during(&format!("find {name}"))
}
