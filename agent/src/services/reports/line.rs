//! One report as a line of JSON, shortened until a container runtime would not split it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

/// With the newline. Runtimes split lines at 16 KiB.
pub const MAX_LINE_BYTES: usize = 16_000;

/// What every line starts with.
#[derive(Clone, Copy, Serialize)]
pub struct Header<'a> {
    pub kind: &'static str,
    pub host: &'a str,
    pub boot_id: Option<&'a str>,
    /// How many reports this agent has dropped so far.
    pub lost_reports: u64,
}

/// How many items were cut from the lists of each name, and how many bytes from texts.
type LeftOut = BTreeMap<String, usize>;

#[derive(Serialize)]
struct Line<'a, B> {
    #[serde(flatten)]
    header: Header<'a>,
    #[serde(flatten)]
    body: &'a B,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    left_out: &'a LeftOut,
}

/// Every list has its most telling items first.
#[derive(Clone, Copy)]
enum Cut {
    /// Keeps so many items of the lists with these names.
    Lists(&'static [&'static str], usize),
    AllLists(usize),
    /// Empties the objects with this name.
    Maps(&'static str),
    /// Keeps so many bytes of each text.
    Texts(usize),
}

const BLOCKERS: &[&str] = &["blockers", "blocker_groups"];
const FRAMES: &[&str] = &["frames", "waker_frames"];

/// In the order in which they are tried. The last leaves only a bounded number of short fields.
const CUTS: [Cut; 16] = [
    Cut::Texts(1024),
    Cut::Lists(&["stacks"], 3),
    Cut::Lists(BLOCKERS, 8),
    Cut::Lists(&["stacks"], 1),
    Cut::Maps("unnamed_functions"),
    Cut::Lists(&["functions", "sleeps"], 8),
    Cut::Lists(&["branches"], 48),
    Cut::Lists(FRAMES, 32),
    Cut::Texts(256),
    Cut::Lists(BLOCKERS, 3),
    Cut::Lists(FRAMES, 12),
    Cut::AllLists(12),
    Cut::AllLists(3),
    Cut::AllLists(1),
    Cut::Texts(64),
    Cut::AllLists(0),
];

pub fn encode(header: Header, body: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let mut left_out = LeftOut::new();
    let mut line = serde_json::to_vec(&Line { header, body, left_out: &left_out })?;
    if line.len() >= MAX_LINE_BYTES {
        let whole = serde_json::to_value(body)?;
        let mut body = whole.clone();
        for cut in CUTS {
            cut.apply("", &mut body);
            left_out.clear();
            compare("", &whole, &body, &mut left_out);
            line = serde_json::to_vec(&Line { header, body: &body, left_out: &left_out })?;
            if line.len() < MAX_LINE_BYTES {
                break;
            }
        }
    }
    line.push(b'\n');
    Ok(line)
}

impl Cut {
    /// `name` is the field that holds `value`.
    fn apply(self, name: &str, value: &mut Value) {
        match (value, self) {
            (Value::String(text), Self::Texts(most)) if text.len() > most => {
                text.truncate(text.floor_char_boundary(most - ELLIPSIS.len()));
                text.push_str(ELLIPSIS);
            }
            (Value::Array(items), _) => {
                match self {
                    Self::Lists(names, most) if names.contains(&name) => items.truncate(most),
                    Self::AllLists(most) => items.truncate(most),
                    Self::Lists(..) | Self::Maps(_) | Self::Texts(_) => {}
                }
                items.iter_mut().for_each(|item| self.apply("", item));
            }
            (Value::Object(fields), Self::Maps(cut)) if name == cut => fields.clear(),
            (Value::Object(fields), _) => {
                let listed_before_ns = blockers_ns(fields.get("blockers"));
                fields.iter_mut().for_each(|(name, field)| self.apply(name, field));
                // The parts of the delay must still add up.
                let cut_ns = listed_before_ns - blockers_ns(fields.get("blockers"));
                if let Some(other) = fields.get_mut("other_blockers_ns") {
                    *other = other.as_u64().unwrap_or(0).saturating_add(cut_ns).into();
                }
            }
            _ => {}
        }
    }
}

const ELLIPSIS: &str = "…";

fn blockers_ns(blockers: Option<&Value>) -> u64 {
    let time = |blocker: &Value| blocker["run_ns"].as_u64().or(blocker["delay_ns"].as_u64());
    let blockers = blockers.and_then(Value::as_array).into_iter().flatten();
    blockers.filter_map(time).fold(0, u64::saturating_add)
}

/// Counts what `short` lacks of `whole`. What lay inside an item that is gone is not counted again.
fn compare(name: &str, whole: &Value, short: &Value, left_out: &mut LeftOut) {
    match (whole, short) {
        (Value::String(whole), Value::String(short)) if whole != short => {
            *left_out.entry("text_bytes".into()).or_default() +=
                whole.len() + ELLIPSIS.len() - short.len();
        }
        (Value::Array(whole), Value::Array(short)) => {
            if short.len() < whole.len() {
                *left_out.entry(name.into()).or_default() += whole.len() - short.len();
            }
            whole.iter().zip(short).for_each(|(all, kept)| compare(name, all, kept, left_out));
        }
        (Value::Object(whole), Value::Object(short)) if short.len() < whole.len() => {
            *left_out.entry(name.into()).or_default() += whole.len() - short.len();
        }
        (Value::Object(whole), _) => {
            whole.iter().for_each(|(name, field)| compare(name, field, &short[name], left_out));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use runlag_incident::Incident;
    use serde_json::json;

    use super::*;

    const HEADER: Header = Header { kind: "incident", host: "h", boot_id: None, lost_reports: 0 };

    /// An incident with 16 blockers, each with 5 stacks of so many frames.
    fn incident(name: &str, frames: usize) -> Value {
        let task = json!({ "comm": name, "cgroup": name, "pod": name, "container": name });
        let mut blocker = task.clone();
        blocker["run_ns"] = 10.into();
        blocker["functions"] = vec![name; 8].into();
        blocker["stacks"] = vec![json!({ "share": 0.2, "frames": vec![name; frames] }); 5].into();
        let mut incident = task;
        incident["blockers"] = vec![blocker; 16].into();
        incident["blocker_groups"] = incident["blockers"].clone();
        incident["other_blockers_ns"] = 5.into();
        incident
    }

    fn encoded(body: &Value) -> Value {
        let line = encode(HEADER, body).unwrap();
        assert!(line.len() <= MAX_LINE_BYTES, "{} bytes", line.len());
        assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
        serde_json::from_slice(&line).unwrap()
    }

    #[test]
    fn a_line_that_fits_is_whole() {
        let name = "x".repeat(MAX_LINE_BYTES - 73);
        assert_eq!(encode(HEADER, &json!({ "comm": name })).unwrap().len(), MAX_LINE_BYTES);
        assert_eq!(encoded(&json!({ "comm": name }))["comm"], name);
        let longer = encoded(&json!({ "comm": name.clone() + "x" }));
        assert_eq!(longer["left_out"], json!({ "text_bytes": name.len() + 1 - 1021 }));
    }

    #[test]
    fn a_long_incident_keeps_its_first_blockers_and_says_what_is_left_out() {
        let line = encoded(&incident("a_function_of_an_ordinary_length", 64));
        let left_out = json!({ "blocker_groups": 13, "blockers": 13, "stacks": 24, "frames": 192 });
        assert_eq!((&line["left_out"], &line["other_blockers_ns"]), (&left_out, &135.into()));
        assert_eq!(line["blockers"][0]["functions"][0], "a_function_of_an_ordinary_length");
    }

    #[test]
    fn the_places_of_unnamed_functions_go_before_their_blocker_does() {
        let places = Value::from_iter((0..500).map(|it| (format!("{it:040}"), json!({}))));
        let line = encoded(&json!({ "blockers": [{ "comm": "xz", "unnamed_functions": places }] }));
        assert_eq!(line["blockers"][0]["comm"], "xz");
        assert_eq!(line["left_out"], json!({ "unnamed_functions": 500 }));
    }

    #[test]
    fn any_names_give_a_short_line_that_still_reads_as_an_incident() {
        for piece in ["<script>", "\"", "\\", "\n", "\u{1}", "日"] {
            for count in [1, 90, 1500] {
                let line = encoded(&incident(&piece.repeat(count), 4));
                let incident: Incident = serde_json::from_value(line).unwrap();
                let listed_ns: u64 = incident.blockers.iter().map(|it| it.run_ns).sum();
                assert_eq!(listed_ns + incident.other_blockers_ns, 165);
                assert!(incident.blockers[0].functions[0].starts_with(piece));
            }
        }
    }
}
