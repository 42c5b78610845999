//! `timehist` and `latency` beside `perf sched`, their memory, and the answer time of `--last`.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use runlag_perfdata::{Reader, Writer, kind};
use runlag_testkit::agent::Agent;
use runlag_testkit::workload::{named, ping_pong};
use runlag_testkit::{paths, perf, tools};
use wait4::Wait4;

use crate::measure::{side_by_side, table_head};

/// A name, flags for `perf sched record`, and how many pairs of tasks wake each other.
type Recording = (&'static str, &'static str, u32);

const RECORDINGS: [Recording; 4] = [
    ("2 tasks", "", 1),
    ("400 tasks", "", 200),
    ("2 tasks, zstd", "-z", 1),
    ("2 tasks, call chains", "-g", 1),
];
const ROUND_TRIPS: u32 = 450_000;

/// Records this host. tracefs is mounted for perf alone.
fn recording((_, flags, pairs): Recording) -> Result<PathBuf> {
    let perf = tools::perf()?;
    let name = format!("sched-bench{flags}-{pairs}");
    let pair = format!("nice -n 15 \"$0\" bench sched pipe -l {}", ROUND_TRIPS / pairs);
    let script = format!(
        r#"mount -t tracefs none /sys/kernel/tracing 2>/dev/null
        load='for _ in $(seq {pairs}); do {pair} & done; wait'
        nice -n -15 "$0" sched record -m 16M {flags} -- sh -c "$load" "$0" &&
            chown --reference . perf.data"#
    );
    let folder = tools::cached(&name, |sh| {
        let record = tools::as_root(sh, "unshare")?.args(["-m", "sh", "-c", &script]).arg(&perf);
        Ok(record.quiet().ignore_stdout().run()?)
    })?;
    Ok(folder.join("perf.data"))
}

fn command(mut command: Command, words: &str, file: &Path) -> Command {
    command.args(words.split(' ')).arg("-i").arg(file);
    command
}

fn count_samples(file: &Path) -> Result<u64> {
    let (mut reader, mut samples) = (Reader::open(file)?, 0);
    while let Some(record) = reader.next_record()? {
        samples += u64::from(record.kind == kind::SAMPLE);
    }
    Ok(samples)
}

pub fn beside_perf(runlag: &Path) -> Result<()> {
    let files = RECORDINGS.map(recording);
    let titles = ["Recording", "Command", "perf s", "runlag s", "Faster", "In CPU time"];
    table_head(2, &titles);
    for ((name, flags, _), file) in RECORDINGS.into_iter().zip(files) {
        let file = file?;
        let millions = count_samples(&file)? as f64 / 1e6;
        let all = ["timehist", "timehist -s", "latency", "timehist --json"];
        for words in &all[..if flags.is_empty() { 4 } else { 1 }] {
            // perf has no JSON, so that stands beside its text.
            let perf_words = format!("sched {}", words.trim_end_matches(" --json"));
            let commands = [
                command(perf::command()?, &perf_words, &file),
                command(Command::new(runlag), words, &file),
            ];
            let [perf, ours] = side_by_side(commands)?;
            println!(
                "| {name}, {millions:.1}M samples | `{words}` | {:.3} | {:.3} | {:.1}× | {:.1}× |",
                perf.wall,
                ours.wall,
                perf.wall / ours.wall,
                perf.cpu / ours.cpu,
            );
        }
    }
    Ok(())
}

/// The peak of resident memory, which includes the heap.
fn mebibytes(mut command: Command) -> Result<f64> {
    let usage = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.wait4()?;
    ensure!(usage.status.success(), "{command:?}: {}", usage.status);
    Ok(usage.rusage.maxrss as f64 / f64::from(1 << 20))
}

pub fn memory(runlag: &Path) -> Result<()> {
    let file = recording(RECORDINGS[1])?;
    let tenfold = tempfile::NamedTempFile::new_in(paths::cache())?;
    repeat(&file, 10, tenfold.as_file())?;
    table_head(1, &["Command", "perf MiB", "runlag MiB", "runlag MiB, ten times the file"]);
    for words in ["timehist", "timehist -s", "latency"] {
        println!(
            "| `{words}` | {:.0} | {:.0} | {:.0} |",
            mebibytes(command(perf::command()?, &format!("sched {words}"), &file))?,
            mebibytes(command(Command::new(runlag), words, &file))?,
            mebibytes(command(Command::new(runlag), words, tenfold.path()))?,
        );
    }
    Ok(())
}

/// Writes a recording's samples and rounds several times, each time after the last.
fn repeat(file: &Path, times: u64, out: &File) -> Result<()> {
    /// After the id, the address and the task.
    const TIME: std::ops::Range<usize> = 24..32;
    let header = Reader::open(file)?.header().clone();
    let (first, last) = header.sample_times().context("the recording has no span")?;
    let mut writer = Writer::new(BufWriter::with_capacity(1 << 20, out), header)?;
    let mut body = Vec::new();
    for shift in (0..times).map(|n| n * (last - first + 1)) {
        let mut reader = Reader::open(file)?;
        while let Some(record) = reader.next_record()? {
            record.body.clone_into(&mut body);
            if record.kind == kind::SAMPLE {
                let time = record.sample_id()?.time.context("a sample has no time")? + shift;
                body[TIME].copy_from_slice(&time.to_le_bytes());
            } else if record.kind != kind::FINISHED_ROUND {
                continue;
            }
            writer.raw_record(record.kind, record.misc, &body)?;
        }
    }
    Ok(writer.finish().map(drop)?)
}

pub fn last_second(runlag: &Path) -> Result<()> {
    /// Each makes two switches.
    const SERVES_PER_SECOND: u32 = 25_000;
    let agent = Agent::start(runlag, &[])?;
    let is_done = AtomicBool::new(false);
    let load = || -> Result<()> {
        named("ping").on(0).take()?;
        ping_pong(named("pong"), |pipes| {
            let start = Instant::now();
            for serves in (1..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                pipes.ping();
                if serves % 100 == 0 {
                    let due = Duration::from_secs(1) * serves / SERVES_PER_SECOND;
                    thread::sleep(due.saturating_sub(start.elapsed()));
                }
            }
        });
        Ok(())
    };
    let measure = || -> Result<()> {
        thread::sleep(Duration::from_millis(1500));
        let last = |words: &str| {
            let mut words = words.split(' ');
            let mut command = agent.command(words.next().unwrap_or_default());
            command.args(["--last", "1s"]).args(words);
            command
        };
        table_head(1, &["Command", "Switches", "ms"]);
        for words in ["timehist", "timehist --json", "latency"] {
            let [timing] = side_by_side([last(words)])?;
            let rows = last("timehist --json").output()?.stdout.split(|&c| c == b'\n').count();
            println!("| `{words} --last 1s` | {rows} | {:.0} |", timing.wall * 1e3);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let load = scope.spawn(load);
        let outcome = measure();
        is_done.store(true, Ordering::Relaxed);
        load.join().ok().context("the load panicked")?.and(outcome)
    })
}
