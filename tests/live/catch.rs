//! `catch`, on functions of this program and of small C and C++ ones.

use std::fs;
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread::sleep;

use anyhow::{Result, ensure};
use runlag_testkit::agent::{Running, eventually};
use runlag_testkit::tools;
use runlag_testkit::workload::{self, ENDLESS, keep_on, named};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};
use xshell::{Shell, cmd};

use crate::scene::{RUNLAG, alone, ms, start, stdout};

/// A running `catch` whose probes are set.
pub struct Catch {
    pub process: Running,
    output: NamedTempFile,
    log: NamedTempFile,
}

impl Catch {
    pub fn start(command: &mut Command, pid: u32, function: &str, limit: &str) -> Result<Self> {
        let (output, log) = (NamedTempFile::new()?, NamedTempFile::new()?);
        command.args(["--json", "--slower-than", limit, "--function", function]);
        command.args(["--pid", &pid.to_string()]).stdout(output.reopen()?).stderr(log.reopen()?);
        let mut process = Running(command.spawn()?);
        eventually("the probes", || {
            let (has_ended, log) = (process.0.try_wait()?.is_some(), fs::read_to_string(&log)?);
            let is_set = log.contains("waiting for a call");
            ensure!(is_set || !has_ended, "catch set no probes: {log}");
            Ok(is_set.then_some(()))
        })?;
        Ok(Self { process, output, log })
    }

    pub fn incident(mut self) -> Result<Value> {
        ensure!(self.process.wait()?.success(), "{}", fs::read_to_string(&self.log)?);
        Ok(serde_json::from_slice(&fs::read(&self.output)?)?)
    }

    /// Its messages, once it has ended with status 1.
    pub fn failure(mut self) -> Result<String> {
        let (status, log) = (self.process.wait()?, fs::read_to_string(&self.log)?);
        ensure!(status.code() == Some(1), "{status}: {log}");
        Ok(log)
    }

    pub fn interrupt(self) -> Result<String> {
        self.process.signal(Signal::INT)?;
        self.failure()
    }
}

/// Starts `catch`, calls `provoke` once the probes are set, and gives the incident.
fn catch(
    command: &mut Command,
    (pid, function): (u32, &str),
    provoke: impl FnOnce() -> Result<()>,
) -> Result<Value> {
    // Probes cost a hundred times more in an emulated guest.
    let catch = Catch::start(command.args(["--max-overhead", "1000"]), pid, function, "250ms")?;
    provoke()?;
    catch.incident()
}

pub fn standalone(state: &TempDir) -> Command {
    let mut command = Command::new(RUNLAG);
    command.args(["catch", "--state-dir"]).arg(state.path());
    command
}

/// The message of a run that must fail.
pub fn refusal(mut command: Command, pid: u32, function: &str) -> Result<String> {
    command.args(["--slower-than", "1h", "--duration", "300ms", "--function", function]);
    let output = command.args(["--pid", &pid.to_string()]).output()?;
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    Ok(String::from_utf8(output.stderr)?)
}

fn milliseconds(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a time")) / 1_000_000
}

#[inline(never)]
fn serve_request(input: &mut io::PipeReader, started: &mut io::PipeWriter) -> bool {
    workload::spin(ms(30));
    started.write_all(b"!").is_ok() && black_box(input.read(&mut [0]).is_ok())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_long_call_is_kept_with_its_sleep_its_waker_and_its_blocker() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let ((mut gate, mut open), (mut input, mut feed)) = (io::pipe()?, io::pipe()?);
    let (mut has_started, mut started) = io::pipe()?;
    let mut server = named("server").on(1).real_time(1).spawn(|| {
        let _ = gate.read(&mut [0]);
        serve_request(&mut input, &mut started);
    })?;
    // It wakes the server, and then keeps it from its CPU.
    let hog = named("hog").on(1).real_time(5).spawn(|| {
        let _ = has_started.read(&mut [0]);
        sleep(ms(200));
        let _ = feed.write(b"!");
        workload::spin(ms(100));
    })?;
    let target = (server.pid(), "serve_request");
    let mut before = (0, 0, 0);
    let caught = catch(&mut agent.command("catch"), target, || {
        before = (workload::monotonic_ns(), server.kernel_delay()?, server.kernel_run()?);
        Ok(open.write_all(b"!")?)
    })?;
    server.finish()?;
    let (delay, run) = (server.kernel_delay()? - before.1, server.kernel_run()? - before.2);

    let call = &caught["call"];
    let [on_cpu, waiting, asleep, unknown] =
        ["on_cpu_ns", "waiting_ns", "asleep_ns", "unknown_ns"].map(|it| call[it].as_u64().unwrap());
    // The kernel's totals cover the call and a little more. It reads another clock, at other moments.
    let (elapsed, slack) = (caught["time_ns"].as_u64().unwrap() - before.0, 5_000_000);
    let figures = format!("delay {delay}, run {run}, elapsed {elapsed}: {caught}");
    assert!((330_000_000..=elapsed).contains(&caught["delay_ns"].as_u64().unwrap()), "{figures}");
    assert!(waiting + unknown >= 100_000_000 && waiting <= delay + slack, "{figures}");
    assert!(asleep + delay + slack >= 300_000_000, "{figures}");
    assert!(asleep + 130_000_000 <= elapsed + slack, "{figures}");
    assert!(on_cpu + unknown + slack >= run.min(30_000_000), "{figures}");
    assert_eq!(call["sleeps"][0]["waker"]["tid"], hog.pid(), "{caught}");
    assert!(call["sleeps"][0]["frames"].to_string().contains("pipe_read"), "{caught}");
    assert_eq!(
        (&caught["blockers"][0]["tid"], &caught["tid"]),
        (&hog.pid().into(), &server.pid().into())
    );

    let id = caught["id"].as_str().unwrap();
    assert!(stdout(&mut agent.command("incidents"))?.contains("slow_call"));
    let text = stdout(agent.command("explain").arg(id))?;
    assert!(
        text.contains("in live::catch::serve_request: ") && text.contains("woken by hog["),
        "{text}"
    );
    let worst = stdout(agent.command("explain").args(["--comm", "server"]))?;
    assert!(!worst.contains(" spent "), "a sleep is no delay: {worst}");

    let timeline = agent.folder.path().join("incident.pftrace");
    stdout(agent.command("export").args([id, "-o"]).arg(&timeline))?;
    let timeline = String::from_utf8_lossy(&fs::read(timeline)?).into_owned();
    assert!(timeline.contains(text.lines().next().unwrap()) && timeline.contains("swapper"));
    Ok(())
}

#[inline(never)]
fn descend(depth: u32, pause: u64) -> u32 {
    sleep(ms(pause));
    black_box(if depth == 0 { 0 } else { descend(depth - 1, 0) + descend(0, 0) })
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn neither_recursion_nor_other_threads_nor_other_processes_disturb_a_call() -> Result<()> {
    let (_alone, state, (mut gate, mut open)) = (alone(), TempDir::new()?, io::pipe()?);
    let _stranger = named("stranger").spawn(|| keep_on(ENDLESS, || _ = descend(0, 260)))?;
    let target = named("quick").spawn(|| {
        std::thread::spawn(move || {
            let _ = gate.read(&mut [0]);
            // A thread that is younger than the probes, and deeper than return probes go.
            let slow = std::thread::Builder::new().name("slow".into());
            slow.spawn(|| descend(black_box(80), black_box(700))).unwrap().join()
        });
        keep_on(ENDLESS, || _ = descend(black_box(1), black_box(2)));
    })?;
    let function = (target.pid(), "catch::descend");
    let caught = catch(&mut standalone(&state), function, || Ok(open.write_all(b"!")?))?;
    assert_eq!(
        (&caught["comm"], &caught["pid"]),
        (&"slow".into(), &target.pid().into()),
        "{caught}"
    );
    assert!(milliseconds(&caught["call"]["asleep_ns"]) >= 650, "{caught}");
    assert_eq!(caught["call"]["sleeps"][0]["interrupt"], "a timer", "{caught}");
    let mut explain = Command::new(RUNLAG);
    let again = stdout(explain.args(["explain", "1", "--json", "--state-dir"]).arg(state.path()))?;
    assert_eq!(serde_json::from_str::<Value>(&again)?["call"]["sleeps"], caught["call"]["sleeps"]);
    Ok(())
}

/// A folder with `program`, built with these flags, and its library.
fn build(compiler: &str, flags: &[&str]) -> Result<TempDir> {
    tools::apt_install(&["g++"])?;
    let (sh, folder) = (Shell::new()?, TempDir::new()?);
    sh.change_dir(&folder);
    sh.write_file("catch.cpp", include_str!("catch.cpp"))?;
    cmd!(sh, "gcc -O2 -xc -DLIBRARY -shared -fPIC catch.cpp -o libnap.so").quiet().run()?;
    let link = "-Wl,-rpath,$ORIGIN";
    cmd!(sh, "{compiler} -O2 {flags...} catch.cpp -L. -lnap {link} -o program").quiet().run()?;
    Ok(folder)
}

/// Waits until the process that `pid_of` gives has loaded its libraries.
fn launch(command: &mut Command, pid_of: impl Fn(u32) -> Option<u32>) -> Result<(Running, u32)> {
    let child = Running(command.stdin(Stdio::piped()).spawn()?);
    let is_loaded = |pid: &u32| {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
        maps.contains("libnap") && maps.contains("libc.so") && !maps.contains("ld.so.cache")
    };
    let pid = eventually("the program", || Ok(pid_of(child.0.id()).filter(is_loaded)))?;
    Ok((child, pid))
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_a_library_s_tail_call_is_timed_in_a_container_that_then_exits() -> Result<()> {
    let (_alone, state, folder) = (alone(), TempDir::new()?, build("gcc", &["-xc"])?);
    let script = "mkdir inside; mount -t tmpfs none inside; cp program libnap.so inside; \
                  exec inside/program";
    let mut container = Command::new("unshare");
    container
        .args(["-mpf", "--mount-proc", "--kill-child", "sh", "-c", script])
        .current_dir(&folder);
    let (mut container, pid) = launch(&mut container, |parent| {
        fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"))
            .ok()?
            .trim()
            .parse()
            .ok()
    })?;
    let caught = catch(&mut standalone(&state), (pid, "library_nap"), || {
        container.0.stdin = None;
        Ok(())
    })?;
    assert!(caught["call"]["file"].as_str().unwrap().ends_with("inside/libnap.so"), "{caught}");
    assert!(
        caught["call"]["sleeps"][0]["frames"].to_string().contains("\"clock_nanosleep"),
        "{caught}"
    );
    // Nothing on the way has frame pointers.
    let frames = caught["call"]["sleeps"][0]["frames"].to_string();
    assert!(frames.contains(r#""usleep","main","#) && frames.ends_with(r#""_start"]"#), "{frames}");
    assert!(container.wait()?.success());
    Ok(())
}

#[test]
#[ignore = "needs root and g++: cargo xtask test"]
fn host_only_a_function_that_throws_is_timed_without_harm() -> Result<()> {
    let (_alone, state, folder) = (alone(), TempDir::new()?, build("g++", &[])?);
    let (mut program, pid) = launch(&mut Command::new(folder.path().join("program")), Some)?;
    for (function, expected) in [
        ("shop::Cart::total(int)", "waiting for a call of shop::Cart::total in"),
        ("shop::count", "waiting for a call of shop::count in"),
        ("count", "depot::count, shop::count"),
        ("absent", "has no function absent"),
        ("time", "it may be in the vDSO"),
    ] {
        let message = refusal(standalone(&state), pid, function)?;
        assert!(message.contains(expected), "{function}: {message}");
    }
    let caught = catch(&mut standalone(&state), (pid, "_ZN4shop4Cart5totalEi"), || {
        program.0.stdin = None;
        Ok(())
    })?;
    assert_eq!(caught["call"]["function"], "shop::Cart::total");
    assert!(milliseconds(&caught["delay_ns"]) >= 300 && program.0.try_wait()?.is_none());
    Ok(())
}

#[test]
#[ignore = "needs root and gcc: cargo xtask test"]
fn host_only_a_program_with_go_s_mark_is_refused() -> Result<()> {
    let (state, folder) = (TempDir::new()?, build("gcc", &["-xc", "-DLIKE_GO"])?);
    let (_program, pid) = launch(&mut Command::new(folder.path().join("program")), Some)?;
    let mut forced = standalone(&state);
    forced.arg("--return-probe");
    assert!(refusal(forced, pid, "main")?.contains("it is Go code"));
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_the_socket_gives_its_group_neither_probes_nor_a_way_into_the_store() -> Result<()> {
    const NOBODY: u32 = 65534;
    let (_alone, agent) = (alone(), start(&[])?);
    let copy = agent.folder.path().join("runlag");
    fs::copy(RUNLAG, &copy)?;
    fs::set_permissions(&agent.folder, fs::Permissions::from_mode(0o755))?;
    std::os::unix::fs::chown(agent.socket(), None, Some(NOBODY))?;
    let as_member = |program: &Path| {
        let mut command = Command::new(program);
        command.uid(NOBODY).gid(NOBODY).current_dir(&agent.folder);
        command
    };
    stdout(as_member(&copy).args(["incidents", "--socket", "socket"]))?;
    let mut member = as_member(&copy);
    member.args(["catch", "--socket", "socket"]);
    assert!(refusal(member, std::process::id(), "descend")?.contains("CAP_BPF"));

    let (mut gate, mut open) = io::pipe()?;
    let target = named("target").spawn(|| _ = (gate.read(&mut [0]), descend(0, black_box(300))))?;
    let mut capable = Command::new("setpriv");
    let capabilities = "+sys_admin,+sys_ptrace,+dac_read_search";
    capable.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
    capable.args(["--inh-caps", capabilities, "--ambient-caps", capabilities]);
    capable.arg(&copy).args([
        "catch",
        "--function",
        "descend",
        "--slower-than",
        "250ms",
        "--socket",
    ]);
    capable.arg(agent.socket()).args(["--pid", &target.pid().to_string()]);
    let mut capable = Running(capable.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?);
    let mut messages = io::BufRead::lines(io::BufReader::new(capable.0.stderr.take().unwrap()));
    assert!(messages.next().unwrap()?.contains("waiting for"));
    open.write_all(b"!")?;
    assert!(messages.last().unwrap()?.contains("only from root and its own user"));
    assert!(!stdout(&mut agent.command("incidents"))?.contains("slow_call"));
    Ok(())
}
