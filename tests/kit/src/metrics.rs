//! Reads Prometheus's text format.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

/// Each series, written as in the text, with its value.
pub struct Metrics(pub BTreeMap<String, f64>);

impl Metrics {
    pub fn parse(text: &str) -> Result<Self> {
        let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| {
            let (series, value) = line.rsplit_once(' ').with_context(|| line.to_owned())?;
            Ok((series.to_owned(), value.parse()?))
        });
        samples.collect::<Result<_>>().map(Self)
    }

    /// # Panics
    /// If the series is missing.
    pub fn value(&self, series: &str) -> f64 {
        *self.0.get(series).unwrap_or_else(|| panic!("there is no {series}"))
    }

    /// The sum over every series of a metric.
    pub fn total(&self, name: &str) -> f64 {
        let named = self.0.iter().filter(|(series, _)| series.split('{').next() == Some(name));
        named.map(|(_, value)| value).sum()
    }

    pub fn of_cgroup(&self, name: &str, cgroup: &str) -> Option<f64> {
        let quoted = cgroup.replace('\\', r"\\").replace('"', "\\\"");
        self.0.get(&format!("{name}{{cgroup=\"{quoted}\"}}")).copied()
    }

    pub fn lost(&self, stage: &str) -> f64 {
        self.value(&format!("runlag_lost_total{{stage=\"{stage}\"}}"))
    }
}
