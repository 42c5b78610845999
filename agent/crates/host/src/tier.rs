//! Tiers of privilege: what each needs, and which one a process has.

use std::{fmt, io};

use runlag_capture::host;
use rustix::io::Errno;
use rustix::thread::{CapabilitySet as Caps, CapabilitySets, capabilities, set_capabilities};
use serde::{Deserialize, Serialize};

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Tier {
    /// Metrics, events, and incidents that name tasks
    Metrics,
    /// Also the functions that blockers were running
    Stacks,
    /// Also hardware trace
    Trace,
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

struct Need {
    tier: Tier,
    capability: Caps,
    /// A wider capability that the kernel takes in its place.
    substitute: Caps,
    purpose: &'static str,
}

const NEEDS: [Need; 7] = {
    const fn need(tier: Tier, capability: Caps, substitute: Caps, purpose: &'static str) -> Need {
        Need { tier, capability, substitute, purpose }
    }
    [
        need(Tier::Metrics, Caps::BPF, Caps::SYS_ADMIN, "eBPF"),
        need(Tier::Metrics, Caps::PERFMON, Caps::SYS_ADMIN, "tracepoints"),
        need(Tier::Stacks, Caps::SYS_PTRACE, Caps::empty(), "other users' processes"),
        need(Tier::Stacks, Caps::DAC_READ_SEARCH, Caps::DAC_OVERRIDE, "private programs"),
        need(Tier::Stacks, Caps::CHECKPOINT_RESTORE, Caps::SYS_ADMIN, "deleted programs"),
        need(Tier::Stacks, Caps::SYSLOG, Caps::empty(), "the kernel's functions"),
        need(Tier::Trace, Caps::IPC_LOCK, Caps::empty(), "trace buffers"),
    ]
};

impl Tier {
    /// Those of the capabilities `held` that this tier uses.
    fn uses(self, held: Caps) -> Caps {
        let needs = NEEDS.iter().filter(|need| need.tier <= self);
        let used = needs
            .map(|it| if held.contains(it.capability) { it.capability } else { it.substitute });
        // Only for decoding the kernel's own code.
        let optional = if self == Self::Trace { Caps::SYS_RAWIO } else { Caps::empty() };
        held & (used.collect::<Caps>() | optional)
    }
}

/// What a process lacks for each tier.
#[derive(Serialize, Deserialize)]
pub struct TierStatus {
    /// As `--tier` set it.
    ceiling: Option<Tier>,
    lacks: Vec<(Tier, String)>,
}

impl TierStatus {
    /// `ceiling` is the value of `--tier`.
    pub fn of_this_process(ceiling: Option<Tier>) -> io::Result<Self> {
        let held = capabilities(None)?.effective;
        let mut status = Self::new(held, ceiling);
        status.require_perf_events(held);
        status.require_host_pids();
        Ok(status)
    }

    fn new(held: Caps, ceiling: Option<Tier>) -> Self {
        let unmet = NEEDS.iter().filter(|it| !held.intersects(it.capability | it.substitute));
        let lacks = unmet.map(|need| {
            let name = String::from_iter(need.capability.iter_names().map(|(name, _)| name));
            (need.tier, format!("CAP_{name} ({})", need.purpose))
        });
        let barred = [Tier::Stacks, Tier::Trace].into_iter();
        let barred = barred.filter(|&tier| ceiling.is_some_and(|ceiling| tier > ceiling)).take(1);
        let barred = barred.map(|tier| (tier, format!("--tier {tier}")));
        Self { ceiling, lacks: barred.chain(lacks).collect() }
    }

    /// Asks the kernel, as only some take a `perf_event_paranoid` above 2 for a ban.
    fn require_perf_events(&mut self, held: Caps) {
        let Err(error) = host::try_perf_event() else { return };
        let may_be_paranoid = !held.contains(Caps::SYS_ADMIN)
            && host::perf_event_paranoid().is_none_or(|level| level > 2);
        let lack = if Errno::from_io_error(&error) != Some(Errno::ACCESS) {
            format!("perf_event_open(2), which fails: {error}")
        } else if may_be_paranoid {
            "kernel.perf_event_paranoid of 2 or less, or CAP_SYS_ADMIN (perf events)".into()
        } else {
            "perf events, which a security module denies (in SELinux, allow the class perf_event)"
                .into()
        };
        self.lacks.push((Tier::Stacks, lack));
    }

    fn require_host_pids(&mut self) {
        if host::pid_namespace() != host::HOST_PID_NAMESPACE {
            self.lacks.push((Tier::Stacks, "the host's pid namespace".into()));
        }
    }

    pub fn add_lack(&mut self, tier: Tier, what: String) {
        self.lacks.push((tier, what));
    }

    /// The highest tier for which nothing is lacking.
    pub fn tier(&self) -> Option<Tier> {
        let tiers = [Tier::Metrics, Tier::Stacks, Tier::Trace].into_iter();
        tiers.take_while(|tier| self.lacks.iter().all(|(wanting, _)| wanting != tier)).last()
    }

    /// Whether this is less than was asked for. Unasked, the agent means to name functions.
    pub fn is_below_wanted(&self) -> bool {
        self.tier() < self.ceiling.or(Some(Tier::Stacks))
    }
}

/// The tier, and what is lacking for the next, or for the one that was asked for.
impl fmt::Display for TierStatus {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let tier = self.tier();
        formatter.write_str(&tier.map_or("none".into(), |tier| tier.to_string()))?;
        let next = match tier {
            None => Tier::Metrics,
            Some(Tier::Metrics) if self.ceiling != Some(Tier::Trace) => Tier::Stacks,
            Some(Tier::Metrics | Tier::Stacks) => Tier::Trace,
            Some(Tier::Trace) => return Ok(()),
        };
        let lacks = self.lacks.iter().filter(|(tier, _)| *tier <= next);
        let lacks = Vec::from_iter(lacks.map(|(_, lack)| lack.as_str()));
        write!(formatter, "; {next} needs {}", lacks.join(", "))
    }
}

/// Gives up, for good, the capabilities of this thread that `tier` does not use.
pub fn confine(tier: Tier) -> io::Result<()> {
    let held = capabilities(None)?.effective;
    let hold = |effective, permitted| {
        set_capabilities(None, CapabilitySets { effective, permitted, inheritable: Caps::empty() })
    };
    let mut kept = tier.uses(held);
    hold(kept, held)?;
    // Tracing opens its events on demand, long after the start.
    if tier == Tier::Trace && host::try_perf_event().is_err() {
        kept |= held & Caps::SYS_ADMIN;
    }
    hold(kept, kept)?;
    // Or root would have them all again after an exec.
    Ok(rustix::thread::set_no_new_privs(true)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tier_is_named_with_what_the_next_one_needs() {
        let told = |held, ceiling| TierStatus::new(held, ceiling).to_string();
        let all = Caps::all();
        assert_eq!(told(Caps::BPF, None), "none; metrics needs CAP_PERFMON (tracepoints)");
        assert_eq!(
            told(all - Caps::SYSLOG - Caps::IPC_LOCK, None),
            "metrics; stacks needs CAP_SYSLOG (the kernel's functions)"
        );
        assert_eq!(
            told(all - Caps::SYSLOG - Caps::IPC_LOCK, Some(Tier::Trace)),
            "metrics; trace needs CAP_SYSLOG (the kernel's functions), CAP_IPC_LOCK (trace buffers)"
        );
        assert_eq!(told(all, Some(Tier::Stacks)), "stacks; trace needs --tier trace");
        assert_eq!(told(all, None), "trace");
    }

    #[test]
    fn a_wider_capability_is_kept_only_in_place_of_a_missing_one() {
        assert_eq!(Tier::Metrics.uses(Caps::all()), Caps::BPF | Caps::PERFMON);
        assert_eq!(Tier::Metrics.uses(Caps::SYS_ADMIN | Caps::CHOWN), Caps::SYS_ADMIN);
    }
}
