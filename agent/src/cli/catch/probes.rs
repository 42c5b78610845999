//! Puts a plan's probes into the process, and takes them out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};
use runlag_capture::calls::{CallTimer, Probe, ProbeKind, ProbeSite};
use runlag_sync::lock;

use super::code::Site;
use super::overhead::HitCost;
use super::target::Target;

/// Removing a probe is mostly waiting for the kernel, and some of those waits can overlap.
const REMOVAL_THREADS: usize = 16;

/// Dropping this waits until every probe is gone.
pub struct Probes {
    cost: HitCost,
    /// By address.
    attached: BTreeMap<u64, (Site, Vec<Probe>)>,
    destinations: BTreeMap<u64, u64>,
    removals: Vec<JoinHandle<()>>,
}

impl Probes {
    pub fn new(timer: &mut CallTimer) -> Result<Self> {
        let (cost, calibration_probes) = HitCost::measure(timer)?;
        let (attached, destinations, removals) = Default::default();
        let mut probes = Self { cost, attached, destinations, removals };
        probes.remove_in_background(calibration_probes);
        Ok(probes)
    }

    /// Adds what the plan has gained since the last time.
    pub fn apply(&mut self, target: &Target, timer: &mut CallTimer) -> Result<()> {
        for (&address, site) in &target.plan.sites {
            let known = self.attached.get_mut(&address);
            if known.as_ref().is_none_or(|(known, _)| known != site) {
                timer.set_site(address, ProbeSite { cost_ns: self.cost.of(site), ..site.probe })?;
            }
            match known {
                Some((known, _)) => *known = *site,
                None => _ = self.attached.insert(address, (*site, attach(target, timer, address)?)),
            }
        }
        // Only now may calls be led to the new probes.
        for (&destination, &next) in &target.plan.destinations {
            if self.destinations.insert(destination, next).is_none() {
                timer.set_destination(destination, next)?;
            }
        }
        Ok(())
    }

    /// The address of the probe that has cost the most.
    pub fn costliest(&self, timer: &CallTimer) -> Option<u64> {
        let costs = self
            .attached
            .iter()
            .map(|(&address, (site, _))| (timer.hits(address) * self.cost.of(site), address));
        costs.max().map(|(_, address)| address)
    }

    /// Returns at once. The kernel is slow to remove each probe, so the busiest go first.
    pub fn remove(&mut self, timer: &CallTimer) {
        let mut probes = Vec::from_iter(std::mem::take(&mut self.attached));
        probes.sort_by_cached_key(|(address, _)| std::cmp::Reverse(timer.hits(*address)));
        self.remove_in_background(probes.into_iter().flat_map(|(_, (_, probes))| probes).collect());
    }

    fn remove_in_background(&mut self, probes: Vec<Probe>) {
        let threads = probes.len().min(REMOVAL_THREADS);
        // If no thread can be started, the probes are dropped here with the queue.
        let queue = Arc::new(Mutex::new(probes.into_iter()));
        for _ in 0..threads {
            let queue = queue.clone();
            let next = move || lock(&queue).next();
            let remove = move || std::iter::from_fn(next).for_each(drop);
            if let Ok(removal) = thread::Builder::new().spawn(remove) {
                self.removals.push(removal);
            }
        }
    }

    pub fn wait_until_removed(&mut self) {
        for removal in self.removals.drain(..) {
            let _ = removal.join();
        }
    }
}

impl Drop for Probes {
    fn drop(&mut self) {
        self.wait_until_removed();
    }
}

fn attach(target: &Target, timer: &mut CallTimer, address: u64) -> Result<Vec<Probe>> {
    let Target { process, plan, .. } = target;
    let position = process.image_at(address).and_then(|image| image.file_position(address));
    let (file, offset) = position.with_context(|| format!("no file holds {address:#x}"))?;
    let mut probes = vec![timer.attach(ProbeKind::Instruction, process.thread, &file, offset)?];
    if plan.sites[&address].has_return_probe {
        probes.push(timer.attach(ProbeKind::Return, process.thread, &file, offset)?);
    }
    // The kernel reports success even where it sets no breakpoint.
    ensure!(
        process.has_breakpoint(address),
        "the kernel set no probe in {}; it does not probe code that is mapped writable or shared",
        process.name_at(address).unwrap_or_default()
    );
    Ok(probes)
}
