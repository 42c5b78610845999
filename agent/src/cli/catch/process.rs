//! The process to be probed: its memory, and the files that its code comes from.

use std::fs::{self, File};
use std::num::NonZeroU32;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runlag_symbols::{Binary, Link, Mapping};
use runlag_text::escape;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::code::{Arch, Function, Program, Unprobeable};

pub struct Process {
    /// As our /proc numbers it.
    pub pid: NonZeroU32,
    /// A thread that is alive. The kernel ties each probe to one.
    pub thread: NonZeroU32,
    pub images: Vec<Image>,
    pidfd: OwnedFd,
    /// Reads nothing once the process has called exec.
    memory: File,
}

/// A file of code, as mapped at one place.
pub struct Image {
    /// As the process knows it.
    pub name: String,
    pub binary: Binary,
    file: File,
    span: Range<u64>,
    /// An address in the process, less the same address as symbols have it.
    bias: u64,
    unprobeable: Option<Unprobeable>,
}

impl Image {
    fn open(process: &runlag_symbols::Process, mapping: &Mapping) -> Option<Self> {
        let file = process.open(mapping)?;
        let mapped = Binary::open(&path_of(&file)).ok()?;
        // The finder knows where the symbols of a stripped file are.
        let finder = crate::cli::symbol_files::finder(Some(&process.root()));
        let named = mapped.build_id().and_then(|id| finder.open(&mapping.path, Some(id)).ok());
        let binary = named.filter(|it| it.bytes().len() == mapped.bytes().len()).unwrap_or(mapped);
        let bias = binary.load_bias(mapping)?;
        let unprobeable = if binary.is_go() {
            Some(Unprobeable::Go)
        } else if !binary.is_64_bit() {
            Some(Unprobeable::Not64Bit)
        } else {
            None
        };
        let name = escape(&mapping.path).into_owned();
        Some(Self { name, binary, file, span: mapping.span.clone(), bias, unprobeable })
    }

    pub fn to_process(&self, symbol_address: u64) -> u64 {
        symbol_address.wrapping_add(self.bias)
    }

    fn to_symbols(&self, address: u64) -> u64 {
        address.wrapping_sub(self.bias)
    }

    pub fn contains(&self, address: u64) -> bool {
        self.span.contains(&address)
    }

    /// The path and the offset by which the kernel knows the instruction at `address`.
    pub fn file_position(&self, address: u64) -> Option<(PathBuf, u64)> {
        Some((path_of(&self.file), self.binary.offset_of(self.to_symbols(address))?))
    }
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Process {
    /// `id` may be that of any of the process's threads.
    pub fn open(id: u32) -> Result<Self> {
        let absent = || format!("no process has id {id}");
        let task = runlag_host::read_task(id).with_context(absent)?;
        let pid = task.pid.and_then(NonZeroU32::new).with_context(absent)?;
        let raw_pid = Pid::from_raw(pid.get() as i32).with_context(absent)?;
        let pidfd = pidfd_open(raw_pid, PidfdFlags::empty()).with_context(absent)?;
        let (mappings, thread) = read_mappings(pid)?;
        let memory = File::open(format!("/proc/{thread}/mem")).with_context(|| {
            format!("cannot read the memory of process {pid}; run catch as root")
        })?;
        let mut process = Self { pid, thread, images: Vec::new(), pidfd, memory };
        process.add_images(&mappings);
        ensure!(
            !process.images.is_empty(),
            "cannot open any file that process {pid} has code from"
        );
        Ok(process)
    }

    /// Finds a thread that is alive, and the libraries that have been loaded since.
    pub fn refresh(&mut self) -> Result<()> {
        let (mappings, thread) = read_mappings(self.pid)?;
        if !self.has_thread(self.thread.get()) {
            self.thread = thread;
        }
        self.add_images(&mappings);
        Ok(())
    }

    fn add_images(&mut self, process: &runlag_symbols::Process) {
        for mapping in process.mappings() {
            if self.image_at(mapping.span.start).is_none()
                && let Some(image) = Image::open(process, mapping)
            {
                self.images.push(image);
            }
        }
    }

    pub fn image_at(&self, address: u64) -> Option<&Image> {
        self.images.iter().find(|image| image.contains(address))
    }

    /// The function at `address`, or else its file.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let image = self.image_at(address)?;
        let symbol = image.binary.symbols().at(image.to_symbols(address));
        Some(symbol.and_then(|it| it.name()).unwrap_or_else(|| format!("code in {}", image.name)))
    }

    pub fn wait_for_exit(&self, timeout: Duration) -> bool {
        let exit = &mut [PollFd::new(&self.pidfd, PollFlags::IN)];
        poll(exit, timeout.try_into().ok().as_ref()) == Ok(1)
    }

    /// `tid` is as our /proc numbers it. A main thread that has exited stays listed, without `exe`.
    pub fn has_thread(&self, tid: u32) -> bool {
        fs::read_link(format!("/proc/{}/task/{tid}/exe", self.pid)).is_ok()
    }

    pub fn read(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.memory.read_exact_at(&mut bytes, address).ok()?;
        Some(bytes)
    }

    pub fn has_breakpoint(&self, address: u64) -> bool {
        let breakpoint = Arch::HOST.breakpoint();
        self.read(address, breakpoint.len()).is_some_and(|bytes| bytes == breakpoint)
    }

    /// The address that return probes put in the place of return addresses.
    pub fn return_trampoline(&self) -> Option<u64> {
        let (process, _) = read_mappings(self.pid).ok()?;
        let mapping = process.mappings().iter().find(|mapping| mapping.path == b"[uprobes]")?;
        Some(mapping.span.start)
    }

    /// The functions that the ifunc `name`, whose resolver is at `resolver`, stands for.
    pub fn implementations(&self, name: &[u8], resolver: u64) -> Vec<u64> {
        let Some(home) = self.image_at(resolver) else { return Vec::new() };
        let mut chosen = Vec::new();
        for image in &self.images {
            for (slot, link) in image.binary.got_slots() {
                let is_its_slot = match link {
                    Link::Symbol(symbol) => symbol == name,
                    Link::Resolver(address) => image.to_process(address) == resolver,
                };
                if is_its_slot && let Some(function) = self.bound_slot(image.to_process(slot)) {
                    chosen.push(function);
                }
            }
        }
        if !chosen.is_empty() {
            return chosen;
        }
        // The linker has not asked it yet, so any function whose address it takes may be the one.
        let Ok(function) = self.function_at(resolver) else { return Vec::new() };
        // One that looks up a name in the vDSO takes the address only of its fallback.
        let is_vdso_name = |address| {
            let text = self.read(address, 9).unwrap_or_default();
            text.starts_with(b"__vdso_") || text.starts_with(b"__kernel_")
        };
        if function.references().any(is_vdso_name) {
            return Vec::new();
        }
        let is_function = |&address: &u64| {
            home.contains(address) && self.function_at(address).is_ok_and(|it| it.start == address)
        };
        function.references().filter(is_function).collect()
    }

    /// Until its first call, a lazily bound slot points back into the PLT.
    fn bound_slot(&self, slot: u64) -> Option<u64> {
        let is_in_plt = |address| self.function_at(address).is_ok_and(|function| function.is_plt);
        self.pointer_at(slot).filter(|&address| address != 0 && !is_in_plt(address))
    }

    fn is_being_debugged(&self) -> bool {
        let status = fs::read(format!("/proc/{}/status", self.thread)).unwrap_or_default();
        !String::from_utf8_lossy(&status).contains("\nTracerPid:\t0\n")
    }

    /// The kernel runs a probed instruction as the file has it, and writes that back afterwards.
    /// Other uprobes do not matter, because it shares their breakpoints.
    fn is_patched(&self, start: u64, code: &[u8]) -> bool {
        let Some(memory) = self.read(start, code.len()) else { return true };
        let breakpoint = Arch::HOST.breakpoint();
        let mut pairs = memory.chunks(breakpoint.len()).zip(code.chunks(breakpoint.len()));
        memory != code
            && (pairs.any(|(found, expected)| found != expected && found != breakpoint)
                || self.is_being_debugged())
    }
}

fn read_mappings(pid: NonZeroU32) -> Result<(runlag_symbols::Process, NonZeroU32)> {
    let process = runlag_symbols::Process::read(pid.get())
        .with_context(|| format!("cannot read the mappings of process {pid}"))?;
    ensure!(
        !process.mappings().is_empty(),
        "process {pid} runs no program: it is a kernel thread, or has ended"
    );
    let thread = NonZeroU32::new(process.live_thread()).unwrap_or(pid);
    Ok((process, thread))
}

impl Program for Process {
    fn function_at(&self, address: u64) -> Result<Function<'_>, Unprobeable> {
        let image = self.image_at(address).ok_or(Unprobeable::NoBounds)?;
        if let Some(reason) = image.unprobeable {
            return Err(reason);
        }
        let symbol = image.binary.symbols().at(image.to_symbols(address));
        let symbol = symbol.ok_or(Unprobeable::NoBounds)?;
        let code =
            image.binary.at_address(symbol.start).get(..(symbol.end - symbol.start) as usize);
        let (start, code) = (image.to_process(symbol.start), code.ok_or(Unprobeable::NoBounds)?);
        if self.is_patched(start, code) {
            return Err(Unprobeable::Patched);
        }
        let is_cold_part = symbol.entry != symbol.start;
        Ok(Function { arch: Arch::HOST, start, code, is_cold_part, is_plt: symbol.is_plt })
    }

    fn pointer_at(&self, address: u64) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.read(address, 8)?.first_chunk()?))
    }

    fn linked_functions(&self, slot: u64) -> Vec<u64> {
        if let Some(function) = self.bound_slot(slot) {
            return vec![function];
        }
        // The slot still points into the PLT of the file that it belongs to.
        let Some(owner) = self.pointer_at(slot).and_then(|address| self.image_at(address)) else {
            return Vec::new();
        };
        let mut slots = owner.binary.got_slots().into_iter();
        let Some((_, Link::Symbol(name))) = slots.find(|it| owner.to_process(it.0) == slot) else {
            return Vec::new();
        };
        let mut functions = Vec::new();
        for image in &self.images {
            for address in image.binary.exports(name) {
                if image.binary.is_resolver(address) {
                    functions.extend(self.implementations(name, image.to_process(address)));
                } else {
                    functions.push(image.to_process(address));
                }
            }
        }
        functions
    }
}
