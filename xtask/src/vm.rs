//! Runs the live tests in guests.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use runlag_testkit::binary;
use runlag_testkit::guest::{Guest, Kernel};
use xshell::Shell;

use crate::build::{self, Built};

pub const LIVE: &str = include_str!("live.sh");

/// The tests that depend on the kernel.
const EVERYWHERE: &str = "kernel:: cgroups:: quota mid_wait";

/// With two idle probes on each tracepoint, attaching patches no code that another CPU is running,
/// which QEMU does not always get right.
const KEEP_TRACEPOINTS: &str = "for name in a b; do
    mkdir /sys/kernel/tracing/instances/$name; cd /sys/kernel/tracing/instances/$name
    echo 0 >tracing_on; echo sched_switch sched_waking sched_migrate_task >set_event; cd /out
done";

#[derive(clap::Args)]
pub struct Options {
    /// Only this kernel (5.10, 6.1, 6.12, 6.12-rt, 6.12-arm64), or only tests whose name has this
    pub filter: Vec<String>,
    #[command(flatten)]
    pub scope: Scope,
}

#[derive(clap::Args, Clone, Copy)]
pub struct Scope {
    /// Run the slow tests too
    #[arg(long)]
    pub full: bool,
    /// Test the static release binaries that `dist` ships
    #[arg(long)]
    pub release: bool,
}

impl Options {
    /// The kernels that the filter names, and its other words.
    fn split(&self) -> (Vec<&String>, Vec<&String>) {
        self.filter.iter().partition(|word| Kernel::ALL.iter().any(|kernel| kernel.name == *word))
    }
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let (names, _) = options.split();
    let is_chosen =
        |kernel: &Kernel| names.is_empty() || names.iter().any(|name| *name == kernel.name);
    let mut outcomes = Vec::new();
    for kernel in Kernel::ALL.into_iter().filter(is_chosen) {
        let built = match kernel.is_arm64 {
            true => build::for_arm64(sh, options.scope.release),
            false => build::for_host(sh, true, options.scope.release),
        };
        outcomes.push(boot(kernel, &built?, options));
    }
    crate::verdict(outcomes)
}

pub fn boot(kernel: Kernel, built: &Built, options: &Options) -> Result<()> {
    let mut guest = Guest::new(kernel).program(&built.runlag).program(&built.live);
    if kernel.has_replay_pmu() {
        let perf = (!kernel.is_arm64).then(runlag_testkit::tools::perf).transpose()?;
        guest = perf.into_iter().fold(guest.with_replay_pmu()?, Guest::program);
    }
    let start = Instant::now();
    guest = guest.timeout(Duration::from_secs(1500));
    let under_test = format!("export {}='{}'", binary::VARIABLE, built.runlag.display());
    for (cpus, script) in scripts(kernel, options) {
        guest = guest.cpus(cpus);
        match guest.run(&format!("{under_test}\n{script}")) {
            Ok(finished) => println!("{}", finished.console),
            Err(error) => {
                println!("{error:#}");
                bail!("tests failed on {}", kernel.name);
            }
        }
    }
    println!("guest {}: ok in {:.0?}", kernel.name, start.elapsed());
    Ok(())
}

/// The CPUs and the script of each boot. The cpu controller cannot move to cgroup v1 while dying v2 cgroups hold it.
fn scripts(kernel: Kernel, options: &Options) -> Vec<(u32, String)> {
    let (_, tests) = options.split();
    let is_whole = kernel == Kernel::V6_12;
    let tiers = if options.scope.full || kernel == Kernel::V5_10 { "tier" } else { "" };
    let chosen = match tests[..] {
        [] if is_whole => String::new(),
        [] if kernel.is_arm64 => format!("{EVERYWHERE} {tiers} hwtrace::calls"),
        [] => format!("{EVERYWHERE} {tiers}"),
        _ => tests.iter().map(|test| format!("'{}' ", test.replace('\'', ""))).collect(),
    };
    let (name, skip) = (kernel.name, if options.scope.full { "" } else { "--skip slow_" });
    let start = format!(
        "{LIVE}
         {KEEP_TRACEPOINTS}
         run() {{ live /opt/bin/live-* --skip host_only {skip} \"$@\"; killall -q runlag || true; }}
         mkdir /v1 /v2; mount -t cgroup2 none /v2\n"
    );
    let mut scripts = Vec::new();
    let wants = |module| tests.is_empty() || tests.iter().any(|test| test.starts_with(module));
    if tests != ["many_cpus"] {
        let run = format!("echo 'guest {name}, cgroup v2'; run --skip many_cpus {chosen}");
        scripts.push((2, format!("{start}{run}")));
    }
    if wants("cgroups") {
        let run = format!("echo 'guest {name}, hybrid'; mount -t cgroup -o cpu none /v1");
        let v1 = if is_whole { "echo cgroup v1; umount /v2; run cgroups::" } else { "" };
        scripts.push((2, format!("{start}{run}; run cgroups:: quota\n{v1}")));
    }
    if is_whole && options.scope.full && wants("many_cpus") {
        scripts.push((64, format!("{start}echo 'guest {name}, 64 CPUs'; run many_cpus")));
    }
    scripts
}
