//! Any bytes as an interpreter's file, and as the Python frames that the sampler read.

#![no_main]

use std::io::Write;

use runlag_layout::{PythonFrame, PythonString};
use runlag_symbols::{Mapping, PythonInterpreter, PythonNames, VersionedFile};

fn frame(bytes: &[u8; 128]) -> PythonFrame {
    let string = |at: usize| PythonString {
        len: u64::from(bytes[at]).rotate_right(u32::from(bytes[at + 1] >> 7)),
        hash: 0,
        state: bytes[at + 1].into(),
    };
    let tails = bytes[8..].as_chunks().0;
    PythonFrame {
        code_type: (bytes[0] >> 7).into(),
        owner: bytes[1].into(),
        name: string(2),
        file: string(4),
        name_tail: [tails[0], tails[1]],
        file_tail: tails[2],
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let mapping = Mapping { span: 0x1000..u64::MAX, ..Mapping::default() };
    let found = PythonInterpreter::read(&VersionedFile::new(file).unwrap());
    let interpreter = found.and_then(|it| it.placed(&mapping)).unwrap_or_default();
    let frames = bytes.as_chunks().0.iter().map(frame);
    if let Some(calls) = PythonNames::default().calls((&interpreter, b"python"), frames, false) {
        let frames = calls.replace_interpreter(&[]);
        assert!(frames.iter().all(|frame| !frame.to_string().contains(char::is_control)));
    }
});
