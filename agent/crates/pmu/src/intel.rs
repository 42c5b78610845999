//! Intel PT's defaults and limits.

use std::fs;

use runlag_perfdata::TimeConv;

use crate::terms::Terms;
use crate::{Error, Pmu};

/// An MTC every 8 ticks of the crystal, and a PSB every 16 KiB.
const PERIOD: u32 = 3;

/// Terms that a CPU may lack, and the capability that says so.
const FEATURES: [(&str, &str); 7] = [
    ("cyc", "psb_cyc"),
    ("mtc", "mtc"),
    ("ptw", "ptwrite"),
    ("fup_on_ptw", "ptwrite"),
    ("pwr_evt", "power_event_trace"),
    ("event", "event_trace"),
    ("notnt", "tnt_disable"),
];
/// Terms with a mask of valid values, and the capability that they depend on.
const PERIODS: [(&str, &str, &str); 3] = [
    ("mtc_period", "mtc_periods", "mtc"),
    ("psb_period", "psb_periods", "psb_cyc"),
    ("cyc_thresh", "cycle_thresholds", "psb_cyc"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Intel {
    /// TSC ticks per crystal tick, as a fraction; zeros if unknown.
    pub tsc_per_crystal: (u32, u32),
    /// The TSC's rate in bus clocks; 0 if unknown.
    pub nominal_ratio: u32,
}

/// The valid value that is nearest to [`PERIOD`], a shorter one before a longer.
fn nearest(valid: u64) -> Option<u64> {
    let shorter = (valid & ((2 << PERIOD) - 1)).checked_ilog2();
    shorter.or((valid != 0).then(|| valid.trailing_zeros())).map(u64::from)
}

impl Intel {
    pub(crate) fn configure(terms: &mut Terms) -> Result<Self, Error> {
        let pmu = terms.pmu;
        let cap = |name: &str| pmu.hex(&format!("caps/{name}"));
        let valid = |mask, feature| cap(mask).filter(|_| cap(feature) != Some(0)).unwrap_or(0);
        for term in ["tsc", "pt", "branch"] {
            terms.default_to(term, 1);
        }
        if let Some(period) = nearest(valid("mtc_periods", "mtc")) {
            terms.default_to("mtc", 1);
            terms.default_to("mtc_period", period);
            // As in perf, the sync period is left alone where there is no MTC.
            terms.default_to("psb_period", nearest(valid("psb_periods", "psb_cyc")).unwrap_or(0));
        }
        // The bit only says that `branch` counts, and perf too sets it regardless.
        if pmu.mask("pt") != 0 {
            terms.choose("pt", 1)?;
        }
        for (term, feature) in FEATURES {
            if terms.get(term) != 0 && cap(feature).unwrap_or(0) == 0 {
                return Err(Error::Term(format!(
                    "{term}: this CPU lacks it (caps/{feature} is 0)"
                )));
            }
        }
        for (term, mask, feature) in PERIODS {
            let valid =
                valid(mask, feature) | u64::from(term != "mtc_period" || terms.get("mtc") == 0);
            let value = terms.get(term);
            if valid.unbounded_shr(value as u32) & 1 == 0 {
                let valid = (0..64).filter(|it| valid >> it & 1 == 1).map(|it| it.to_string());
                let valid = Vec::from_iter(valid).join(", ");
                return Err(Error::Term(format!("{term}={value}: this CPU takes {valid}")));
            }
        }
        let ratio = pmu.text("tsc_art_ratio").and_then(|ratio| {
            let (ticks, per) = ratio.split_once(':')?;
            ticks.parse().ok().zip(per.parse().ok())
        });
        let nominal_ratio = pmu.decimal("max_nonturbo_ratio").unwrap_or(0);
        Ok(Self { tsc_per_crystal: ratio.unwrap_or_default(), nominal_ratio })
    }

    /// Whether KVM gives guests the trace unit, so that the host's events do not see them.
    pub(crate) fn kvm_separates_guests() -> bool {
        fs::read_to_string("/sys/module/kvm_intel/parameters/pt_mode").is_ok_and(|it| it == "1\n")
    }

    /// The words of perf's `AUXTRACE_INFO`.
    pub(crate) fn info(
        &self,
        pmu: &Pmu,
        is_per_thread: bool,
        time: &TimeConv,
        is_snapshot: bool,
        filter: &str,
    ) -> Vec<u64> {
        const CPU_WIDE_SWITCHES: u64 = 3;
        let per_cpu = u64::from(!is_per_thread);
        let [tsc, noretcomp, mtc, period, cyc] =
            ["tsc", "noretcomp", "mtc", "mtc_period", "cyc"].map(|term| pmu.mask(term));
        let (ticks, per) = self.tsc_per_crystal;
        let mut words =
            vec![pmu.number.into(), time.shift, time.mult, time.zero, 1, tsc, noretcomp];
        words.extend([per_cpu * CPU_WIDE_SWITCHES, is_snapshot.into(), per_cpu, mtc, period]);
        words.extend([
            ticks.into(),
            per.into(),
            cyc,
            self.nominal_ratio.into(),
            filter.len() as u64,
        ]);
        if !filter.is_empty() {
            let text = [filter.as_bytes(), &[0; 8]].concat();
            words.extend(text.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
        }
        words.push(pmu.hex("caps/event_trace").unwrap_or(0));
        words
    }
}
