//! Compares output with perf's, byte for byte but for the differences in docs/timehist.md.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;

use runlag_perfdata::{Reader, kind};
use tempfile::NamedTempFile;

use super::{outcome, runlag};

pub fn perf(words: &str, file: &Path) -> String {
    let copy = without_rounds(file);
    let file = copy.as_ref().map_or(file, NamedTempFile::path);
    let mut command = runlag_testkit::perf::command().unwrap();
    let (status, output, messages) =
        outcome(command.args(words.split_whitespace()).arg("-f").arg("-i").arg(file));
    assert_eq!(status, 0, "perf {words}: {messages}");
    output
}

/// A stalled guest CPU can deliver an event a round late, which perf then takes out of order.
/// Without rounds it sorts the whole file.
fn without_rounds(file: &Path) -> Option<NamedTempFile> {
    const FINISHED_INIT: u8 = 82;
    let (mut bytes, mut reader) = (fs::read(file).ok()?, Reader::open(file).unwrap());
    while let Some(record) = reader.next_record().unwrap() {
        if record.kind == kind::FINISHED_ROUND {
            bytes[record.offset as usize] = FINISHED_INIT;
        }
    }
    let copy = NamedTempFile::new().unwrap();
    fs::write(&copy, bytes).unwrap();
    Some(copy)
}

/// The tids in which `perf script` shows a case that perf's analyses get wrong.
#[derive(Default)]
pub struct Exceptions {
    /// Ran again after a wakeup that preceded its switch-out, with no later one.
    pub woken_early: HashSet<String>,
    /// Was switched in before any switch-out, and its first event was no wakeup.
    pub unannounced: HashSet<String>,
    /// Was switched in twice in a row, because perf stops recording one CPU after another.
    pub incomplete: HashSet<String>,
    /// Every name that each had in a tracepoint.
    names: HashMap<String, HashSet<String>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Seen {
    Charged,
    Running,
    WokenWhileRunning,
    Asleep,
    AsleepButWoken,
    Ready,
}

impl Exceptions {
    pub fn of(file: &Path) -> Self {
        let script = perf("script -F trace:event,trace -G", file);
        let wakeup =
            if script.contains("sched_waking:") { "sched_waking:" } else { "sched_wakeup:" };
        let (mut found, mut tasks) = (Self::default(), HashMap::new());
        for line in script.lines() {
            let field = |key| line.split(' ').find_map(|word| word.strip_prefix(key));
            for [name, tid] in [["comm=", "pid="], ["prev_comm=", "prev_pid="]] {
                if let Some((name, tid)) = field(name).zip(field(tid)) {
                    found.names.entry(tid.into()).or_default().insert(name.into());
                }
            }
            if line.contains("sched_stat_runtime:") {
                tasks.entry(field("pid=")).or_insert(Seen::Charged);
            } else if line.contains(wakeup) || line.contains("sched_wakeup_new:") {
                let task = tasks.entry(field("pid=")).or_insert(Seen::Ready);
                *task = match *task {
                    Seen::Charged => Seen::Charged,
                    Seen::Running | Seen::WokenWhileRunning => Seen::WokenWhileRunning,
                    _ => Seen::Ready,
                };
            } else if let Some(next) = field("next_pid=") {
                let prev = tasks.entry(field("prev_pid=")).or_insert(Seen::Running);
                *prev = match *prev {
                    _ if field("prev_state=").unwrap().starts_with('R') => Seen::Ready,
                    Seen::Running => Seen::Asleep,
                    _ => Seen::AsleepButWoken,
                };
                let case = match tasks.insert(Some(next), Seen::Running) {
                    Some(Seen::AsleepButWoken) => &mut found.woken_early,
                    None | Some(Seen::Charged) => &mut found.unannounced,
                    Some(Seen::Running | Seen::WokenWhileRunning) => &mut found.incomplete,
                    Some(Seen::Asleep | Seen::Ready) => continue,
                };
                case.insert(next.to_owned());
            }
        }
        found
    }

    /// Whether perf and runlag caught the same task on different sides of a rename.
    fn is_renamed(&self, perf: &str, ours: &str) -> bool {
        label(perf).zip(label(ours)).is_some_and(|((_, perf_tid), (name, tid))| {
            let names = self.names.get(tid).filter(|names| names.len() > 1);
            perf_tid == tid && names.is_some_and(|names| names.contains(name))
        })
    }
}

/// The name and the tid of `name[tid]` or `name[tid/pid]`.
pub fn label(word: &str) -> Option<(&str, &str)> {
    let (name, ids) = word.strip_suffix(']')?.rsplit_once('[')?;
    Some((name, ids.split('/').next()?)).filter(|_| !name.is_empty())
}

/// perf takes a worker's name from /proc, which adds what it last worked on, and misses the
/// naming of a new one.
pub fn is_same_name(perf: &str, ours: &str) -> bool {
    perf == ours || ours.starts_with("kworker/") && (perf.starts_with(ours) || perf == "kthreadd")
}

/// Whether the lines are equal, but for what `may_differ(column, perf's word, ours)` allows.
pub fn is_equal_but(
    perf: &str,
    ours: &str,
    may_differ: impl Fn(usize, &str, &str) -> bool,
) -> bool {
    let words = |line| str::split_whitespace(line).collect::<Vec<_>>();
    let (perf_words, our_words) = (words(perf), words(ours));
    let is_excused = |(column, (perf, ours)): (usize, (&&str, &&str))| {
        let is_same_task = label(perf).zip(label(ours)).is_some_and(|(perf, ours)| {
            // perf has forgotten an exiting task, and names it by a number.
            perf.0.starts_with(':') || perf.1 == ours.1 && is_same_name(perf.0, ours.0)
        });
        // perf names no function outside the kernel.
        perf == ours || is_same_task || *perf == "[unknown]" || may_differ(column, perf, ours)
    };
    // Equal words in unequal lines would be a fault of layout.
    perf == ours
        || perf_words != our_words
            && perf_words.len() == our_words.len()
            && perf_words.iter().zip(&our_words).enumerate().all(is_excused)
}

/// Checks every line of `timehist FLAGS`, and gives how many there are after the header.
pub fn same_rows(flags: &str, file: &Path, exceptions: &Exceptions) -> usize {
    let expected = perf(&format!("sched timehist {flags}"), file);
    let actual = runlag(&format!("timehist {flags}"), file);
    assert_eq!(expected.lines().count(), actual.lines().count(), "{flags}");
    let mut exited = HashSet::new();
    for (perf, ours) in expected.lines().zip(actual.lines()) {
        let task = |line| {
            str::split_whitespace(line).enumerate().find_map(|(n, word)| Some((n, label(word)?)))
        };
        let Some(((column, (perf_name, _)), (_, (_, tid)))) = task(perf).zip(task(ours)) else {
            assert!(is_equal_but(perf, ours, |_, _, _| false), "{flags}\n{perf}\n{ours}");
            continue;
        };
        if perf_name.starts_with(':') {
            exited.insert(tid);
        }
        let wait = column + 1 + usize::from(flags.contains("--show-prio"));
        let our_wait = ours.split_whitespace().nth(wait);
        let may_differ = |at, perf: &str, ours: &str| {
            let is_early = exceptions.woken_early.contains(tid) && our_wait == Some(ours);
            at == wait + 1 && perf == "0.000" && is_early
                || exceptions.is_renamed(perf, ours)
                || exceptions.incomplete.contains(tid)
                    && (wait..=wait + 1).contains(&at)
                    && ours == "0.000"
                || exited.contains(tid) && (column + 1..=wait + 1).contains(&at)
        };
        assert!(is_equal_but(perf, ours, may_differ), "{flags}\n{perf}\n{ours}");
    }
    expected.lines().count() - 3
}
