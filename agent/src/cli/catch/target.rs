//! Finds the function that the user named, and plans its probes.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail, ensure};
use runlag_symbols::Found;
use runlag_text::escape;

use super::code::{MAX_PROBES, Plan};
use super::generated;
use super::process::{Image, Process};

const LISTED_NAMES: usize = 8;

pub struct Target {
    pub process: Process,
    pub function: String,
    pub file: String,
    pub plan: Plan,
}

impl Target {
    /// `id` may be that of any of the process's threads.
    pub fn find(id: u32, wanted: &str, uses_return_probe: bool) -> Result<Self> {
        let process = Process::open(id)?;
        let found = functions_named(&process, wanted)?;
        let function = found[0].1.name.clone();
        let (mut plan, mut files, mut refusals) =
            (Plan::new(uses_return_probe), BTreeSet::new(), Vec::new());
        for (image, candidate) in &found {
            match add_to_plan(&mut plan, &process, image, candidate) {
                Ok(()) => _ = files.insert(image.name.as_str()),
                Err(why) => refusals.push(format!("{function} in {}: {why}", image.name)),
            }
        }
        if let Some(refusal) = refusals.first() {
            ensure!(!files.is_empty(), "cannot time {refusal}");
            let (refused, all) = (refusals.len(), found.len());
            log::warn!(
                "cannot time {refused} of the {all} functions of this name, such as {refusal}"
            );
        }
        ensure!(
            plan.sites.len() <= MAX_PROBES,
            "timing {function} needs {} probes, and the limit is {MAX_PROBES}; if it has \
             overloads, give the mangled name of one, or else time its caller",
            plan.sites.len()
        );
        if found.iter().any(|(image, candidate)| image.binary.is_resolver(candidate.start)) {
            log::info!(
                "{function} is an ifunc: catch times the implementation for this CPU, which other \
                 functions may share"
            );
        }
        plan.follow_tail_calls(&process);
        let file = Vec::from_iter(files).join(", ");
        Ok(Self { process, function, file, plan })
    }
}

fn add_to_plan(plan: &mut Plan, process: &Process, image: &Image, found: &Found) -> Result<()> {
    let start = image.to_process(found.start);
    ensure!(
        found.start < found.end || image.binary.is_typed_as_function(found.start),
        "its symbol has neither a size nor a type, so it may be data, which a probe would change"
    );
    if !image.binary.is_resolver(found.start) {
        return Ok(plan.add_entry(process, start)?);
    }
    let mut starts = BTreeSet::from_iter(process.implementations(found.name.as_bytes(), start));
    starts.retain(|&start| image.contains(start));
    let mut outcome = Err(anyhow!(
        "it is an ifunc whose implementation is not in this file (it may be in the vDSO, which \
         cannot be probed); time its caller"
    ));
    for start in starts {
        plan.add_entry(process, start)?;
        outcome = Ok(());
    }
    outcome
}

/// Overloads and copies of a function all count, but different functions do not.
fn functions_named<'a>(process: &'a Process, wanted: &str) -> Result<Vec<(&'a Image, Found)>> {
    let search = |image: &'a Image| {
        let found = image.binary.functions_named(wanted).into_iter();
        found.filter(|it| image.contains(image.to_process(it.start))).map(move |it| (image, it))
    };
    let mut found: Vec<_> = process.images.iter().flat_map(search).collect();
    if found.iter().any(|(_, function)| function.is_exact) {
        found.retain(|(_, function)| function.is_exact);
    }
    if found.is_empty()
        && let Some(reason) = generated::why_not_found(process.pid.get(), wanted)
    {
        bail!(reason);
    }
    let wanted = escape(wanted.as_bytes());
    ensure!(
        !found.is_empty(),
        "process {} has no function {wanted}, in {} or its {} libraries; it may be inlined, \
         stripped of its symbol, or in a library that is not loaded yet",
        process.pid,
        process.images[0].name,
        process.images.len() - 1
    );
    let names = BTreeSet::from_iter(found.iter().map(|(_, function)| function.name.as_str()));
    if names.len() > 1 {
        let listed = Vec::from_iter(names.iter().copied().take(LISTED_NAMES)).join(", ");
        bail!("{wanted} matches {} functions; give the full name of one: {listed}", names.len());
    }
    Ok(found)
}
