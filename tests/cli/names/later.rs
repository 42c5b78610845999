//! Functions that the agent could not name, named from its history by the command line.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use anyhow::Result;
use runlag_blame::{Account, Blocker, Period, ProfileBuilder, Samples, Workload};
use runlag_incident::blame_history::{BlameHistory, MINUTE_DETAIL};
use runlag_symbols::{Function, Symbolizer};
use runlag_testkit::tools;
use xshell::{Shell, TempDir, cmd};

use super::{build, frames, offset_of};

const RUNLAG: &str = env!("CARGO_BIN_EXE_runlag");
const BUILD_ID: &str = "0123456789abcdef0123456789abcdef01234567";

/// The folder of [`build`], with a history in which `hidden` of the stripped program caused delay.
fn history() -> Result<(Shell, TempDir, String)> {
    const SECOND: u64 = 1_000_000_000;
    let (sh, folder) = build(&["-no-pie", &format!("-Wl,--build-id=0x{BUILD_ID}")])?;
    let hidden = offset_of(&folder.path().join("whole"), "hidden")?;
    let stack = frames(&mut Symbolizer::live(), &folder.path().join("app"), &[hidden + 2])?;
    let mut minute = ProfileBuilder::default();
    let end_ns = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64 - 300 * SECOND;
    minute.period =
        Period { start_ns: end_ns - SECOND, end_ns, covered_ns: SECOND, estimated_ns: 0 };
    let task = minute.workload(&Workload { comm: Some("app".into()), ..Workload::default() });
    let account =
        Account { victim: task, cause: None, blocker: Blocker::Workload(task), quota: None };
    let (account, stack) =
        (minute.add_delay(account, SECOND), minute.stack(&Function::of_stacks([&stack[..]])[0]));
    minute.add_samples(account, stack, Samples { count: 50, weight_ns: SECOND });
    sh.create_dir("incidents")?;
    BlameHistory::new(folder.path(), u64::MAX, Duration::MAX).save(&minute.build(MINUTE_DETAIL))?;
    sh.set_var("DEBUGINFOD_URLS", "");
    sh.set_var("DEBUGINFOD_CACHE_PATH", folder.path().join("cache"));
    sh.set_var("NO_PROXY", "*");
    Ok((sh, folder, format!("[app+{hidden:#x}]")))
}

fn function(sh: &Shell, flags: &[&str]) -> Result<String> {
    let row = cmd!(sh, "{RUNLAG} blame --state-dir . --by function --json {flags...}").read()?;
    Ok(serde_json::from_str::<serde_json::Value>(&row)?["function"].as_str().unwrap().into())
}

/// Answers one request with a file or with 404. Gives its URL, and then the request's first line.
fn serve_once(file: Option<&Path>) -> Result<(String, mpsc::Receiver<String>)> {
    let (listener, body) = (TcpListener::bind("127.0.0.1:0")?, file.map(fs::read).transpose()?);
    let (url, (sender, receiver)) =
        (format!("http://{}/", listener.local_addr()?), mpsc::channel());
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let _ = sender.send(Vec::from_iter(lines.take_while(|line| !line.is_empty())).remove(0));
        let (status, body) = body.map_or((404, Vec::new()), |body| (200, body));
        write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
        stream.write_all(&body).unwrap();
    });
    Ok((url, receiver))
}

#[test]
#[ignore = "needs gcc"]
fn symfs_names_it_from_the_same_build_only() -> Result<()> {
    let (sh, _folder, label) = history()?;
    assert_eq!(function(&sh, &[])?, label);
    let by_id = format!("by-id/usr/lib/debug/.build-id/01/{}.debug", &BUILD_ID[2..]);
    let (_, other) = build(&["-no-pie"])?;
    let other = other.path().join("whole");
    let cases = [
        ("app.dbg", &*by_id, "hidden"),
        ("whole", "loose/app", "hidden"),
        (other.to_str().unwrap(), "other/app", &label),
    ];
    for (from, to, expected) in cases {
        sh.create_dir(Path::new(to).parent().unwrap())?;
        sh.copy_file(from, to)?;
        assert_eq!(function(&sh, &["--symfs", to.split('/').next().unwrap()])?, expected, "{to}");
    }
    Ok(())
}

#[test]
#[ignore = "needs gcc"]
fn a_debuginfod_server_names_it_and_is_asked_once() -> Result<()> {
    let (sh, folder, _) = history()?;
    let (empty, _) = serve_once(None)?;
    let (full, requests) = serve_once(Some(&folder.path().join("app.dbg")))?;
    sh.set_var("DEBUGINFOD_URLS", format!("{empty} {full}"));
    assert_eq!(function(&sh, &[])?, "hidden");
    assert_eq!(requests.recv()?, format!("GET /buildid/{BUILD_ID}/debuginfo HTTP/1.1"));
    let (other, requests) = serve_once(None)?;
    sh.set_var("DEBUGINFOD_URLS", other);
    assert_eq!(function(&sh, &[])?, "hidden");
    assert!(requests.try_recv().is_err());
    Ok(())
}

#[test]
#[ignore = "needs gcc"]
fn a_server_s_error_page_is_reported_and_not_kept() -> Result<()> {
    let (sh, folder, label) = history()?;
    sh.set_var("DEBUGINFOD_URLS", serve_once(Some(&folder.path().join("app.c")))?.0);
    let output = cmd!(sh, "{RUNLAG} blame --state-dir . --folded").output()?;
    assert!(String::from_utf8(output.stdout)?.contains(&label));
    assert!(String::from_utf8(output.stderr)?.contains("its answer is not an ELF file"));
    assert!(!sh.path_exists(format!("cache/{BUILD_ID}/debuginfo")));
    Ok(())
}

#[test]
#[ignore = "needs Go"]
fn pprof_names_it_from_the_profile_s_mapping() -> Result<()> {
    tools::apt_install(&["golang-go"])?;
    let (sh, _folder, label) = history()?;
    cmd!(sh, "{RUNLAG} blame --state-dir . --pprof delay.pb.gz").ignore_stdout().run()?;
    let raw = cmd!(sh, "go tool pprof -symbolize=none -raw delay.pb.gz").read()?;
    assert!(raw.contains(&label) && raw.contains(&format!("/app {BUILD_ID}")), "{raw}");
    let top = cmd!(sh, "go tool pprof -symbolize=local -top whole delay.pb.gz").read()?;
    assert!(top.contains("hidden"), "{top}");
    Ok(())
}
