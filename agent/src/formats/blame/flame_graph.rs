//! A flame graph as one HTML file that needs no network.
//!
//! The Rust library for this, inferno, is under the CDDL, which runlag's binaries cannot take on.

use std::io::{self, Write};

use runlag_blame::Entry;
use serde_json::json;

use super::folded;

pub const SCRIPT: &str = include_str!("flame_graph.js");
pub const STYLE: &str = include_str!("flame_graph.css");
const PAGE: &str = include_str!("flame_graph.html");

pub fn write(
    mut out: impl Write,
    verdict: &str,
    period: &str,
    entries: &[Entry],
) -> io::Result<()> {
    let stacks = Vec::from_iter(folded::stacks(entries));
    let data = json!({ "verdict": verdict, "period": period, "stacks": stacks });
    // No name can then end the element that holds the data.
    let data = data.to_string().replace('<', r"\u003c");
    let page = PAGE.replacen("STYLE", STYLE, 1).replacen("SCRIPT", SCRIPT, 1);
    out.write_all(page.replacen("DATA", &data, 1).as_bytes())
}
