//! Compares output with perf's, byte for byte but for the differences in docs/timehist.md.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use runlag_testkit::tools;

use super::{outcome, runlag};

pub fn perf(words: &str, file: &Path) -> String {
    static PERF: LazyLock<std::path::PathBuf> = LazyLock::new(|| tools::perf().unwrap());
    let mut command = Command::new(&*PERF);
    let (status, output, messages) =
        outcome(command.args(words.split_whitespace()).arg("-f").arg("-i").arg(file));
    assert_eq!(status, 0, "perf {words}: {messages}");
    output
}

/// What `perf script` shows of the cases in which perf's analyses are wrong.
pub struct Exceptions {
    /// Tasks that ran again after a wakeup which preceded their switch-out, with no later one.
    pub woken_early: HashSet<String>,
    /// Tasks whose first event is their switch-in.
    pub unannounced: HashSet<String>,
}

impl Exceptions {
    pub fn of(file: &Path) -> Self {
        let script = perf("script -F trace:event,trace -G", file);
        let wakeup =
            if script.contains("sched_waking:") { "sched_waking:" } else { "sched_wakeup:" };
        let (mut woken_early, mut unannounced) = (HashSet::new(), HashSet::new());
        // For each task: whether it is asleep, and whether a wakeup came while it was not.
        let mut tasks: HashMap<String, (bool, bool)> = HashMap::new();
        for line in script.lines() {
            let field = |key| line.split(' ').find_map(|word| word.strip_prefix(key));
            let tid = |key| field(key).unwrap().to_owned();
            if line.contains(wakeup) || line.contains("sched_wakeup_new:") {
                let task = tasks.entry(tid("pid=")).or_default();
                *task = (false, !task.0);
            } else if line.contains("sched_switch:") {
                let prev = tasks.entry(tid("prev_pid=")).or_default();
                prev.0 = !field("prev_state=").unwrap().starts_with('R');
                match tasks.insert(tid("next_pid="), (false, false)) {
                    Some((true, true)) => woken_early.insert(tid("next_pid=")),
                    None => unannounced.insert(tid("next_pid=")),
                    _ => false,
                };
            }
        }
        Self { woken_early, unannounced }
    }
}

/// The name and the tid of `name[tid]` or `name[tid/pid]`.
pub fn label(word: &str) -> Option<(&str, &str)> {
    let (name, ids) = word.strip_suffix(']')?.rsplit_once('[')?;
    Some((name, ids.split('/').next()?)).filter(|_| !name.is_empty())
}

/// perf takes a worker's name from /proc, which adds what it last worked on.
pub fn is_same_name(perf: &str, ours: &str) -> bool {
    perf == ours || ours.starts_with("kworker/") && perf.starts_with(ours)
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
        perf == ours || is_same_task || may_differ(column, perf, ours)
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
                || exited.contains(tid) && (column + 1..=wait + 1).contains(&at)
        };
        assert!(is_equal_but(perf, ours, may_differ), "{flags}\n{perf}\n{ours}");
    }
    expected.lines().count() - 3
}
