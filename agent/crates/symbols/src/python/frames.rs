//! Checks and names the Python frames that the sampler read, and puts them into the native stack.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use runlag_layout::{PythonFrame, PythonString};
use runlag_text::escape;

use super::PythonInterpreter;
use crate::frame::Frame;
use crate::unwind::CALLERS_UNKNOWN;

const MAX_NAMES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Owners from this one on are the interpreter or C code, and their frames have no function.
const FIRST_ENTRY_OWNER: u8 = 3;
/// Stands for a function whose name was not in memory.
const UNREAD: &str = "[Python code]";
/// The interpreter's own frame around a constructor.
const CONSTRUCTOR_SHIM: &str = "__init__ (__init__)";

/// The Python functions of one sample, innermost first.
pub struct PythonCalls {
    functions: Vec<Arc<str>>,
    is_cut: bool,
    interpreter_path: Vec<u8>,
}

/// Keeps one copy of each name.
pub struct PythonNames(LruCache<Arc<str>, ()>);

impl Default for PythonNames {
    fn default() -> Self {
        Self(LruCache::new(MAX_NAMES))
    }
}

impl PythonNames {
    /// `None` if the frames are not sound. `interpreter` is the one at `path`, as placed in the process.
    pub fn calls(
        &mut self,
        (interpreter, path): (&PythonInterpreter, &[u8]),
        frames: impl Iterator<Item = PythonFrame>,
        mut is_cut: bool,
    ) -> Option<PythonCalls> {
        let mut functions = Vec::new();
        for frame in frames {
            if interpreter.has_entry_frames && frame.owner as u8 >= FIRST_ENTRY_OWNER {
                continue;
            }
            if frame.code_type != interpreter.code_type {
                is_cut = true;
                break;
            }
            let label = label(&frame).unwrap_or_else(|| UNREAD.into());
            if label != CONSTRUCTOR_SHIM {
                functions.push(self.shared(&label));
            }
        }
        (!functions.is_empty()).then(|| PythonCalls {
            functions,
            is_cut,
            interpreter_path: path.into(),
        })
    }

    fn shared(&mut self, name: &str) -> Arc<str> {
        if let Some((known, ())) = self.0.get_key_value(name) {
            return known.clone();
        }
        let name = Arc::<str>::from(name);
        self.0.put(name.clone(), ());
        name
    }
}

/// Such as `Cart.total (shop.py)`.
fn label(frame: &PythonFrame) -> Option<String> {
    let name = text(&frame.name, frame.name_tail.as_flattened())?;
    let path = text(&frame.file, &frame.file_tail)?;
    let file = path.rsplit('/').next().unwrap_or(&path);
    Some(escape(format!("{name} ({file})").as_bytes()).into_owned())
}

/// `tail` holds the bytes before the string's end. What it has no room for shows as `...`.
fn text(string: &PythonString, tail: &[u8]) -> Option<String> {
    let width = string.width() as usize;
    if !string.is_compact() || ![1, 2, 4].contains(&width) {
        return None;
    }
    let count = string.len.min((tail.len() / width) as u64) as usize;
    let mut text = String::from(if (count as u64) < string.len { "..." } else { "" });
    for bytes in tail[tail.len() - count * width..].chunks(width) {
        let code = bytes.iter().rev().fold(0, |code, &byte| code << 8 | u32::from(byte));
        // A read that failed has left zeros.
        if code == 0 {
            return None;
        }
        text.push(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
    }
    Some(text)
}

impl PythonCalls {
    /// Roughly the memory that it holds, if its names are shared with few others.
    pub fn bytes(&self) -> usize {
        self.interpreter_path.len() + 32 * self.functions.len()
    }

    /// Takes a sample's user frames, innermost first. The native code that the innermost Python function
    /// called stays, and so does that which started the interpreter. Everything between is replaced.
    pub fn replace_interpreter(&self, native: &[Frame]) -> Vec<Frame> {
        let is_interpreter = |frame: &Frame| frame.file.as_ref() == Some(&self.interpreter_path);
        // A function without a name may be a part of the interpreter's loop.
        let may_run_python = |frame: &Frame| {
            let is_loop =
                |name: &str| name.starts_with("_PyEval_") || name.starts_with("_TAIL_CALL_");
            is_interpreter(frame) && frame.name.as_deref().is_none_or(is_loop)
        };
        let named = |name: Arc<str>| Frame { name: Some(name), ..Frame::default() };
        let called = native.iter().take_while(|frame| !may_run_python(frame));
        let mut frames = Vec::from_iter(called.filter(|frame| !is_interpreter(frame)).cloned());
        frames.extend(self.functions.iter().cloned().map(named));
        match native.split_last() {
            Some((entry, inner))
                if !self.is_cut && entry.name.as_deref() != Some(CALLERS_UNKNOWN) =>
            {
                let outer = inner.iter().rposition(is_interpreter).map_or(inner.len(), |at| at + 1);
                frames.extend_from_slice(&native[outer..]);
            }
            _ => frames.push(named(CALLERS_UNKNOWN.into())),
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A frame is `FILE:NAME`, where the interpreter's file is `py`.
    fn replaced(native: &str) -> String {
        let frame = |word: &str| {
            let (file, name) = word.split_once(':').unwrap_or(("", CALLERS_UNKNOWN));
            let name = (!name.is_empty()).then(|| name.into());
            Frame { name, file: Some(file.into()), ..Frame::default() }
        };
        let functions = vec!["inner".into(), "outer".into()];
        let calls = PythonCalls { functions, is_cut: false, interpreter_path: "py".into() };
        let frames = calls.replace_interpreter(&Vec::from_iter(native.split(' ').map(frame)));
        Vec::from_iter(frames.iter().map(Frame::to_string)).join(" ")
    }

    #[test]
    fn native_code_stays_only_where_its_place_among_the_python_functions_is_certain() {
        let whole = "c:malloc py:PyList_New np:sum py: np:apply py:_PyEval_EvalFrameDefault c:start py:_start";
        assert_eq!(replaced(whole), "malloc sum inner outer start _start");
        let cut = "z:deflate py:_PyEval_EvalFrameDefault np:apply cut";
        assert_eq!(replaced(cut), "deflate inner outer [callers unknown]");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(15), ..ProptestConfig::default() })]

        #[test]
        fn a_string_of_any_width_gives_its_end(name in "[a-z]{0,50}[é\u{3b1}\u{1f40d}]?[a-z]{1,9}") {
            let width = match name.chars().max().unwrap() {
                ..='\u{ff}' => 1,
                '\u{100}'..='\u{ffff}' => 2,
                _ => 4,
            };
            let mut memory = vec![0xaa; 40];
            memory.extend(name.chars().flat_map(|c| u32::from(c).to_le_bytes().into_iter().take(width)));
            let (len, state) = (name.chars().count(), (width as u64) << 2 | 1 << 5);
            let string = PythonString { len: len as u64, hash: 0, state };
            let found = text(&string, &memory[memory.len() - 40..]).unwrap();
            let kept = String::from_iter(name.chars().skip(len.saturating_sub(40 / width)));
            prop_assert_eq!(found, if kept == name { kept } else { format!("...{kept}") });
        }
    }
}
