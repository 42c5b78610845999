//! What is on a sampled stack leaves the agent by no way.

use std::fs;
use std::hint::black_box;
use std::path::Path;

use anyhow::Result;
use runlag_testkit::agent::http_get;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::workload::{named, nap_on};
use rustix::process::Signal;

use crate::scene::{alone, ended_incident, hog_the_cpu, ms, start};

const SECRET: &[u8; 8] = b"s3cr3t!Z";

#[inline(never)]
fn keep_a_secret() {
    let on_the_stack = black_box([*SECRET; 64]);
    hog_the_cpu(ms(300));
    black_box(&on_the_stack);
}

/// As it is, and as a number that was taken for an address or an offset.
fn reveals(bytes: &[u8]) -> bool {
    let number = u64::from_le_bytes(*SECRET);
    let (hex, decimal) = (format!("{number:x}"), number.to_string());
    let spellings = [&SECRET[1..], &hex.as_bytes()[..14], &decimal.as_bytes()[..15]];
    spellings.iter().any(|secret| bytes.windows(secret.len()).any(|window| window == *secret))
}

/// Each file below `folder`, and what each Zstandard frame in it holds.
fn contents(folder: &Path, found: &mut Vec<Vec<u8>>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            contents(&path, found)?;
        } else if path.is_file() {
            let bytes = fs::read(path)?;
            for start in (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"\x28\xb5\x2f\xfd"))
            {
                let mut plain = Vec::new();
                let _ = zstd::stream::copy_decode(&bytes[start..], &mut plain);
                found.push(plain);
            }
            found.push(bytes);
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_secret_on_a_stack_reaches_no_file_no_log_and_no_client() -> Result<()> {
    let (_alone, mut agent) = (alone(), start(&["--log-level", "debug"])?);
    agent.pin_threads(|_| 0)?;
    let home = Cgroup::for_real_time()?;
    let victim = named("victim").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let _hog = named("hog").on(1).real_time(5).spawn(keep_a_secret)?;
    let incident = ended_incident(&agent, &victim, ms(250))?;
    // Its caller's return address lies beyond the secret, so the agent has had that.
    let stacks = incident["blockers"][0]["stacks"].to_string();
    assert!(stacks.contains("keep_a_secret") && stacks.contains("Placement"), "{stacks}");

    let id = incident["id"].as_str().unwrap();
    let mut seen = vec![http_get(&agent.address, "/metrics")?.1.into_bytes()];
    let (profile, page) = (agent.folder.path().join("profile"), agent.folder.path().join("page"));
    let commands: [&[&str]; 6] = [
        &["explain", id],
        &["explain", id, "--json"],
        &["blame", "--folded"],
        &["blame", "--json", "--by", "function"],
        &["blame", "--pprof", profile.to_str().unwrap()],
        &["blame", "--html", page.to_str().unwrap()],
    ];
    for words in commands {
        let output = agent.command(words[0]).args(&words[1..]).output()?;
        assert!(output.status.success(), "{output:?}");
        seen.extend([output.stdout, output.stderr]);
    }
    seen.push(std::process::Command::new("gzip").arg("-dcf").arg(profile).output()?.stdout);
    agent.process.stop(Signal::TERM)?;
    let mut stored = Vec::new();
    contents(agent.folder.path(), &mut stored)?;
    assert!(stored.iter().any(|bytes| String::from_utf8_lossy(bytes).contains("keep_a_secret")));
    assert!(!seen.iter().chain(&stored).any(|bytes| reveals(bytes)));
    Ok(())
}
