//! Any bytes as a perf map and as a jitdump, written in two steps.

#![no_main]

use std::io::Write;
use std::sync::Arc;

use runlag_symbols::{CodeMap, CodeMapFormat};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = Arc::new(tempfile::tempfile().unwrap());
    let formats = [CodeMapFormat::PerfMap, CodeMapFormat::Jitdump];
    let mut maps = formats.map(|format| CodeMap::new(format, file.clone()));
    for (now, part) in (1..).zip(bytes.chunks(bytes.len() / 2 + 1)) {
        (&*file).write_all(part).unwrap();
        for map in &mut maps {
            map.update(now << 40);
            let named = (0..64).filter_map(|address| map.name(address * 16, now << 39));
            assert!(named.chain(map.names()).all(|name| !name.contains(char::is_control)));
        }
    }
});
