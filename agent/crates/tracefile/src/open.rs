//! Tells what kind of trace a file holds, and hands it to that protocol.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use runlag_perfdata::Reader;

use crate::images::Images;
use crate::recording::Recording;
use crate::storage::FileStorage;
use crate::{Error, Input, Options, coresight, intel};

/// `PERF_AUXTRACE_*`.
const INTEL_PT: u32 = 1;
const CS_ETM: u32 = 3;

/// Opens perf.data (a file, a folder, or `-` for standard input) or a CoreSight snapshot folder.
pub fn open(path: &Path, options: &Options) -> Result<Input, Error> {
    if let Some(folder) = coresight::snapshot_folder(path) {
        return coresight::open_snapshot(folder);
    }
    let file = runlag_perfdata::seekable(path)?;
    let len = file.metadata()?.len();
    let reader = Reader::new(file.try_clone()?)?;
    let folder = if path.is_dir() { Some(path) } else { path.parent() };
    let kcore_dir = folder.map(|folder| folder.join("kcore_dir"));
    let kcore_dir = kcore_dir.filter(|_| path.is_dir() || path.ends_with("data"));
    into_input(
        Recording::read(reader, Arc::new(FileStorage(file)), len, options)?,
        kcore_dir,
        options,
    )
}

/// Opens perf.data that is in memory.
pub fn from_bytes(bytes: Vec<u8>, options: &Options) -> Result<Input, Error> {
    let bytes = Arc::new(bytes);
    let reader = Reader::new(io::Cursor::new(&bytes[..]))?;
    into_input(Recording::read(reader, bytes.clone(), bytes.len() as u64, options)?, None, options)
}

fn into_input(
    mut recording: Recording,
    kcore_dir: Option<PathBuf>,
    options: &Options,
) -> Result<Input, Error> {
    let (trace_type, words) = recording.info.take().ok_or(Error::NoTrace)?;
    recording.events.sort_by_key(|(time, _)| *time);
    let mut input = Input {
        bytes: Some(recording.buffers.iter().map(|buffer| buffer.size).sum()),
        events: std::mem::take(&mut recording.events),
        fault: recording.fault.take(),
        ..Input::default()
    };
    if recording.lost_records > 0 {
        input.notes.push(format!(
            "the recorder lost {} records, so mappings and threads may be missing",
            recording.lost_records
        ));
    }
    let mut images = Images::new(&recording.header, kcore_dir, options);
    std::mem::take(&mut recording.queue).apply(&mut input.sideband, &mut images);
    images.map_rest_of_kernel(&mut input.sideband);
    match trace_type {
        INTEL_PT => intel::add_streams(&recording, &words, &mut images, options, &mut input)?,
        CS_ETM => coresight::add_streams(&recording, words, &mut input)?,
        2 => return Err(Error::Unsupported("Intel BTS")),
        4 => return Err(Error::Unsupported("Arm SPE")),
        _ => return Err(Error::Unsupported("this kind of AUX data")),
    }
    Ok(input)
}
