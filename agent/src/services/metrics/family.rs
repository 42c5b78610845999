//! Builds Prometheus families from values that are counted elsewhere.

use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use runlag_capture::Distribution;

pub type Labels<'a> = &'a [(&'a str, &'a str)];

pub struct Family(MetricFamily);

impl Family {
    pub fn new(name: &str, help: &str) -> Self {
        let mut family = MetricFamily::default();
        family.set_name(name.into());
        family.set_help(help.into());
        Self(family)
    }

    pub fn counter(self, labels: Labels, value: f64) -> Self {
        let mut counter = Counter::default();
        counter.set_value(value);
        self.push(MetricType::COUNTER, labels, |metric| metric.set_counter(counter))
    }

    pub fn gauge(self, labels: Labels, value: f64) -> Self {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.push(MetricType::GAUGE, labels, |metric| metric.set_gauge(gauge))
    }

    pub fn histogram(self, labels: Labels, bounds: &[u64], observed: &Distribution) -> Self {
        let mut so_far = 0;
        let buckets = bounds.iter().enumerate().map(|(at, &bound)| {
            so_far += observed.counts.get(at).unwrap_or(&0);
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(seconds(bound));
            bucket.set_cumulative_count(so_far);
            bucket
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(observed.count());
        histogram.set_sample_sum(seconds(observed.sum_ns));
        self.push(MetricType::HISTOGRAM, labels, |metric| metric.set_histogram(histogram))
    }

    fn push(mut self, kind: MetricType, labels: Labels, fill: impl FnOnce(&mut Metric)) -> Self {
        let pairs = labels.iter().map(|&(name, value)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        });
        let mut metric = Metric::from_label(pairs.collect());
        fill(&mut metric);
        self.0.set_field_type(kind);
        self.0.mut_metric().push(metric);
        self
    }

    /// The number of series that Prometheus stores for this family.
    pub fn series(&self) -> usize {
        let per_metric = |metric: &Metric| match self.0.get_field_type() {
            // +Inf, the sum and the count come on top.
            MetricType::HISTOGRAM => metric.get_histogram().get_bucket().len() + 3,
            _ => 1,
        };
        self.0.get_metric().iter().map(per_metric).sum()
    }

    /// `None` if it has no series, which the text format cannot express.
    pub fn finish(self) -> Option<MetricFamily> {
        (!self.0.get_metric().is_empty()).then_some(self.0)
    }
}

pub fn seconds(nanoseconds: impl Into<u128>) -> f64 {
    nanoseconds.into() as f64 / 1e9
}
