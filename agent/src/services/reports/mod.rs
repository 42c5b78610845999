//! Reports: incidents and each minute's blame as JSON lines, for a log pipeline.
//!
//! The thread that makes an incident or a minute also makes its line, and a queue takes it from there.

mod blame;
mod line;
mod settings;
mod sink;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result};
use runlag_blame::Profile;
use runlag_incident::Incident;
use runlag_sync::lock;
use serde::Serialize;

pub use self::settings::ReportSettings;
use self::sink::Sink;
use crate::support::feed::{Feed, Listener};
use crate::support::line_queue::{LineCounts, LineQueue};
use crate::support::logging;
use crate::support::path::shown;
use crate::support::token_bucket::TokenBucket;

/// After a quiet time, so many minutes' worth of the rate may be written at once.
const BURST_MINUTES: f64 = 5.0;
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(600);

pub struct ReportService {
    queue: Arc<LineQueue>,
    host: String,
    boot_id: Option<String>,
    threshold: Duration,
    /// Each kind has bytes of its own, so that a storm of one does not silence the other.
    incident_bytes: Mutex<TokenBucket>,
    blame_bytes: Mutex<TokenBucket>,
    pub rate_limited: AtomicU64,
}

/// When dropped, gives the sink a moment to take the last lines.
pub struct Reports {
    pub service: Arc<ReportService>,
    incidents: Option<Listener<Incident>>,
    minutes: Option<Listener<Profile>>,
}

/// A report with its pod's name taken apart, as log pipelines label pods.
#[derive(Serialize)]
struct WithPod<'a, R> {
    namespace: Option<&'a str>,
    pod_name: Option<&'a str>,
    #[serde(flatten)]
    report: &'a R,
}

impl Reports {
    /// Comes before the agent's first message. Standard error may be the same pipe or socket as the
    /// report log, and then blocks once reports have filled it.
    pub fn prepare(settings: &ReportSettings) {
        if settings.report_log.is_some() {
            logging::queue_messages();
        }
    }

    /// `None` if reports are off.
    pub fn start(settings: &ReportSettings, node_name: Option<&str>) -> Result<Option<Self>> {
        let Some(path) = &settings.report_log else { return Ok(None) };
        let sink = Sink::open(path).with_context(|| {
            format!(
                "cannot open {} (set by --report-log; the systemd service can write in /var/log/runlag)",
                shown(path)
            )
        })?;
        logging::start_writer()?;
        let queue = LineQueue::start("runlag-reports", warning_of_failures(sink, path))?;
        let service = Arc::new(ReportService::new(settings, node_name, queue));
        Ok(Some(Self { service, incidents: None, minutes: None }))
    }

    pub fn listen(&mut self, incidents: &Feed<Incident>, minutes: Option<&Feed<Profile>>) {
        let [one, other] = [self.service.clone(), self.service.clone()];
        self.incidents = Some(incidents.listen(move |incident| one.report_incident(incident)));
        self.minutes = minutes.map(|feed| feed.listen(move |minute| other.report_minute(minute)));
    }
}

impl Drop for Reports {
    fn drop(&mut self) {
        let unwritten = self.service.queue.flush(SHUTDOWN_PATIENCE);
        if unwritten > 0 {
            log::warn!("the report log is blocked, so its last {unwritten} reports are lost");
        }
    }
}

fn warning_of_failures(mut sink: Sink, path: &Path) -> impl FnMut(&[u8]) -> io::Result<()> + use<> {
    let name = if sink.is_standard_output() { "standard output".into() } else { shown(path) };
    let mut warned_at = None::<Instant>;
    move |line| {
        let outcome = sink.write_line(line);
        if let Err(error) = &outcome
            && warned_at.is_none_or(|at| at.elapsed() > WARNING_INTERVAL)
        {
            log::warn!("cannot write reports to {name}: {error}; runlag_lost_total counts them");
            warned_at = Some(Instant::now());
        }
        outcome
    }
}

impl ReportService {
    fn new(settings: &ReportSettings, node_name: Option<&str>, queue: Arc<LineQueue>) -> Self {
        let host = settings.host(node_name);
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let per_minute = settings.report_rate as f64 / 2.0;
        let bucket = || {
            let (most, per_second) = (BURST_MINUTES * per_minute, per_minute / 60.0);
            Mutex::new(TokenBucket::new(most, per_second, Instant::now()))
        };
        Self {
            queue,
            host,
            boot_id: boot_id.map(|id| id.trim().into()),
            threshold: settings.report_threshold,
            incident_bytes: bucket(),
            blame_bytes: bucket(),
            rate_limited: AtomicU64::new(0),
        }
    }

    pub fn counts(&self) -> LineCounts {
        self.queue.counts()
    }

    fn report_incident(&self, incident: &Incident) {
        self.report("incident", &self.incident_bytes, incident.task.pod.as_deref(), incident);
    }

    fn report_minute(&self, minute: &Profile) {
        for report in blame::by_cgroup(&minute.entries(), minute.period, self.threshold) {
            self.report("blame", &self.blame_bytes, report.pod, &report);
        }
    }

    fn report(
        &self,
        kind: &'static str,
        bytes: &Mutex<TokenBucket>,
        pod: Option<&str>,
        report: &impl Serialize,
    ) {
        let mut bytes = lock(bytes);
        if bytes.left(Instant::now()) <= 0.0 {
            self.rate_limited.fetch_add(1, Relaxed);
            return;
        }
        let header = line::Header {
            kind,
            host: &self.host,
            boot_id: self.boot_id.as_deref(),
            lost_reports: self.rate_limited.load(Relaxed) + self.counts().dropped,
        };
        let (namespace, pod_name) = pod.and_then(|pod| pod.split_once('/')).unzip();
        match line::encode(header, &WithPod { namespace, pod_name, report }) {
            Ok(line) => {
                bytes.spend(line.len() as f64);
                self.queue.push(line);
            }
            Err(error) => log::error!("cannot write a report as JSON: {error}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_storm_of_incidents_is_limited_and_counted_and_leaves_room_for_blame() {
        let (sender, written) = mpsc::channel();
        let write = move |line: &[u8]| sender.send(line.to_vec()).map_err(io::Error::other);
        let settings = ReportSettings {
            report_log: None,
            report_rate: 1000,
            report_threshold: Duration::ZERO,
            report_host: None,
        };
        let queue = LineQueue::start("test", write).unwrap();
        let service = ReportService::new(&settings, Some("node-1"), queue);
        let mut incident = Incident::default();
        incident.task.pod = Some("shop/api".into());
        incident.group = Some("x".repeat(5000));
        (0..100).for_each(|_| service.report_incident(&incident));
        service.report("blame", &service.blame_bytes, None, &json!({}));

        let next = || serde_json::from_slice::<Value>(&written.recv().unwrap()).unwrap();
        let (first, second) = (next(), next());
        let fields = ["kind", "host", "namespace", "pod_name", "pod"].map(|name| &first[name]);
        assert_eq!(fields, ["incident", "node-1", "shop", "api", "shop/api"]);
        assert_eq!(serde_json::from_value::<Incident>(first).unwrap(), incident);
        assert_eq!((&second["kind"], &second["lost_reports"]), (&"blame".into(), &99.into()));
    }
}
