//! Any bytes as a minute of the blame history, and as a minute of the worst delays.

#![no_main]

use std::fs;

use runlag_blame::{By, Detail, ProfileBuilder};
use runlag_incident::blame_history::Part;
use runlag_incident::history::MinuteFile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let state = tempfile::tempdir().unwrap();
    let compressed = zstd::bulk::compress(bytes, 1).unwrap();
    for (folder, name) in [("blame", "minute-0.zst"), ("history", "0.json.zst")] {
        fs::create_dir(state.path().join(folder)).unwrap();
        fs::write(state.path().join(folder).join(name), &compressed).unwrap();
    }

    if let Ok(minute) = Part::Minute(0).read(state.path()) {
        let mut sum = ProfileBuilder::default();
        sum.merge(&minute);
        sum.merge(&minute);
        for profile in [minute, sum.build(Detail { accounts: 2, stacks: 2 })] {
            assert!(profile.is_consistent());
            runlag_blame::rows(&profile.entries(), By::Function);
        }
    }

    if let Ok(Some(minute)) = MinuteFile::read(state.path(), 0) {
        minute.headers().into_iter().flatten().count();
        for incident in minute.incidents().into_iter().flatten() {
            let _ = (incident.listing(), incident.to_string());
        }
    }
});
