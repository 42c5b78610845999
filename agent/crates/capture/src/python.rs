//! Tells the sampler where CPython keeps its frames, and takes the frames that it sends.

use std::collections::BTreeMap;

use aya::Ebpf;
use aya::maps::HashMap;
use runlag_layout::{ProgramId, PythonFrame, PythonProgram, PythonStackHeader};

use crate::mapped::from_bytes;

#[derive(Clone, Copy)]
#[repr(transparent)]
struct MapValue(PythonProgram);

#[expect(unsafe_code)]
// SAFETY: it is all integers, without padding.
unsafe impl aya::Pod for MapValue {}

/// The Python frames of one sample. They hold bytes of the process's heap, so they must not be kept.
pub struct PythonFrames {
    time: u64,
    /// There are more than were read.
    pub is_cut: bool,
    bytes: Vec<u8>,
}

impl PythonFrames {
    /// Innermost first.
    pub fn iter(&self) -> impl Iterator<Item = PythonFrame> {
        self.bytes.chunks_exact(size_of::<PythonFrame>()).filter_map(from_bytes)
    }
}

/// Each CPU sends a sample's Python frames just before its native stack.
#[derive(Default)]
pub(crate) struct WaitingFrames(BTreeMap<u32, PythonFrames>);

impl WaitingFrames {
    pub fn add(&mut self, message: &[u8]) -> Option<()> {
        let (header, rest) = message.split_at_checked(size_of::<PythonStackHeader>())?;
        let PythonStackHeader { time, cpu, frames, next_frame, .. } = from_bytes(header)?;
        let bytes = rest.get(..frames as usize * size_of::<PythonFrame>())?.into();
        self.0.insert(cpu, PythonFrames { time, is_cut: next_frame != 0, bytes });
        Some(())
    }

    pub fn take(&mut self, cpu: u32, time: u64) -> Option<PythonFrames> {
        self.0.remove(&cpu).filter(|frames| frames.time == time)
    }
}

pub(crate) fn register(programs: &mut Ebpf, program: ProgramId, python: PythonProgram) {
    if let Some(Ok(mut map)) = programs.map_mut("PYTHON").map(HashMap::try_from)
        && let Err(error) = map.insert(program.0, MapValue(python), 0)
    {
        log::debug!("cannot sample the Python frames of a process: {error}");
    }
}
