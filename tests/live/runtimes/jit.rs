//! Node and Java: the runtime and the thread without a map, and the functions with the advised flags.

use std::fs;
use std::process::Command;

use anyhow::Result;
use runlag_testkit::tools;

use super::{Hog, start_agent, time_in};
use crate::scene::{alone, stdout};

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_node_is_named_from_its_perf_map_in_a_container() -> Result<()> {
    tools::apt_install(&["nodejs"])?;
    let (_alone, agent) = (alone(), start_agent()?);
    let script = include_str!("shop.js");
    let (stacks, text) = Hog::start(&[&"node", &"-e", &script])?.delay_a_victim(&agent)?;
    assert!(time_in(&stacks, ";[Node.js application thread];") > 0, "{stacks:#?}");
    assert!(time_in(&stacks, ";[JavaScript code]") > 0, "{stacks:#?}");
    let flags = "--perf-basic-prof --interpreted-frames-native-stack";
    assert!(text.contains(flags), "{text}");

    let in_container = |flags: &str| {
        let inside = format!("mount -t tmpfs none /tmp && cd /tmp && exec node {flags} -e \"$0\"");
        Hog::start(&[&"unshare", &"-mpf", &"--kill-child", &"sh", &"-c", &inside, &script])
    };
    let (stacks, text) = in_container(flags)?.delay_a_victim(&agent)?;
    assert!(time_in(&stacks, "total [eval]:1") > 0, "{stacks:#?}");
    assert!(!text.contains(flags), "{text}");

    // Node writes its jitdump in blocks of 2 MiB, so the names may not be there yet. The file is.
    let (stacks, text) = in_container("--perf-prof")?.delay_a_victim(&agent)?;
    assert!(time_in(&stacks, ";node::Start;") > 0 && !text.contains(flags), "{text}{stacks:#?}");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_java_is_named_once_it_has_written_a_perf_map() -> Result<()> {
    tools::apt_install(&["openjdk-17-jdk-headless"])?;
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("Shop.java"), include_str!("Shop.java"))?;
    stdout(Command::new("javac").arg("Shop.java").current_dir(&folder))?;
    let (_alone, agent) = (alone(), start_agent()?);
    // Compiled at its first call, `total` is in the map and is never replaced.
    let compiled = ["-Xcomp", "-XX:TieredStopAtLevel=1", "-XX:CompileOnly=Shop::total"];
    let [first, second, third] = &compiled;
    let mut hog = Hog::start(&[
        &"java",
        &"-XX:+PreserveFramePointer",
        first,
        second,
        third,
        &"-cp",
        &folder.path(),
        &"Shop",
    ])?;
    let (stacks, text) = hog.delay_a_victim(&agent)?;
    assert!(time_in(&stacks, ";[Java application thread];") > 0, "{stacks:#?}");
    assert!(
        text.contains("Java threads: ") && text.contains("jcmd PID Compiler.perfmap"),
        "{text}"
    );

    stdout(Command::new("jcmd").args([&hog.pid().to_string(), "Compiler.perfmap"]))?;
    let (stacks, _) = hog.delay_a_victim(&agent)?;
    fs::remove_file(runlag_symbols::perf_map_path(hog.pid()))?;
    assert!(time_in(&stacks, ";long Shop.total(long)") > 0, "{stacks:#?}");
    Ok(())
}
