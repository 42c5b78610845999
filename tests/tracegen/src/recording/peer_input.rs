//! The input of the harnesses in peers/, which read no perf.data. `manifest` has these lines, with
//! numbers in hex, after the protocol's own:
//!
//! ```text
//! image ADDRESS LENGTH OFFSET PATH
//! buffer SOURCE OFFSET LENGTH        a part of trace.bin that is decoded from a fresh start
//! ```

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::Result;

use super::Recording;
use crate::timeline::kernel;

pub fn write(recording: &Recording, folder: &Path) -> Result<()> {
    let mut manifest = recording.peer_setup.clone();
    for mapping in &recording.timeline.run.mappings {
        let (start, offset, path) = (mapping.start, mapping.offset, mapping.path.display());
        let len = mapping.len.min(fs::metadata(&mapping.path)?.len() - offset);
        writeln!(manifest, "image {start:x} {len:x} {offset:x} {path}")?;
    }
    if recording.event.traces_kernel {
        let text = kernel::text();
        writeln!(manifest, "image {:x} {:x} 0 kernel.bin", kernel::BASE, text.len())?;
        fs::write(folder.join("kernel.bin"), text)?;
    }
    let mut trace = vec![];
    let rings = recording.rings.iter();
    let mut parts =
        Vec::from_iter(rings.flat_map(|ring| ring.unbroken.iter().map(move |part| (ring, part))));
    // With a shared sink, one CPU's trace is spread over the rings.
    parts.sort_by_key(|(ring, part)| {
        let span = ring.spans.partition_point(|span| span.bytes.end < part.end);
        ring.spans.get(span).map(|span| span.time)
    });
    for (ring, part) in parts {
        writeln!(manifest, "buffer {} {:x} {:x}", ring.source, trace.len(), part.len())?;
        trace.extend_from_slice(&ring.bytes[part.clone()]);
    }
    fs::write(folder.join("trace.bin"), trace)?;
    Ok(fs::write(folder.join("manifest"), manifest)?)
}
