//! Any words as the CoreSight records of a perf.data file.

#![no_main]

use std::sync::Arc;

use runlag_decode::Storage;
use runlag_decode::Thread;
use runlag_decode::coresight::perf::{Aux, Auxtrace, Owner, Recording};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut recording = Recording::default();
    for &[kind, who, a, b, c] in input.as_chunks().0 {
        // Small numbers meet each other, and negative ones overflow.
        let [a, b, c] = [a, b, c].map(|byte| byte as i8 as u64);
        let (cpu, tid) = ((who & 7).checked_sub(1).map(u32::from), u32::from(who >> 6));
        match kind % 6 {
            0 => recording.info.extend([a, b, c]),
            1 => {
                let magic = 0x1010_1010_1010_1010 * (3 + a % 3);
                recording.info.extend([magic, b, 9, c << 8, a, 0, 0x440, 0x1088, 0, 0, 0, 1]);
            }
            2 => recording.hardware_ids.push((cpu, a << 56 | (b & 0xff) << 8 | c & 0xff)),
            3 => {
                let (thread, flags) = (Some(Thread { pid: tid, tid }), c & 0x10f);
                recording.aux.push(Aux { offset: a, size: b, flags, cpu, thread, time: Some(c) });
            }
            _ => {
                let owner = cpu.map_or(Owner::Thread(tid), Owner::Cpu);
                recording.auxtrace.push(Auxtrace { owner, offset: a, size: b, file_offset: c });
            }
        }
    }
    let file: Arc<dyn Storage> = Arc::new(input.to_vec());
    for mut stream in recording.open(&file).map(|opened| opened.streams).unwrap_or_default() {
        while let Ok(Some(_)) = stream.next_piece(16) {}
    }
});
