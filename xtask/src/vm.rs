//! Runs the live tests in guests.

use std::time::{Duration, Instant};

use anyhow::Result;
use runlag_testkit::binary;
use runlag_testkit::guest::{Guest, Kernel};
use xshell::Shell;

use crate::build::{self, Built};
use crate::report::Report;

pub const LIVE_FLAGS: [&str; 3] = ["--ignored", "--test-threads", "1"];

/// The tests that depend on the kernel.
const EVERYWHERE: &str = "kernel:: gaps:: cgroups:: stacks:: quota mid_wait softirqs_are";

const PROLOGUE: &str = include_str!("vm.sh");

#[derive(clap::Args)]
pub struct Options {
    /// Only this kernel (5.10, 6.1, 6.12, 6.12-rt, 6.12-arm64), or only tests whose name has this
    pub filter: Vec<String>,
    #[command(flatten)]
    pub scope: Scope,
}

#[derive(clap::Args, Clone, Copy)]
pub struct Scope {
    /// Also run the tests named `slow_`, and more of the live tests in guests
    #[arg(long)]
    pub full: bool,
    /// Test the static release binaries that `dist` ships
    #[arg(long)]
    pub release: bool,
}

impl Scope {
    /// The flags with which a test program leaves out what is beyond this scope.
    pub fn skip(self) -> &'static [&'static str] {
        if self.full { &[] } else { &["--skip", "slow_"] }
    }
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
    let mut report = Report::default();
    for kernel in Kernel::ALL.into_iter().filter(is_chosen) {
        let built = match kernel.is_arm64 {
            true => build::for_arm64(sh, options.scope.release),
            false => build::for_host(sh, true, options.scope.release),
        };
        boot(kernel, &built?, options, &mut report);
    }
    report.finish()
}

/// Boots the kernel once for each of its scripts.
pub fn boot(kernel: Kernel, built: &Built, options: &Options, report: &mut Report) {
    let mut guest = match guest_for(kernel, built) {
        Ok(guest) => guest,
        Err(error) => return report.add_error(kernel.name, Err(error)),
    };
    let mut environment = format!("export {}='{}'", binary::VARIABLE, built.runlag.display());
    if std::env::var_os("CI").is_some() {
        environment += " CI=true";
    }
    for Boot { layout, cpus, script } in boots(kernel, options) {
        let (place, start) = (format!("guest {}, {layout}", kernel.name), Instant::now());
        guest = guest.cpus(cpus);
        let outcome = guest.run(&format!("{environment}\n{PROLOGUE}\n{script}"));
        let has_succeeded = outcome.is_ok();
        let console = outcome.map_or_else(|error| format!("{error:#}"), |it| it.console);
        let verdict = if has_succeeded { "ok" } else { "FAILED" };
        println!("{place}\n{console}\n{place}: {verdict} in {:.0?}", start.elapsed());
        report.add(&place, &console, has_succeeded);
    }
}

fn guest_for(kernel: Kernel, built: &Built) -> Result<Guest> {
    let mut guest = Guest::new(kernel).program(&built.runlag).program(&built.live);
    if kernel.has_replay_pmu() {
        guest = guest.with_replay_pmu()?;
        if !kernel.is_arm64 {
            guest = guest.program(runlag_testkit::tools::perf()?);
        }
    }
    Ok(guest.timeout(Duration::from_secs(1500)))
}

struct Boot {
    layout: &'static str,
    cpus: u32,
    script: String,
}

/// The cpu controller cannot move to cgroup v1 while dying v2 cgroups hold it, so that takes a boot
/// of its own.
fn boots(kernel: Kernel, options: &Options) -> Vec<Boot> {
    let (_, tests) = options.split();
    let is_main = kernel == Kernel::V6_12;
    let tiers = if options.scope.full || kernel == Kernel::V5_10 { "tiers::" } else { "" };
    let chosen = match tests[..] {
        [] if is_main && options.scope.full => String::new(),
        [] if is_main => format!("{EVERYWHERE} guest_only"),
        [] => format!("{EVERYWHERE} {tiers} hwtrace::"),
        _ => tests.iter().map(|test| format!("'{}' ", test.replace('\'', ""))).collect(),
    };
    let no_trace = if kernel.has_replay_pmu() { "" } else { "--skip hwtrace::" };
    let run = format!("run {}", [&LIVE_FLAGS, options.scope.skip()].concat().join(" "));
    let wants = |module| tests.is_empty() || tests.iter().any(|test| test.starts_with(module));
    let mut boots = Vec::new();
    if tests != ["many_cpus"] {
        let script = format!("{run} --skip many_cpus {no_trace} {chosen}");
        boots.push(Boot { layout: "cgroup v2", cpus: 2, script });
    }
    if wants("cgroups") {
        let mut script =
            format!("mount -t cgroup -o cpu none /v1; {run} --skip hwtrace:: cgroups:: quota");
        if is_main {
            script += &format!("\necho cgroup v1 alone; umount /v2; {run} cgroups::");
        }
        boots.push(Boot { layout: "cgroup v1 and v2", cpus: 2, script });
    }
    if is_main && wants("many_cpus") {
        boots.push(Boot { layout: "64 CPUs", cpus: 64, script: format!("{run} many_cpus") });
    }
    boots
}
