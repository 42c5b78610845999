//! Any bytes as perf.data with hardware trace: its sideband, its streams and their packets.

#![no_main]

use runlag_symbols::Finder;
use runlag_tracefile::{Options, from_bytes};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let options =
        Options { keeps_events: true, ..Options::new(Finder::confined("/nonexistent".as_ref())) };
    let Ok(input) = from_bytes(file.to_vec(), &options) else { return };
    let _ = runlag_decode::decode(&input.sideband, input.streams, &Default::default(), &mut ());
    for mut stream in from_bytes(file.to_vec(), &options).unwrap().streams {
        while let Ok(Some(piece)) = stream.next_piece(64) {
            piece.dump(&mut |_, line| _ = line.to_string());
        }
    }
});
