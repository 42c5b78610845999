//! Who delayed whom, worked out from `perf sched record` and `perf script` without runlag's code.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use runlag_testkit::agent::Running;
use runlag_testkit::perf;

use crate::scene::stdout;

/// Stands for time in softirqs, which is no task's.
pub const SOFTIRQ: &str = "(softirq)";

/// In seconds.
#[derive(Debug, Default)]
pub struct Reference {
    /// The victims' delay, by the name of the task that had the CPU.
    pub behind: BTreeMap<String, f64>,
    /// Each name's time on a CPU.
    pub ran: BTreeMap<String, f64>,
    /// Their delays, longest first.
    pub longest: Vec<f64>,
    /// Delay that was counted for victims whose switch onto a CPU the kernel did not trace.
    pub doubtful: f64,
    pub migrations: usize,
}

/// Records `scene`. The victims must be asleep or stopped before and after it.
pub fn record(victims: &HashSet<u32>, scene: impl FnOnce() -> Result<()>) -> Result<Reference> {
    let folder = tempfile::tempdir()?;
    let (perf, mut command) = (perf::command()?, Command::new("unshare"));
    command.env_clear().envs(perf.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let with_tracefs = r#"mount -t tracefs none /sys/kernel/tracing 2>/dev/null; exec "$0" "$@""#;
    command.args(["--mount", "sh", "-c", with_tracefs]).arg(perf.get_program());
    command.args(
        "sched record -q -o perf.data -m 128M --no-buildid --synth=no --no-bpf-event".split(' '),
    );
    command.args("-e irq:softirq_entry -e irq:softirq_exit -- sh -c".split(' '));
    command.arg("echo recording; read end").current_dir(&folder);
    let mut recorder = Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
    let mut line = String::new();
    BufReader::new(recorder.0.stdout.take().context("no pipe")?).read_line(&mut line)?;
    ensure!(line == "recording\n", "perf did not start");
    scene()?;
    writeln!(recorder.0.stdin.take().context("no pipe")?)?;
    ensure!(recorder.wait()?.success(), "perf failed");

    let script = "script -i perf.data --ns --show-lost-events -F cpu,time,event,trace".split(' ');
    let mut replay = Replay::default();
    for line in stdout(perf::command()?.args(script).current_dir(&folder))?.lines() {
        replay.observe(line, victims).with_context(|| format!("perf printed: {line}"))?;
    }
    replay.reference.longest.sort_by(|one, other| other.total_cmp(one));
    Ok(replay.reference)
}

#[derive(Default)]
struct Cpu {
    /// Of its last switch, and up to which its waiting tasks are charged.
    switched_at: Option<f64>,
    charged_until: f64,
    is_in_softirq: bool,
    /// The victims' delay behind the running task, whose name is final only when it leaves.
    behind_running: f64,
    softirq_in_slice: f64,
}

#[derive(Default)]
struct Replay {
    reference: Reference,
    cpus: HashMap<u32, Cpu>,
    /// The CPU of each victim that is waiting, and of each that is running.
    waiting: HashMap<u32, u32>,
    running: HashSet<u32>,
    ready_at: HashMap<u32, f64>,
    /// Woken while they were still on their CPU.
    woken_early: HashSet<u32>,
}

impl Replay {
    fn advance(&mut self, cpu: u32, time: f64) -> &mut Cpu {
        let waiters = self.waiting.values().filter(|&&on| on == cpu).count();
        let state = self.cpus.entry(cpu).or_default();
        let delay = (time - state.charged_until) * waiters as f64;
        *if state.is_in_softirq {
            &mut state.softirq_in_slice
        } else {
            &mut state.behind_running
        } += delay;
        state.charged_until = time;
        state
    }

    fn wait(&mut self, tid: u32, cpu: u32, time: f64) {
        self.advance(cpu, time);
        self.waiting.insert(tid, cpu);
        self.ready_at.entry(tid).or_insert(time);
    }

    /// `None` for a line that is not an event, such as one about lost events.
    fn observe(&mut self, line: &str, victims: &HashSet<u32>) -> Option<()> {
        let mut words = line.split_whitespace();
        let cpu = words.next()?.trim_matches(['[', ']']).parse().ok()?;
        let time = words.next()?.trim_end_matches(':').parse().ok()?;
        let field = |name: &str| line.split_once(name)?.1.split(' ').next();
        let number = |name| field(name)?.parse::<u32>().ok();
        match words.next()?.split(':').nth(1)? {
            "softirq_entry" => self.advance(cpu, time).is_in_softirq = true,
            "softirq_exit" => self.advance(cpu, time).is_in_softirq = false,
            "sched_waking" => {
                let tid = number(" pid=")?;
                if self.running.contains(&tid) {
                    self.woken_early.insert(tid);
                } else if victims.contains(&tid) && !self.waiting.contains_key(&tid) {
                    self.wait(tid, number("target_cpu=")?, time);
                }
            }
            "sched_migrate_task" => {
                let tid = number(" pid=")?;
                if let Some(&from) = self.waiting.get(&tid) {
                    self.advance(from, time);
                    self.wait(tid, number("dest_cpu=")?, time);
                    self.reference.migrations += 1;
                }
            }
            "sched_switch" => {
                let name = line.split_once("prev_comm=")?.1.split_once(" prev_pid=")?.0;
                self.end_slice(cpu, time, name);
                let (prev, next) = (number("prev_pid=")?, number("next_pid=")?);
                self.running.remove(&prev);
                self.waiting.remove(&prev);
                if let Some(ready) = self.ready_at.remove(&prev) {
                    self.reference.doubtful += time - ready;
                }
                let is_ready =
                    self.woken_early.remove(&prev) || field("prev_state=")?.starts_with('R');
                if is_ready && victims.contains(&prev) {
                    self.wait(prev, cpu, time);
                }
                if victims.contains(&next) {
                    self.running.insert(next);
                    self.waiting.remove(&next);
                    self.reference
                        .longest
                        .extend(self.ready_at.remove(&next).map(|ready| time - ready));
                }
            }
            _ => {}
        }
        Some(())
    }

    fn end_slice(&mut self, cpu: u32, time: f64, name: &str) {
        let state = self.advance(cpu, time);
        let ran = time - state.switched_at.replace(time).unwrap_or(time);
        let [behind, softirq] =
            [&mut state.behind_running, &mut state.softirq_in_slice].map(std::mem::take);
        let softirq_name = if name.starts_with("ksoftirqd") { name } else { SOFTIRQ };
        *self.reference.behind.entry(name.into()).or_default() += behind;
        *self.reference.behind.entry(softirq_name.into()).or_default() += softirq;
        *self.reference.ran.entry(name.into()).or_default() += ran;
    }
}
