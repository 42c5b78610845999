//! Finds the scheduler's tracepoints among a recording's events, and their fields in its formats.

use runlag_perfdata::tracing::{Field, Format};
use runlag_perfdata::{Attr, AttrFlags, Endianness, SampleFormat};
use runlag_sched::{Name, State, Task};

use crate::{Error, Result};

pub(crate) const RAW_DATA: &str = "their raw data, which names the tasks";

pub(crate) struct Tracepoint {
    /// The tid that was running, in the root namespace.
    pub current: Field,
    pub fields: Fields,
}

pub(crate) enum Fields {
    Switch(SwitchFields),
    Wakeup { task: TaskFields, is_new: bool },
    Migration { task: TaskFields, from: Field, to: Field },
    Runtime { task: TaskFields, duration: Field },
    Fork { parent: Field, child: TaskFields },
}

pub(crate) struct SwitchFields {
    pub prev: TaskFields,
    pub next: TaskFields,
    pub prev_prio: Field,
    pub next_prio: Field,
    pub state: Field,
    pub letters: StateLetters,
}

pub(crate) struct TaskFields {
    name: Field,
    tid: Field,
}

impl TaskFields {
    #[inline(always)]
    pub fn read(&self, raw: &[u8], endian: Endianness) -> Option<Task> {
        let name = Name::new(self.name.bytes(raw, endian)?);
        Some(Task { tid: self.tid.integer(raw, endian)? as u32, pid: None, name })
    }
}

/// Whether the recording lists sched_switch, but without the tracepoint's fields. simpleperf's
/// `--trace-offcpu` does that.
pub(crate) fn has_bare_switches(attrs: &[Attr]) -> bool {
    let switches = || attrs.iter().filter(|attr| attr.name == "sched:sched_switch");
    switches().next().is_some()
        && switches().all(|attr| !attr.sample_format.contains(SampleFormat::RAW))
}

/// For each of `attrs`, how to read it if it is a scheduler event.
pub(crate) fn find(attrs: &[Attr], formats: &[Format]) -> Result<Vec<Option<Tracepoint>>> {
    let mut tracepoints: Vec<_> = attrs.iter().map(|_| None).collect();
    let mut claim = |name: &str| -> Result<bool> {
        let found = formats.iter().find(|format| format.system == "sched" && format.name == name);
        let Some(format) = found else { return Ok(false) };
        // An event that was recorded twice counts once.
        let copies = attrs.iter().enumerate().filter(|(_, it)| it.tracepoint() == Some(format.id));
        let Some((index, attr)) = copies.min_by_key(|(_, attr)| attr.is_sampled()) else {
            return Ok(false);
        };
        let event = format!("sched:{name}");
        if attr.is_sampled() {
            let flag = if attr.flags.contains(AttrFlags::FREQ) { "-F" } else { "-c" };
            return Err(Error::Sampled { event, option: format!("{flag} {}", attr.sample_period) });
        }
        let tracepoint =
            describe(attr, format).map_err(|what| Error::Incomplete { event, what })?;
        tracepoints[index] = Some(tracepoint);
        Ok(true)
    };
    if !claim("sched_switch")? {
        let names = attrs.iter().map(|attr| attr.name.clone());
        let is_informative = |name: &String| !name.is_empty() && !name.starts_with("dummy");
        return Err(Error::NoSwitches(names.filter(is_informative).collect()));
    }
    // sched_waking is the earlier of the two.
    if !claim("sched_waking")? {
        claim("sched_wakeup")?;
    }
    for name in ["wakeup_new", "migrate_task", "stat_runtime", "process_fork"] {
        claim(&format!("sched_{name}"))?;
    }
    Ok(tracepoints)
}

/// Fails with what is missing.
fn describe(attr: &Attr, format: &Format) -> std::result::Result<Tracepoint, &'static str> {
    use SampleFormat as F;
    for (needed, what) in [(F::TIME, "times"), (F::CPU, "CPU numbers"), (F::RAW, RAW_DATA)] {
        if !attr.sample_format.contains(needed) {
            return Err(what);
        }
    }
    let field = |name| format.field(name).ok_or(name);
    let task = |name, tid| Ok::<_, &str>(TaskFields { name: field(name)?, tid: field(tid)? });
    let fields = match format.name.as_str() {
        "sched_switch" => Fields::Switch(SwitchFields {
            prev: task("prev_comm", "prev_pid")?,
            next: task("next_comm", "next_pid")?,
            prev_prio: field("prev_prio")?,
            next_prio: field("next_prio")?,
            state: field("prev_state")?,
            letters: StateLetters::parse(&format.print),
        }),
        "sched_migrate_task" => Fields::Migration {
            task: task("comm", "pid")?,
            from: field("orig_cpu")?,
            to: field("dest_cpu")?,
        },
        "sched_stat_runtime" => {
            Fields::Runtime { task: task("comm", "pid")?, duration: field("runtime")? }
        }
        "sched_process_fork" => {
            Fields::Fork { parent: field("parent_pid")?, child: task("child_comm", "child_pid")? }
        }
        name => Fields::Wakeup { task: task("comm", "pid")?, is_new: name == "sched_wakeup_new" },
    };
    Ok(Tracepoint { current: field("common_pid")?, fields })
}

/// The letter of each bit of `prev_state`, which changes between kernels.
pub(crate) struct StateLetters(Vec<State>);

impl StateLetters {
    /// Reads the `{ 0x01, "S" }` pairs of a print format.
    pub fn parse(print: &str) -> Self {
        let mut letters = Vec::new();
        for pair in print.split('{').skip(1) {
            let Some((mask, letter)) = pair.split_once(',') else { continue };
            let mask = match mask.trim().strip_prefix("0x") {
                Some(hex) => u64::from_str_radix(hex, 16),
                None => mask.trim().parse(),
            };
            let letter = letter.trim().as_bytes().get(1).copied().filter(u8::is_ascii_alphabetic);
            if let (Ok(mask @ 1..), Some(letter)) = (mask, letter) {
                let bit = mask.trailing_zeros() as usize;
                letters.resize(letters.len().max(bit + 1), State::UNKNOWN);
                letters[bit] = State(letter);
            }
        }
        Self(letters)
    }

    #[inline]
    pub fn state(&self, bits: u64) -> State {
        match self.0.get(bits.trailing_zeros() as usize) {
            Some(state) => *state,
            // The bit after the last letter marks a preemption.
            None if bits == 0 || !self.0.is_empty() => State::RUNNABLE,
            None => State::UNKNOWN,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn letters_follow_the_recorded_kernel() {
        let linux_4_4 = StateLetters::parse(
            r#"__print_flags(REC->prev_state & (2048-1), "|", { 1, "S"} , { 2, "D" }, { 4, "T" },
            { 8, "t" }, { 16, "Z" }, { 32, "X" }, { 64, "x" }, { 128, "K" }, { 1024, "N" }) : "R""#,
        );
        let letters = [0, 1, 16, 64, 130, 2048].map(|bits| linux_4_4.state(bits).0);
        assert_eq!(&letters, b"RSZxDR");
        assert_eq!(StateLetters::parse("").state(1), State::UNKNOWN);
    }
}
