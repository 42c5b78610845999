//! From what the user asks for and the PMU offers to an event's attributes.

use std::path::Path;

use runlag_perfdata::{Attr, AttrFlags};

use crate::sysfs::Words;
use crate::terms::Terms;
use crate::{CoreSight, Error, Intel, Kind, Pmu, Spec, attrs};

#[derive(Clone, Debug)]
pub enum Hardware {
    Intel(Intel),
    CoreSight(CoreSight),
}

/// A checked configuration, not yet tied to any task or CPU.
#[derive(Clone, Debug)]
pub struct Plan {
    pub pmu: Pmu,
    pub attr: Attr,
    pub hardware: Hardware,
    /// Whether each thread has a ring that follows it, instead of each CPU having one.
    pub is_per_thread: bool,
}

impl Plan {
    /// Takes the first of `specs` whose PMU is in `devices`, or with none [`Spec::default_for`].
    pub fn new(devices: &Path, specs: &[Spec]) -> Result<Self, Error> {
        Self::with(devices, specs, false)
    }

    pub fn with(devices: &Path, specs: &[Spec], is_per_thread: bool) -> Result<Self, Error> {
        let defaults = Kind::ALL.map(Spec::default_for);
        let specs = if specs.is_empty() { &defaults } else { specs };
        let pmu = Pmu::find(devices, &Vec::from_iter(specs.iter().map(|spec| spec.kind)))?;
        let spec = specs.iter().find(|spec| spec.kind == pmu.kind).unwrap_or(&specs[0]);

        let mut terms = Terms { pmu: &pmu, words: [0; 4], chosen: [0; 4] };
        spec.terms.iter().try_for_each(|(term, value)| terms.choose(term, *value))?;
        let hardware = match (pmu.kind, &spec.sink) {
            (Kind::IntelPt, None) => Hardware::Intel(Intel::configure(&mut terms)?),
            (Kind::IntelPt, Some(_)) => return Err(Error::Term("only cs_etm has sinks".into())),
            (Kind::CoreSight, sink) => Hardware::CoreSight(CoreSight::configure(
                &mut terms,
                sink.as_deref(),
                is_per_thread,
            )?),
        };
        let mut attr = attrs::attr(&spec.to_string(), pmu.number, 0);
        [attr.config, attr.config1, attr.config2, attr.config3] = terms.words;
        attr.flags.set(AttrFlags::EXCLUDE_USER, !spec.traces('u'));
        attr.flags.set(AttrFlags::EXCLUDE_KERNEL, !spec.traces('k'));
        attr.flags.set(AttrFlags::EXCLUDE_HV, !spec.traces('h'));
        let can_exclude_guests = pmu.kind == Kind::CoreSight || Intel::kvm_separates_guests();
        attr.flags.set(AttrFlags::EXCLUDE_GUEST, can_exclude_guests);
        Ok(Self { pmu, attr, hardware, is_per_thread })
    }

    pub(crate) fn words(&self) -> Words {
        let Attr { config, config1, config2, config3, .. } = self.attr;
        [config, config1, config2, config3]
    }

    pub fn term(&self, term: &str) -> u64 {
        self.pmu.get(&self.words(), term)
    }

    /// Every term that is not 0, in perf's syntax.
    pub fn terms(&self) -> String {
        let terms = self.pmu.fields.keys().map(|term| (term, self.term(term)));
        let terms =
            terms.filter(|(_, value)| *value != 0).map(|(it, value)| format!("{it}={value}"));
        Vec::from_iter(terms).join(",")
    }

    pub fn traces_kernel(&self) -> bool {
        !self.attr.flags.contains(AttrFlags::EXCLUDE_KERNEL)
    }

    pub fn has_unit(&self, cpu: u32) -> bool {
        match &self.hardware {
            Hardware::Intel(_) => true,
            Hardware::CoreSight(coresight) => coresight.units.contains_key(&cpu),
        }
    }

    /// Whether the CPUs' trace lands in one buffer, which can be read only while all have stopped.
    pub fn shares_sink(&self) -> bool {
        matches!(&self.hardware, Hardware::CoreSight(coresight) if coresight.shares_sink)
    }

    pub fn has_trbe(&self) -> bool {
        self.pmu.kind == Kind::CoreSight && !self.shares_sink()
    }

    /// Why the trace cannot say how long a call took, if it cannot.
    pub fn timing_problem(&self) -> Option<&'static str> {
        match &self.hardware {
            Hardware::Intel(_) if self.term("tsc") == 0 => {
                Some("tsc=0 leaves the trace without time")
            }
            Hardware::Intel(_) if self.term("branch") == 0 && self.pmu.mask("branch") != 0 => {
                Some("branch=0 leaves the trace without calls")
            }
            Hardware::Intel(_) if self.term("mtc") + self.term("cyc") == 0 => {
                Some("with neither mtc nor cyc the trace has time only at its sync points")
            }
            Hardware::Intel(_) => None,
            Hardware::CoreSight(_) if self.term("timestamp") == 0 => {
                Some("the trace has no timestamps")
            }
            Hardware::CoreSight(coresight) if !coresight.has_kernel_time() => {
                Some("timestamps are not from the kernel's counter (ts_source is not 1)")
            }
            Hardware::CoreSight(_) if self.term("timestamp") == 15 => {
                Some("timestamp=15 gives time only at sync points")
            }
            Hardware::CoreSight(_) => None,
        }
    }
}
