//! Live hardware trace. docs/hardware-trace.md gives the method.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runlag_perfdata::{Body, Reader, SampleId};
use runlag_pmu::{Chunk, Description, Plan, Readout, Records};
use runlag_symbols::{Finder, build_id_of};
use runlag_testkit::guest::{Guest, Kernel};
use runlag_tracelive::{Files, Histograms, LiveDecoder, Options, Patterns, Waits, thread_time};

use crate::decoders::Input;
use crate::measure::{median, table_head};

/// The watermark of the usual ring.
const ROUND_BYTES: u64 = 1 << 20;
const RUNS: usize = 5;
/// The generator's CPU.
const SYSFS: &str = "type=8 format/pt=config:0 format/mtc=config:9 format/tsc=config:10 \
    format/branch=config:13 format/mtc_period=config:14-17 caps/mtc=1 caps/mtc_periods=8 \
    tsc_art_ratio=100:1 max_nonturbo_ratio=24";

/// A recording, cut into the readouts that would have brought it.
fn readouts(path: &Path) -> Result<(Description, Vec<Readout>)> {
    let devices = tempfile::tempdir()?;
    for (file, text) in SYSFS.split(' ').filter_map(|word| word.split_once('=')) {
        let path = devices.path().join("intel_pt").join(file);
        fs::create_dir_all(path.with_file_name(""))?;
        fs::write(path, text)?;
    }
    let (mut reader, mut time, mut reference) = (Reader::open(path)?, None, 0);
    let (mut rings, mut records) =
        (BTreeMap::<u32, Vec<u8>>::new(), Vec::<(SampleId, _, _)>::new());
    while let Some(record) = reader.next_record()? {
        let (mut body, id, mut one) = (record.parse()?, record.sample_id()?, Records::default());
        match &mut body {
            Body::TimeConv(conversion) => time = Some(*conversion),
            Body::Mmap(map) => {
                map.build_id =
                    File::open(str::from_utf8(map.path)?).ok().and_then(|it| build_id_of(&it))
            }
            Body::Auxtrace(trace) => {
                let ring = rings.entry(trace.cpu as u32).or_default();
                ring.truncate(trace.offset as usize);
                reference = trace.reference;
                reader.read_payload(ring)?;
                continue;
            }
            _ => {}
        }
        if record.kind < runlag_perfdata::kind::HEADER_ATTR {
            one.push(&body, &id);
            records.push((id, one, if let Body::Aux(aux) = body { Some(aux) } else { None }));
        }
    }
    records.sort_by_key(|(id, ..)| id.time);
    let (mut readouts, mut readout, mut bytes) = (Vec::new(), Readout::default(), 0);
    for (id, record, aux) in records {
        readout.records.append(&record);
        readout.until = id.time.unwrap_or(0);
        if let Some((aux, cpu)) = aux.zip(id.cpu) {
            let trace = rings[&cpu][aux.offset as usize..][..aux.size as usize].to_vec();
            readout.chunks.push(Chunk {
                owner: cpu,
                offset: aux.offset,
                bytes: Arc::new(trace),
                is_truncated: false,
            });
            bytes += aux.size;
        }
        if bytes >= ROUND_BYTES {
            bytes = 0;
            readouts.push(std::mem::take(&mut readout));
        }
    }
    readouts.push(readout);
    for readout in &mut readouts {
        (readout.sideband_until, readout.reference) = (readout.until, reference);
        readout.chunks.sort_by_key(|chunk| chunk.owner);
    }
    let (plan, cpus) = (Plan::new(devices.path(), &[])?, Vec::from_iter(rings.into_keys()));
    let (time, online, filter) = (time.context("no TIME_CONV")?, cpus.clone(), String::new());
    Ok((
        Description {
            plan,
            cpus,
            threads: Vec::new(),
            online,
            time,
            opened_at: 0,
            is_selective: false,
            is_snapshot: false,
            filter,
        },
        readouts,
    ))
}

/// Returns the number of instructions.
fn stream(
    description: &Description,
    readouts: &[Readout],
    patterns: &[&str],
    shortest: u64,
) -> u64 {
    let functions = Patterns::new(patterns);
    let mut histograms =
        Histograms::new(functions.clone(), Vec::from_iter((10..32).map(|it| 1 << it)), 21);
    let mut decoding =
        LiveDecoder::new(Options { functions, shortest, threads: 1 }, Files::default());
    decoding.begin(description, &Records::default(), 0..=u64::MAX);
    let round = |readout: &Readout| {
        // The copy out of the ring.
        let mut readout = readout.clone();
        readout.chunks.iter_mut().for_each(|chunk| chunk.bytes = Arc::new(chunk.bytes.to_vec()));
        decoding
            .round(&readout, Duration::MAX, &Waits::default(), |call| histograms.add(call))
            .instructions
    };
    readouts.iter().map(round).sum()
}

fn offline(path: &Path) -> Result<u64> {
    let input = runlag_tracefile::open(path, &runlag_tracefile::Options::new(Finder::new(None)))?;
    Ok(runlag_decode::decode(&input.sideband, input.streams, &Default::default(), &mut ())?
        .totals
        .instructions)
}

pub fn beside_offline(_: &Path) -> Result<()> {
    table_head(
        1,
        &["PT of", "Offline, MB/s", "Histograms of `malloc` and `free`", "All calls from 1 ms"],
    );
    for input in Input::all("pt")? {
        let (description, readouts) = readouts(&input.recording)?;
        let ways: [&dyn Fn() -> Result<u64>; 3] = [
            &|| offline(&input.recording),
            &|| Ok(stream(&description, &readouts, &["malloc", "free"], 0)),
            &|| Ok(stream(&description, &readouts, &["*"], 1_000_000)),
        ];
        let mut best = [f64::INFINITY; 3];
        for way in (0..RUNS).flat_map(|_| 0..3) {
            let (start, instructions) = (thread_time(), ways[way]()?);
            best[way] = best[way].min((thread_time() - start).as_secs_f64());
            ensure!(
                instructions.abs_diff(input.instructions) * 1000 < input.instructions,
                "{}: way {way} decoded {instructions} of {} instructions",
                input.label,
                input.instructions
            );
        }
        let [speed, watched, slow] =
            [input.megabytes()? / best[0], 100.0 * best[0] / best[1], 100.0 * best[0] / best[2]];
        println!("| {} | {speed:.0} | {watched:.0}% | {slow:.0}% |", input.label);
    }
    Ok(())
}

const SCRIPT: &str = r#"
insmod /opt/bin/replay_pmu.ko
scrape() { wget -qO- http://127.0.0.1:17865/metrics >$1; read now _ </proc/uptime; echo "now $now" >>$1; }
start() { runlag agent "$@" 2>log & agent=$!; until grep -q ready log; do sleep 0.2; done; }
start
workload 2000 30000 3 >/dev/null & load=$!
runlag tail --calls --function serve --duration 10s |
    while read time _; do read now _ </proc/uptime; echo $time $now; done >arrivals
kill $agent $load; wait
workload 0 0 2000 >/dev/null & load=$!
measure() {
    name=$1 seconds=$2; shift 2
    rm log; start "$@" --hw-trace-function churn --incident-threshold 1h
    # Reads the code, which under emulation the first window would take minutes to pay for.
    runlag tail --calls --function churn --duration 1s >/dev/null 2>&1
    sleep 15; scrape $name.before; sleep $seconds; scrape $name.after
    kill $agent; wait $agent
}
measure off 45
measure sample 180 --hw-trace sample
measure ample 45 --hw-trace sample --hw-trace-budget 10
kill $load"#;

/// With the replay PMU, so under emulation, where all code is some ten times slower.
pub fn in_guest(runlag: &Path) -> Result<()> {
    let guest = Guest::new(Kernel::V6_12).with_replay_pmu()?.program(runlag);
    let out = guest.timeout(Duration::from_secs(600)).run(SCRIPT)?.out;
    let read = |name: &str| fs::read_to_string(out.path().join(name));
    let arrivals = read("arrivals")?;
    let lag = |line: &str| {
        let (returned, arrived) = line.split_once(' ')?;
        Some(1e3 * (arrived.parse::<f64>().ok()? - returned.parse::<f64>().ok()?))
    };
    let lags = Vec::from_iter(arrivals.lines().filter_map(lag));
    ensure!(!lags.is_empty(), "no call reached tail");
    let (middle, worst) = (median(lags.iter().copied()), lags.iter().copied().fold(0.0, f64::max));
    println!(
        "From a return to `tail`, over {} calls: median {middle:.0} ms, worst {worst:.0} ms.\n",
        lags.len()
    );
    table_head(1, &["Mode", "Agent, % of a core", "Of that, tracing", "Time traced"]);
    for (mode, label) in
        [("off", "`off`"), ("sample", "`sample`"), ("ample", "`sample` with a budget of 10%")]
    {
        let scrape =
            |when| runlag_testkit::metrics::Metrics::parse(&read(&format!("{mode}.{when}"))?);
        let (before, after) = (scrape("before")?, scrape("after")?);
        let grown = |name| after.value(name) - before.value(name);
        let [agent, tracing, traced] = [
            "process_cpu_seconds_total",
            "runlag_hwtrace_cpu_seconds_total",
            "runlag_hwtrace_traced_seconds_total",
        ]
        .map(|name| 100.0 * grown(name) / grown("now"));
        println!("| {label} | {agent:.2} | {tracing:.2} | {traced:.3}% |");
    }
    Ok(())
}
