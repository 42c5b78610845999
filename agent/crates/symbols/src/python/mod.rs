//! CPython's own frames: where the sampler finds them, and how they take the interpreter's place in a stack.

mod frames;
mod interpreter;

pub use frames::{PythonCalls, PythonNames};
pub use interpreter::PythonInterpreter;
