//! `--since` and `--until`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use runlag_api::query::Period;

use super::exit::Usage;
use crate::support::moment::{self, parse};

/// A command with a default names it in its help: `#[command(mut_arg("since", default_is("1h")))]`.
#[derive(Clone, clap::Args)]
pub struct PeriodArgs {
    /// From this time: a time ago (15m), RFC 3339 (2027-01-04T09:30:00Z) or local time (09:30)
    #[arg(long, value_name = "TIME", value_parser = parse, allow_hyphen_values = true)]
    since: Option<SystemTime>,
    /// Up to this time, in the same forms [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse, allow_hyphen_values = true)]
    until: Option<SystemTime>,
}

pub fn default_is(length: &'static str) -> impl FnOnce(clap::Arg) -> clap::Arg {
    move |since| {
        let help = since.get_help().map(ToString::to_string).unwrap_or_default();
        since.help(format!("{help} [default: {length} before --until]"))
    }
}

impl PeriodArgs {
    /// Without `--since`, the period is `default_length` long, or else has no start.
    pub fn resolve(&self, default_length: Option<Duration>) -> Result<Period> {
        let given = Period { since: self.since, until: self.until };
        Ok(moment::resolve(given, default_length, SystemTime::now()).map_err(Usage)?)
    }
}
