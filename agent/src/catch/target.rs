//! Finds a function in a running process, and chooses probes that cannot harm that.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use runlag_capture::calls::Probe;
use runlag_symbols::{Binary, Finder, Found};
use runlag_text::escape;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::exits::Exits;
use crate::incidents::Processes;

/// The kernel takes tens of milliseconds to remove each.
const MAX_PROBES: usize = 256;
const LISTED_NAMES: usize = 8;

pub struct Target {
    /// As our /proc numbers it.
    pub pid: NonZeroU32,
    /// Readable once the process has ended.
    pub handle: OwnedFd,
    pub function: String,
    pub file: String,
    /// Each with a file and an offset in it, in the order of attachment.
    pub probes: BTreeSet<(Probe, PathBuf, u64)>,
}

struct Image {
    /// As the process knows it.
    name: String,
    path: PathBuf,
    binary: Binary,
}

impl Target {
    /// `id` may be that of any of the process's threads.
    pub fn find(id: u32, wanted: &str, allows_trampoline: bool) -> Result<Self> {
        let absent = || format!("no process has id {id}");
        let task = crate::sched::flight::look_up(id).with_context(absent)?;
        let pid = task.pid.and_then(NonZeroU32::new).with_context(absent)?;
        let raw_pid = Pid::from_raw(pid.get() as i32).with_context(absent)?;
        let handle = pidfd_open(raw_pid, PidfdFlags::empty()).with_context(absent)?;
        let images = images(pid.get())?;
        let found = choose(&images, wanted, pid.get())?;
        let hazard = hazard(&images, pid.get()).filter(|_| !allows_trampoline);
        let (mut probes, mut refusals) = (BTreeSet::new(), Vec::new());
        for (image, function) in &found {
            let planned = plan(image, function, hazard, allows_trampoline);
            for (probe, address) in planned.map_err(|why| refusals.push(why)).unwrap_or_default() {
                let offset = image.binary.offset_of(address).context("the file is damaged")?;
                probes.insert((probe, image.path.clone(), offset));
            }
        }
        match refusals.pop() {
            Some(why) if probes.is_empty() => return Err(why),
            Some(why) => log::warn!(
                "{} of {} namesakes cannot be timed: {why}",
                refusals.len() + 1,
                found.len()
            ),
            None => {}
        }
        let function = found[0].1.name.clone();
        ensure!(
            probes.len() <= MAX_PROBES,
            "the {} functions called {function} need {} probes, and the limit is {MAX_PROBES}; \
             give the mangled name of one",
            found.len(),
            probes.len()
        );
        let files = BTreeSet::from_iter(found.iter().map(|(image, _)| image.name.as_str()));
        Ok(Self { pid, handle, function, file: Vec::from_iter(files).join(", "), probes })
    }
}

fn images(pid: u32) -> Result<Vec<Image>> {
    std::fs::read(format!("/proc/{pid}/maps"))
        .with_context(|| format!("cannot look into process {pid}"))?;
    let finder = Finder::new(Some(Path::new(&format!("/proc/{pid}/root"))));
    let open = |(name, paths): (Vec<u8>, Vec<PathBuf>)| {
        let (mapped, path) =
            paths.into_iter().find_map(|it| Some((Binary::open(&it).ok()?, it)))?;
        // The finder knows where the symbols of a stripped file are.
        let named = mapped.build_id().and_then(|id| finder.open(&name, Some(id)).ok());
        let binary = named.filter(|it| it.bytes().len() == mapped.bytes().len()).unwrap_or(mapped);
        Some(Image { name: escape(&name).into_owned(), path, binary })
    };
    let images: Vec<_> = Processes::files_of(pid).into_iter().filter_map(open).collect();
    ensure!(
        !images.is_empty(),
        "process {pid} runs no program: it is a kernel thread, or has ended"
    );
    Ok(images)
}

/// Overloads and copies of a function all count, but different functions do not.
fn choose<'a>(images: &'a [Image], wanted: &str, pid: u32) -> Result<Vec<(&'a Image, Found)>> {
    let search = |image: &'a Image| {
        image.binary.functions_named(wanted).into_iter().map(move |found| (image, found))
    };
    let mut found: Vec<_> = images.iter().flat_map(search).collect();
    if found.iter().any(|(_, function)| function.is_exact) {
        found.retain(|(_, function)| function.is_exact);
    }
    let wanted = escape(wanted.as_bytes());
    ensure!(
        !found.is_empty(),
        "no function {wanted} is found in process {pid}, in {} or its {} libraries; it may be \
         inlined, stripped of its symbol, or in a library that is not loaded yet",
        images[0].name,
        images.len() - 1
    );
    let names = BTreeSet::from_iter(found.iter().map(|(_, function)| function.name.as_str()));
    if names.len() > 1 {
        let listed = Vec::from_iter(names.iter().copied().take(LISTED_NAMES)).join(", ");
        bail!("{wanted} could be any of {} functions; give a whole name: {listed}", names.len());
    }
    Ok(found)
}

/// Why replacing a return address could end the process.
fn hazard(images: &[Image], pid: u32) -> Option<&'static str> {
    let unwinds = |it: &Image| it.binary.symbols().address_of(b"_Unwind_RaiseException").is_some();
    if images.iter().any(unwinds) {
        return Some("an exception or a panic passed through it");
    }
    // These return through a system call, which filters deny until a fix that cannot be asked for.
    let system = rustix::system::uname();
    let release = system.release().to_bytes();
    let is_affected =
        ["6.11.", "6.12.", "6.13."].iter().any(|it| release.starts_with(it.as_bytes()));
    let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let is_filtered = String::from_utf8_lossy(&status).contains("\nSeccomp:\t2");
    (cfg!(target_arch = "x86_64") && is_affected && is_filtered)
        .then_some("its seccomp filter denied this kernel's uretprobe system call")
}

/// The probes for one function, by address.
fn plan(
    image: &Image,
    function: &Found,
    hazard: Option<&str>,
    prefers_trampoline: bool,
) -> Result<Vec<(Probe, u64)>> {
    let (Image { name: file, binary, .. }, &Found { ref name, start, end, .. }) = (image, function);
    ensure!(
        !binary.is_go(),
        "{file} is a Go program, which cannot be timed: Go moves its stacks, so a return probe \
         would crash it"
    );
    ensure!(binary.is_64_bit(), "{file} is a 32-bit program, and only 64-bit ones can be timed");
    ensure!(
        !binary.is_resolver(start),
        "{name} in {file} only picks an implementation when the program starts (it is an ifunc); \
         give that implementation's name, or its caller's"
    );
    let exits = Exits::of(binary, start, end);
    let is_plain = exits.as_ref().is_some_and(|it| !it.has_tail_call && !it.has_indirect_jump);
    let Exits { returns, has_tail_call, loops_to_start, .. } = exits.unwrap_or_default();
    let entry = (if loops_to_start { Probe::LoopingEntry } else { Probe::Entry }, start);
    let remedy = "--return-probe takes that risk";
    match hazard {
        _ if is_plain && returns.is_empty() => bail!("{name} in {file} never returns"),
        None if !is_plain || prefers_trampoline => {
            return Ok(vec![(Probe::Trampoline, start), entry]);
        }
        Some(hazard) if returns.is_empty() => bail!(
            "{name} has no return instruction to probe, and a return probe would crash the process \
             if {hazard}; time the function that it ends by calling, or its caller; {remedy}"
        ),
        Some(hazard) if has_tail_call => log::warn!(
            "calls of {name} that end in a tail call are not timed, as a return probe would crash \
             the process if {hazard}; {remedy}"
        ),
        _ => {}
    }
    Ok(returns.into_iter().map(|address| (Probe::Return, address)).chain([entry]).collect())
}
