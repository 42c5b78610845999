//! Any bytes as perf.data: the header, the features and every record.

#![no_main]

use std::io::Cursor;

use runlag_perfdata::{Body, Feature, Reader, Result};

fn read(file: &[u8]) -> Result<()> {
    let mut reader = Reader::new(Cursor::new(file))?;
    let header = reader.header();
    let _ = (header.build_ids().count(), header.pmus().count(), header.tracepoint_formats());
    let _ = (header.string(Feature::ARCH), header.cpus(), header.sample_times());
    while let Some(record) = reader.next_record()? {
        let _ = record.sample_id();
        if matches!(record.parse(), Ok(Body::Auxtrace(trace)) if trace.index % 2 == 0) {
            reader.read_payload(&mut Vec::new())?;
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let _ = read(file);
});
