//! Python's functions take the place of the interpreter's, in each thread.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use runlag_testkit::agent::Agent;
use runlag_testkit::{skip, tools};
use xshell::cmd;

use super::{Hog, start_agent, time_in};
use crate::scene::alone;

fn check(agent: &Agent, python: &Path, has_qualified_names: bool) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let script = folder.path().join("shop.py");
    std::fs::write(&script, include_str!("shop.py"))?;
    let (stacks, _) = Hog::start(&[&python, &script])?.delay_a_victim(agent)?;
    let [cart, thread] = if has_qualified_names { ["Cart.", "Thread."] } else { ["", ""] };
    let holder = format!(";<module> (shop.py);größe (shop.py);{cart}total (shop.py)");
    let releaser =
        format!("_bootstrap_inner (threading.py);{thread}run (threading.py);pack (shop.py)");
    for (function, whole) in [("total (shop.py)", holder), ("pack (shop.py)", releaser)] {
        assert!(time_in(&stacks, &whole) > 0, "{python:?} has no {whole}: {stacks:#?}");
        assert_eq!(time_in(&stacks, function), time_in(&stacks, &whole), "{python:?}: {stacks:#?}");
    }
    // The lock's holder is not taken for the thread that was sampled.
    let in_zlib = Vec::from_iter(stacks.iter().filter(|(it, _)| it.contains(";deflate")).cloned());
    assert!(time_in(&in_zlib, ";pack (shop.py);") > 0, "{python:?}: {stacks:#?}");
    assert_eq!(time_in(&in_zlib, "total ("), 0, "{python:?}: {stacks:#?}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_each_python_thread_has_its_own_functions() -> Result<()> {
    tools::apt_install(&["python3"])?;
    let (_alone, agent) = (alone(), start_agent()?);
    check(&agent, "/usr/bin/python3".as_ref(), true)
}

#[test]
#[ignore = "needs root: cargo xtask test --full"]
fn slow_host_only_so_has_that_of_every_known_version() -> Result<()> {
    if Command::new("micromamba").arg("--version").output().is_err() {
        skip::report("micromamba is not installed");
        return Ok(());
    }
    let (_alone, agent) = (alone(), start_agent()?);
    for minor in 10..=14 {
        let package = format!("python=3.{minor}");
        let folder = tools::cached(&format!("python-3.{minor}"), |sh| {
            Ok(cmd!(sh, "micromamba create -qy -p ./env -c conda-forge {package}").run()?)
        })?;
        check(&agent, &folder.join("env/bin/python"), minor > 10)?;
    }
    Ok(())
}
