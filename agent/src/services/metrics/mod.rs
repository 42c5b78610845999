//! Turns what the kernel side has counted into Prometheus's text format, within a budget of series.

mod blockers;
mod family;
mod grouping;
mod host;
mod limiter;
mod own;
mod settings;
mod tracing;

use std::time::{Duration, Instant, SystemTime};

use prometheus::TextEncoder;
use runlag_capture::{Cause, Collect};
use runlag_host::{PodNames, pod_path};

use self::blockers::BlockerSeries;
use self::family::{Family, seconds};
use self::grouping::Grouping;
use self::limiter::{OTHER, SeriesLimiter};
pub use self::own::{ServerCounters, Sources};
pub use self::settings::MetricsSettings;

/// With no scraper, the kernel's sums are still read before they can wrap.
const LONGEST_UNREAD: Duration = Duration::from_secs(600);

/// The part of the series that is for pairs of a victim and its blocker.
const PAIRS_PERCENT: usize = 7;
/// Each cgroup's series for its other blockers, its delay after wakeups, and what it inflicts.
const BLOCKER_SERIES_PER_CGROUP: usize = 3;

pub struct Exporter {
    sources: Sources,
    limiter: SeriesLimiter,
    blockers: BlockerSeries,
    bounds: Vec<u64>,
    cgroup_bounds: Vec<u64>,
    max_series: usize,
    started: SystemTime,
    read_at: Instant,
}

impl Exporter {
    pub fn new(sources: Sources, settings: &MetricsSettings) -> Self {
        let MetricsSettings { cgroup_level, cgroup_include, cgroup_exclude, .. } = settings;
        let grouping = Grouping::new(*cgroup_level, cgroup_include, cgroup_exclude);
        Self {
            sources,
            limiter: SeriesLimiter::new(grouping, Instant::now()),
            blockers: BlockerSeries::default(),
            bounds: settings.buckets.0.clone(),
            cgroup_bounds: settings.cgroup_buckets.0.clone(),
            max_series: settings.max_series as usize,
            started: SystemTime::now(),
            read_at: Instant::now(),
        }
    }

    /// Settles the cgroups that have been removed, so that their slots can be used again.
    pub fn upkeep(&mut self) {
        self.limiter.add(self.sources.capture.collect_cgroups(Collect::Removed), Instant::now());
        self.take_blocker_times();
        if self.read_at.elapsed() > LONGEST_UNREAD {
            self.families();
        }
    }

    pub fn render(&mut self) -> prometheus::Result<String> {
        let families: Vec<_> = self.families().into_iter().filter_map(Family::finish).collect();
        TextEncoder::new().encode_to_string(&families)
    }

    fn families(&mut self) -> Vec<Family> {
        self.read_at = Instant::now();
        let totals = self.sources.capture.totals();
        let mut families = host::families(&self.sources.capture, &totals, &self.bounds);
        families.extend(own::families(&self.sources, &totals, self.started));
        families.extend(tracing::families(&self.sources.tracer, &self.bounds));

        let none = limiter::Usage::default();
        let series = |families: &[Family]| families.iter().map(Family::series).sum::<usize>();
        let mut per_cgroup = series(&self.cgroup_families([("/", &none)].into_iter()))
            + self.info_family(["/"].into_iter()).series();
        let mut pair_series = 0;
        if self.sources.blame.is_some() {
            per_cgroup += BLOCKER_SERIES_PER_CGROUP;
            pair_series = self.max_series * PAIRS_PERCENT / 100;
        }
        let slots = limiter::slots(self.max_series, series(&families) + pair_series, per_cgroup);
        self.limiter.scrape(
            self.sources.capture.collect_cgroups(Collect::All),
            slots,
            self.read_at,
        );

        families.extend(self.cgroup_families(self.limiter.series()));
        self.take_blocker_times();
        let labels = || self.limiter.series().map(|(label, _)| label);
        if self.sources.blame.is_some() {
            let is_known = |label: &str| self.limiter.knows(label);
            self.blockers.scrape(labels(), is_known, pair_series, self.read_at);
            families.extend(self.blockers.families());
        }
        let blockers = self.blockers.blockers();
        families.push(self.info_family(labels().chain(blockers.iter().map(|label| &**label))));
        families.push(
            Family::new("runlag_cgroups_in_other", "Cgroups that max-series leaves no room for.")
                .gauge(&[], self.limiter.without_slot() as f64),
        );
        families
    }

    fn cgroup_families<'a>(
        &self,
        cgroups: impl Iterator<Item = (&'a str, &'a limiter::Usage)>,
    ) -> [Family; 3] {
        let mut delay =
            Family::new("runlag_cgroup_sched_delay_seconds", "Time from runnable until running.");
        let mut run = Family::new("runlag_cgroup_run_seconds_total", "Time on a CPU.");
        let mut causes = Family::new(
            "runlag_cgroup_delay_cause_seconds_total",
            "The delay, by what had the CPU.",
        );
        for (label, usage) in cgroups {
            let cgroup = ("cgroup", label);
            delay = delay.histogram(&[cgroup], &self.cgroup_bounds, &usage.delay);
            run = run.counter(&[cgroup], seconds(usage.run_ns));
            for (cause, time) in Cause::ALL.into_iter().zip(usage.causes_ns) {
                causes = causes.counter(&[cgroup, ("cause", cause.name())], seconds(time));
            }
        }
        [delay, run, causes]
    }

    fn info_family<'a>(&self, labels: impl Iterator<Item = &'a str>) -> Family {
        let mut info = Family::new("runlag_cgroup_info", "Names to join on.");
        let directory = self.sources.pods.directory();
        for label in labels.filter(|&label| label != OTHER) {
            let PodNames { pod, container } = directory.names(label);
            let (namespace, pod) =
                pod.as_ref().and_then(|pod| pod.split_once('/')).unwrap_or_default();
            let labels = [
                ("cgroup", label),
                ("unit", runlag_host::cgroup::unit(label).unwrap_or_default()),
                ("namespace", namespace),
                ("pod", pod),
                ("pod_uid", &pod_path::pod_uid(label).unwrap_or_default()),
                ("container", &container.unwrap_or_default()),
            ];
            info = info.gauge(&labels, 1.0);
        }
        info
    }

    fn take_blocker_times(&mut self) {
        if let Some(blame) = &self.sources.blame {
            self.blockers.add(blame.take_blocker_times());
        }
    }
}
