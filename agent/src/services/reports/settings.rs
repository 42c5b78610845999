//! Where reports go, and how many there may be.

use std::path::PathBuf;
use std::time::Duration;

use crate::support::values;

#[derive(clap::Args, Debug)]
pub struct ReportSettings {
    /// Append a JSON line for each incident and each minute's blame, with task and function names;
    /// - is standard output [default: none]
    #[arg(long, value_name = "PATH")]
    pub report_log: Option<PathBuf>,

    /// The most that is reported in a minute, on average: half for incidents, and half for blame
    #[arg(long, value_name = "SIZE", default_value = "128KiB", value_parser = rate)]
    pub report_rate: u64,

    /// A cgroup's blame is reported if its tasks waited this long in all during a minute
    #[arg(long, value_name = "DUR", default_value = "500ms", value_parser = values::threshold)]
    pub report_threshold: Duration,

    /// What reports call this host [default: --node-name, or else the host name]
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    pub report_host: Option<String>,
}

impl ReportSettings {
    /// What the reports and the page call this host.
    pub fn host(&self, node_name: Option<&str>) -> String {
        match self.report_host.as_deref().or(node_name) {
            Some(name) => name.into(),
            None => runlag_text::escape(rustix::system::uname().nodename().to_bytes()).into(),
        }
    }
}

fn rate(text: &str) -> Result<u64, String> {
    let bytes = values::size(text)?;
    if bytes < 1 << 10 {
        return Err("expected 1KiB or more".into());
    }
    Ok(bytes)
}

fn host_name(text: &str) -> Result<String, String> {
    if text.is_empty() || text.len() > 253 || text.contains(char::is_control) {
        return Err("expected a name of 1 to 253 bytes, without control characters".into());
    }
    Ok(text.into())
}
