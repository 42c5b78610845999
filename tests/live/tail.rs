//! `runlag tail`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::Running;
use runlag_testkit::workload::{named, nap_on, ping_pong, spin_on};
use rustix::process::Signal;

use crate::scene::{RUNLAG, Rows, Watch, alone, glance, ms, start, stdout, usual};

#[test]
#[ignore = "needs root: cargo xtask test"]
fn each_filter_selects_and_together_they_narrow() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let pair = named("leader").on(0).spawn(|| {
        std::thread::spawn(|| named("follower").on(1).take().map(|()| nap_on()));
        nap_on();
    })?;
    let _rivals = [(); 2].map(|()| named("rival").on(1).spawn(spin_on).unwrap());
    sleep(ms(200));
    let pid = pair.pid().to_string();
    for (flags, expected) in [
        (&["--pid", &pid][..], &["follower", "leader"][..]),
        (&["--tid", &pid], &["leader"]),
        (&["--comm", "follower", "--comm", "rival"], &["follower", "rival"]),
        (&["--pid", &pid, "--cpu", "1-3"], &["follower"]),
        (&["--pid", &pid, "--comm", "rival"], &[]),
    ] {
        let names: BTreeSet<_> =
            glance(&agent, flags)?.all.into_iter().flat_map(|row| row.comm).collect();
        assert_eq!(Vec::from_iter(&names), expected, "{flags:?}");
    }
    let delayed = glance(&agent, &["--min-delay", "500us"])?.all;
    assert!(delayed.iter().any(|row| row.is_named("rival")));
    assert!(delayed.iter().all(|row| row.delay_ns >= Some(500_000)));
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn task_names_of_any_bytes_stay_distinct_and_printable_without_an_agent() -> Result<()> {
    let _alone = alone();
    let names: [(&[u8], &str); 5] = [
        ("a日本語日本語".as_bytes(), r"a日本語日\xe6\x9c"),
        (b"line\nbreak", r"line\x0abreak"),
        (b"\"q\" \x1b[2J", r#""q" \x1b[2J"#),
        (b"\xff", r"\xff"),
        (b"\xfe", r"\xfe"),
    ];
    let tasks = names.map(|(name, _)| named(name).spawn(nap_on).unwrap());
    let tail = |flags: &[&str]| {
        stdout(
            Command::new(RUNLAG)
                .args(["tail", "--socket", "/nonexistent", "--duration", "300ms"])
                .args(flags),
        )
    };
    let (rows, text) = (Rows::parse(&tail(&["--json"])?)?, tail(&[])?);
    assert!(!text.chars().any(|c| c.is_control() && c != '\n'));
    for (task, (_, shown)) in tasks.iter().zip(names) {
        assert!(rows.of(task.pid()).iter().all(|row| row.is_named(shown)), "{shown}");
        assert!(text.contains(&format!("{shown}[{}]", task.pid())), "{shown}");
    }
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_stalled_client_is_told_what_it_lost_and_holds_nobody_up() -> Result<()> {
    const BURSTS: usize = 40;
    const ROUND_TRIPS: usize = 400;
    let (_alone, agent) = (alone(), start(&["--recorder-memory", "2MiB"])?);
    let mut stalled = Running(agent.command("tail").arg("--json").stdout(Stdio::piped()).spawn()?);
    let mut backlog = BufReader::new(stalled.0.stdout.take().unwrap());
    backlog.fill_buf()?;
    let watch = Watch::start(&agent)?;
    let mut player = named("player").on(1).spawn(|| {
        ping_pong(named("partner"), |pipes| {
            for _ in 0..BURSTS {
                (0..ROUND_TRIPS).for_each(|_| pipes.ping());
                sleep(ms(50));
            }
        });
    })?;
    player.finish()?;
    let of_player = |rows: &Rows| rows.all.iter().filter(|row| row.pid == player.pid()).count();
    let all = of_player(&watch.finish()?);
    assert!(all >= 2 * BURSTS * ROUND_TRIPS);

    let reader = std::thread::spawn(move || {
        let mut text = String::new();
        backlog.read_to_string(&mut text).map(|_| text)
    });
    let told = agent.scrape_until("the loss", |metrics| metrics.lost("slow_client") > 0.0)?;
    sleep(ms(2000));
    stalled.stop(Signal::TERM)?;
    let rows = Rows::parse(&reader.join().unwrap()?)?;
    assert!(rows.lost as f64 >= told.lost("slow_client"));
    assert!(of_player(&rows) < all);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn a_closed_pipe_ends_tail_quietly_and_frees_its_place() -> Result<()> {
    let (_alone, agent) = (alone(), usual()?);
    let mut tail = agent.command("tail").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    BufReader::new(tail.stdout.take().unwrap()).read_line(&mut String::new())?;
    let output = tail.wait_with_output()?;
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    agent.scrape_until("the place", |metrics| metrics.value("runlag_clients") == 0.0)?;
    Ok(())
}
