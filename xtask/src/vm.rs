//! Runs the live tests in guests.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use runlag_testkit::guest::{Guest, Kernel};
use runlag_testkit::tools;
use xshell::{Shell, cmd};

use crate::rust;

const ARM64: &str = "aarch64-unknown-linux-gnu";

/// With two idle probes on each tracepoint, attaching patches no code that another CPU is running,
/// which QEMU does not always get right.
const KEEP_TRACEPOINTS: &str = "for name in a b; do
    mkdir /sys/kernel/tracing/instances/$name; cd /sys/kernel/tracing/instances/$name
    echo 0 >tracing_on; echo sched_switch sched_waking sched_migrate_task >set_event; cd /out
done";

#[derive(clap::Args, Default)]
pub struct Options {
    /// Only this kernel (5.10, 6.1, 6.12, 6.12-rt, 6.12-arm64), or only tests whose name has this
    pub filter: Vec<String>,
    /// Run every test, the slow ones too, on every kernel
    #[arg(long)]
    pub full: bool,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let is_kernel = |word: &&String| Kernel::ALL.iter().any(|kernel| kernel.name == *word);
    let (names, tests): (Vec<_>, Vec<_>) = options.filter.iter().partition(is_kernel);
    let is_chosen =
        |kernel: &Kernel| names.is_empty() || names.iter().any(|name| *name == kernel.name);
    let kernels: Vec<_> = Kernel::ALL.into_iter().filter(is_chosen).collect();

    let mut jobs = Vec::new();
    for &kernel in kernels.iter().rev() {
        let guest = build(sh, kernel)?.into_iter().fold(Guest::new(kernel), Guest::program);
        jobs.push((kernel, guest.timeout(Duration::from_secs(900))));
    }
    let (jobs, failed) = (Mutex::new(jobs), Mutex::new(Vec::new()));
    let next = || jobs.lock().expect("a guest's thread panicked").pop();
    let work = || {
        while let Some((kernel, guest)) = next() {
            let start = Instant::now();
            match guest.run(&script(kernel, &tests, options.full)) {
                Ok(guest) => println!(
                    "{}\nguest {}: ok in {:.0?}",
                    guest.console,
                    kernel.name,
                    start.elapsed()
                ),
                Err(error) => {
                    println!("{error:#}");
                    failed.lock().expect("a guest's thread panicked").push(kernel.name);
                }
            }
        }
    };
    // Each guest has two CPUs, and its tests expect to get them.
    let at_once = (std::thread::available_parallelism()?.get() / 2).max(1);
    std::thread::scope(|scope| (0..at_once).for_each(|_| drop(scope.spawn(work))));
    let failed = failed.into_inner()?;
    ensure!(failed.is_empty(), "tests failed on {}", failed.join(", "));
    Ok(())
}

fn script(kernel: Kernel, tests: &[&String], is_full: bool) -> String {
    let chosen = match tests {
        [] if is_full || kernel == Kernel::V6_12 => String::new(),
        [] => "kernel:: cgroups:: quota migration".into(),
        _ => tests.iter().map(|test| format!("'{}' ", test.replace('\'', ""))).collect(),
    };
    let skip = if is_full { "" } else { "--skip slow_" };
    let mut script = format!(
        "live() {{ /opt/bin/live-* --ignored --test-threads 1 --skip host_only {skip} \"$@\"
                  killall -q runlag || true; }}
         {KEEP_TRACEPOINTS}
         mkdir /v1 /v2
         echo 'guest {}, cgroup v2'; mount -t cgroup2 none /v2; live {chosen}\n",
        kernel.name
    );
    if tests.is_empty() || tests.iter().any(|test| test.starts_with("cgroups")) {
        script += "echo hybrid; mount -t cgroup -o cpu none /v1; live cgroups:: quota\n";
        if is_full || kernel == Kernel::V6_12 {
            script += "echo cgroup v1; umount /v2; live cgroups::\n";
        }
    }
    script
}

/// The live tests and the binary that they run, built for the guest.
fn build(sh: &Shell, kernel: Kernel) -> Result<Vec<PathBuf>> {
    let action = "test --no-run --test live --message-format json-render-diagnostics".split(' ');
    let cargo = if kernel.is_arm64 {
        tools::apt_install(&["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
        rust::cargo_for(sh, ARM64)?
            .args(action)
            .args(["--package", "runlag", "--target", ARM64])
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS", "-Ctarget-feature=+crt-static")
    } else {
        // The whole workspace's features, so that the host's tests share this build.
        cmd!(sh, "cargo {action...} --workspace")
    };
    let mut programs = Vec::new();
    for line in cargo.read()?.lines() {
        let message: serde_json::Value = serde_json::from_str(line).context("cargo's output")?;
        if matches!(message["target"]["name"].as_str(), Some("runlag" | "live")) {
            programs.extend(message["executable"].as_str().map(PathBuf::from));
        }
    }
    Ok(programs)
}
