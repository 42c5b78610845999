//! What is kept of sampled processes that run more than native code: Python's interpreters, and the
//! maps of generated code.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use lru::LruCache;
use runlag_capture::{Capture, ProgramId, StackCopy};
use runlag_symbols::{
    CodeMapFiles, JitProcess, Mapping, PythonCalls, PythonInterpreter, PythonNames, Runtime,
};
use runlag_sync::lock;

use super::open_files::FileId;
use super::programs::{Program, ProgramKey, Programs};

const MAX_INTERPRETERS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const MAX_PROCESSES: NonZeroUsize = NonZeroUsize::new(128).unwrap();
/// How often a sampled process's maps are looked for, and how long they are kept open after that.
const SEARCH_INTERVAL: Duration = Duration::from_millis(250);
const LIFE: Duration = Duration::from_secs(20);

/// No lock is held while a process or a file is read.
pub struct Runtimes {
    /// `None` for a file that has none that is known.
    interpreters: Mutex<LruCache<FileId, Option<PythonInterpreter>>>,
    python_names: Mutex<PythonNames>,
    /// With when they were last looked for.
    code_maps: Mutex<LruCache<ProgramKey, (CodeMapFiles, Instant)>>,
}

impl Default for Runtimes {
    fn default() -> Self {
        Self {
            interpreters: LruCache::new(MAX_INTERPRETERS).into(),
            python_names: Mutex::default(),
            code_maps: LruCache::new(MAX_PROCESSES).into(),
        }
    }
}

impl Runtimes {
    /// Makes ready for the samples of a program, while it still runs.
    pub fn prepare(&self, program: &Program, programs: &Programs, capture: &Capture) {
        if let Some((interpreter, _)) = self.python(program, programs) {
            capture.sample_python(program.key.id, interpreter.program);
        }
        if has_generated_code(program) {
            let searched = lock(&self.code_maps).get(&program.key).map(|&(_, searched)| searched);
            if searched.is_none_or(|searched| searched.elapsed() >= SEARCH_INTERVAL) {
                self.find_code_maps(program);
            }
        }
    }

    pub fn python_calls(
        &self,
        copy: &StackCopy,
        program: &Program,
        programs: &Programs,
    ) -> Option<PythonCalls> {
        let frames = copy.python.as_ref()?;
        let (interpreter, mapping) = self.python(program, programs)?;
        lock(&self.python_names).calls((&interpreter, &mapping.path), frames.iter(), frames.is_cut)
    }

    fn python<'a>(
        &self,
        program: &'a Program,
        programs: &Programs,
    ) -> Option<(PythonInterpreter, &'a Mapping)> {
        let mappings = program.process.mappings().iter();
        mappings.filter(|it| PythonInterpreter::may_be_in(it)).take(4).find_map(|mapping| {
            let file = programs.open(program, mapping)?;
            let known = lock(&self.interpreters).get(&file.id).cloned();
            let interpreter = known.unwrap_or_else(|| {
                let interpreter = PythonInterpreter::read(&file.file);
                lock(&self.interpreters).put(file.id, interpreter.clone());
                interpreter
            });
            Some((interpreter?.placed(mapping)?, mapping))
        })
    }

    /// `None` if it has no generated code.
    pub fn jit_process(&self, program: &Program) -> Option<JitProcess> {
        has_generated_code(program).then(|| JitProcess {
            key: u64::from(program.key.pid) << 32 | u64::from(program.key.id.0),
            runtime: Runtime::of(program.process.mappings()),
            files: self.find_code_maps(program),
        })
    }

    /// Those that it has now, or else those that it had.
    fn find_code_maps(&self, program: &Program) -> CodeMapFiles {
        let found = CodeMapFiles::open(&program.process);
        // Its pid may have become another program's.
        let is_own = !found.is_empty()
            && program.process.current_program().is_some_and(|now| {
                ProgramId::new(now.stack_start, now.code_end, now.inode) == program.key.id
            });
        let mut code_maps = lock(&self.code_maps);
        let earlier = code_maps.pop(&program.key).map(|(files, _)| files);
        let files = if is_own { found } else { earlier.unwrap_or_default() };
        code_maps.put(program.key, (files.clone(), Instant::now()));
        files
    }

    pub fn expire(&self) {
        lock(&self.code_maps).retain(|_, (_, searched)| searched.elapsed() < LIFE);
    }
}

fn has_generated_code(program: &Program) -> bool {
    program.process.mappings().iter().any(Mapping::is_generated)
}
