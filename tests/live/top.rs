//! `top` in a real terminal.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use runlag_testkit::agent::eventually;
use runlag_testkit::cgroup::Cgroup;
use runlag_testkit::tools;
use runlag_testkit::workload::{ENDLESS, keep_on, named, nap_on, spin, spin_on};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::scene::{RUNLAG, alone, ms, start, stdout};

/// A tmux server of our own, in which `top` runs.
struct Terminal(TempDir);

impl Terminal {
    fn open(flags: &str) -> Result<Self> {
        tools::apt_install(&["tmux"])?;
        let terminal = Self(TempDir::new()?);
        let script = format!(
            "stty -g >before; sh -c 'echo $$ >pid; exec {RUNLAG} top {flags}'; status=$?; \
             stty -g >after; echo ended with $status; exec sleep 600"
        );
        terminal.tmux(&["new", "-d", "-x", "80", "-y", "24", "sh", "-c", &script])?;
        Ok(terminal)
    }

    fn tmux(&self, words: &[&str]) -> Result<String> {
        let mut tmux = Command::new("tmux");
        stdout(tmux.args(["-u", "-f", "/dev/null", "-S", "tmux"]).args(words).current_dir(&self.0))
    }

    /// Presses keys, and waits for a screen that has all of the texts.
    fn expect(&self, keys: &str, texts: &[&str]) -> Result<String> {
        keys.split_whitespace().try_for_each(|key| self.tmux(&["send", key]).map(drop))?;
        let mut screen = String::new();
        let found = eventually(&format!("{texts:?}"), || {
            std::thread::sleep(ms(50));
            screen = self.tmux(&["capture-pane", "-p"])?;
            Ok(texts.iter().all(|text| screen.contains(text)).then_some(()))
        });
        found.with_context(|| screen.clone()).map(|()| screen)
    }

    fn assert_restored(&self, keys: &str, status: u32) -> Result<String> {
        let screen = self.expect(keys, &[&format!("ended with {status}")])?;
        assert_eq!(self.tmux(&["display", "-p", "#{alternate_on}#{cursor_flag}"])?.trim(), "01");
        assert_eq!(fs::read(self.0.path().join("before"))?, fs::read(self.0.path().join("after"))?);
        Ok(screen)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.tmux(&["kill-server"]);
    }
}

#[test]
#[ignore = "needs root and tmux: cargo xtask test"]
fn host_only_a_victim_is_shown_with_its_cause_and_followed_to_its_incident() -> Result<()> {
    let (_alone, mut agent, home) = (alone(), start(&[])?, Cgroup::for_real_time()?);
    let _victim = named(b"v\x1b[2J\n\xff").on(1).within(&home).real_time(1).spawn(nap_on)?;
    let bursts = || keep_on(ENDLESS, || _ = (spin(ms(120)), std::thread::sleep(ms(200))));
    let _hog = named("hog").on(1).real_time(5).spawn(bursts)?;
    let top =
        Terminal::open(&format!("--socket {} --cgroup {}", agent.socket().display(), home.path))?;

    let escaped = r"v\x1b[2J\x0a\xff[";
    top.expect(
        "",
        &[
            "(agent)",
            "1 cgroup ",
            &home.path,
            "Causes  other cgroups",
            "Behind  hog in /",
            "q quit",
        ],
    )?;
    top.expect("Right", &["1 task in", escaped, "% hog"])?;
    top.expect("Enter", &[escaped, "waited", "hog["])?;
    top.expect("Left i", &["ID  TIME", "other_cgroup"])?;
    top.expect("Enter", &["Incident", "hog["])?;
    top.expect("Left Left s", &["▾COUNT"])?;
    top.expect("/ z z Enter", &["0 tasks", "matching \"zz\""])?;
    top.expect("Escape", &["1 task in"])?;
    let paused = top.expect("p", &["PAUSED"])?;
    std::thread::sleep(ms(1300));
    assert_eq!(top.expect("", &[])?, paused);
    for (width, height) in [("2", "2"), ("30", "9"), ("200", "60")] {
        top.tmux(&["resize-window", "-x", width, "-y", height])?;
        top.expect("", &["ru"])?;
    }
    top.expect("p", &["(agent)", "300us │", "CGROUP"])?;

    agent.process.stop(Signal::KILL)?;
    assert!(top.assert_restored("", 1)?.contains("the agent stopped"));
    Ok(())
}

#[test]
#[ignore = "needs root and tmux: cargo xtask test"]
fn host_only_a_quota_is_shown_with_no_agent_and_every_exit_restores_the_terminal() -> Result<()> {
    let (_alone, home) = (alone(), Cgroup::favoured()?);
    let _quota = home.limit(10)?;
    let limited = named("limited").within(&home).spawn(spin_on)?;
    let flags = format!("--socket absent --pid {}", limited.pid());
    let top = Terminal::open(&flags)?;
    top.expect("", &["(standalone)", "% quota", "Behind  (quota)"])?;
    top.expect("Enter", &["limited[", "throttled"])?;
    top.assert_restored("q", 0)?;

    let top = Terminal::open(&flags)?;
    top.expect("", &["runlag top"])?;
    top.assert_restored("C-c", 0)?;

    let top = Terminal::open(&flags)?;
    top.expect("", &["runlag top"])?;
    let pid = fs::read_to_string(top.0.path().join("pid"))?.trim().parse()?;
    kill_process(Pid::from_raw(pid).unwrap(), Signal::TERM)?;
    top.assert_restored("", 0).map(drop)
}
