//! CoreSight trace, as perf and simpleperf record it and as snapshot folders hold it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use runlag_decode::coresight::perf::{self, Owner};
use runlag_decode::coresight::{Opened, snapshot};
use runlag_decode::pt::Conversion;
use runlag_decode::{Image, Storage, Thread};
use runlag_perfdata::{Feature, TimeConv};
use runlag_symbols::Binary;
use runlag_text::escape;

use crate::images::FileImage;
use crate::recording::Recording;
use crate::storage::FileStorage;
use crate::{Error, Input};

/// The largest `.ini` file of a debugger's snapshot has some ten kilobytes.
const MAX_TEXT: u64 = 1 << 20;

pub fn add_streams(recording: &Recording, info: Vec<u64>, input: &mut Input) -> Result<(), Error> {
    let aux = recording.aux.iter().map(|(id, aux)| perf::Aux {
        offset: aux.offset,
        size: aux.size,
        flags: aux.flags,
        cpu: id.cpu,
        thread: id.pid.zip(id.tid).map(|(pid, tid)| Thread { pid: pid as u32, tid: tid as u32 }),
        time: id.time,
    });
    let auxtrace = recording.buffers.iter().map(|buffer| perf::Auxtrace {
        owner: u32::try_from(buffer.cpu).map_or(Owner::Thread(buffer.tid as u32), Owner::Cpu),
        offset: buffer.offset,
        size: buffer.size,
        file_offset: buffer.file_offset,
    });
    let time_conv = recording.time_conv.filter(|it| it.has_zero && it.mult != 0);
    let machine = recording.header.string(Feature::ARCH).unwrap_or_default();
    let records = perf::Recording {
        info,
        hardware_ids: recording.hardware_ids.clone(),
        aux: aux.collect(),
        auxtrace: auxtrace.collect(),
        to_kernel_time: time_conv.map(|it| Arc::new(move |ticks| nanoseconds(&it, ticks)) as _),
        // A 32-bit program on a 64-bit kernel sees armv8l.
        has_32_bit_kernel: machine.starts_with(b"armv7"),
    };
    add(records.open(&recording.storage)?, input);
    if input.streams.iter().any(|stream| stream.source().clock == runlag_decode::Clock::Kernel) {
        input.tick = time_conv.map(|it| it.mult as f64 / (it.shift as f64).exp2());
    }
    Ok(())
}

fn nanoseconds(time: &TimeConv, mut ticks: u64) -> u64 {
    // Arm's counter may be narrower than 64 bits.
    if time.is_short {
        ticks = time.cycles.wrapping_add(ticks.wrapping_sub(time.cycles) & time.mask);
    }
    Conversion { shift: time.shift as u8, mult: time.mult as u32, zero: time.zero }
        .nanoseconds(ticks)
}

/// The snapshot's folder, if `path` is that or its `snapshot.ini`.
pub fn snapshot_folder(path: &Path) -> Option<&Path> {
    let folder = if path.ends_with("snapshot.ini") { path.parent()? } else { path };
    folder.join("snapshot.ini").exists().then_some(folder)
}

pub fn open_snapshot(folder: &Path) -> Result<Input, Error> {
    let (sideband, opened) = snapshot::open(&Folder(folder.to_owned()))?;
    let mut input = Input { sideband, ..Input::default() };
    add(opened, &mut input);
    Ok(input)
}

fn add(Opened { streams, notes, unknown_ids }: Opened, input: &mut Input) {
    (input.protocol, input.streams) = ("cs_etm", streams);
    input.notes.extend(notes);
    input.late_notes = Some(Box::new(move || unknown_ids.note()));
}

struct Folder(PathBuf);

impl snapshot::Folder for Folder {
    fn size(&self, name: &str) -> io::Result<u64> {
        let metadata = self.0.join(name).metadata()?;
        // Reading anything else might never end.
        if metadata.is_file() {
            Ok(metadata.len())
        } else {
            Err(io::Error::other("not a regular file"))
        }
    }

    fn text(&self, name: &str) -> io::Result<String> {
        if self.size(name)? > MAX_TEXT {
            return Err(io::Error::other("larger than 1 MiB"));
        }
        Ok(String::from_utf8_lossy(&fs::read(self.0.join(name))?).into_owned())
    }

    fn trace(&self, name: &str) -> io::Result<Arc<dyn Storage>> {
        Ok(Arc::new(FileStorage(File::open(self.0.join(name))?)))
    }

    fn image(&self, name: &str) -> Image {
        let path = self.0.join(name);
        Image::new(escape(name.as_bytes()), move || {
            Ok(Box::new(FileImage(Binary::open(&path).map_err(|error| error.to_string())?)))
        })
    }
}
