//! Clients that are too many, too slow or too wordy, and an agent that is slow or stopped.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Instant;

use anyhow::Result;
use runlag_testkit::agent::{Agent, Running, eventually, http_get};
use runlag_testkit::workload::{named, nap_on, ping_pong};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::Signal;

use crate::scene::{RUNLAG, alone, glance, ms, output, start, stdout};
use crate::store::fill_with_dead_pods;

/// Sends a byte every so often, until the other side has hung up.
fn trickle(mut connection: impl Write) -> Result<()> {
    eventually("the agent to hang up", || Ok(connection.write_all(b" ").err().map(drop)))
}

/// The agent may hang up before it has read everything.
fn answer_to(mut connection: impl Read + Write, request: &[u8]) -> String {
    let (_, mut answer) = (connection.write_all(request), String::new());
    let _ = connection.read_to_string(&mut answer);
    answer
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_long_or_trickling_request_is_cut_off() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let long = format!("GET /metrics HTTP/1.1\r\nPadding: {}\r\n\r\n", "x".repeat(20_000));
    let answer = answer_to(TcpStream::connect(&agent.address)?, long.as_bytes());
    assert!(answer.starts_with("HTTP/1.1 431"), "{answer}");
    let answer = answer_to(UnixStream::connect(agent.socket())?, &vec![b' '; 2 << 20]);
    assert!(answer.contains("longer than 1 MiB"), "{answer}");

    let mut port = TcpStream::connect(&agent.address)?;
    port.write_all(b"GET /metrics HTTP/1.1\r\nPadding:")?;
    let on_port = std::thread::spawn(|| trickle(port));
    trickle(UnixStream::connect(agent.socket())?)?;
    on_port.join().unwrap()
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_full_port_drops_its_oldest_connections_and_serves_the_new() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let idle =
        (0..200).map(|_| TcpStream::connect(&agent.address)).collect::<Result<Vec<_>, _>>()?;
    assert_eq!(agent.scrape()?.lost("connection"), (200 + 1 - 128) as f64);
    assert_eq!(answer_to(&idle[0], b"GET /healthz HTTP/1.0\r\n\r\n"), "");
    assert!(answer_to(&idle[199], b"GET /healthz HTTP/1.0\r\n\r\n").ends_with("ok\n"));
    assert_eq!(http_get(&agent.address, "/readyz")?.0, 200);
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_full_socket_refuses_newcomers_until_a_stalled_client_gives_way() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let _napper = named("napper").spawn(nap_on)?;
    // With a task of that name, each `tail` makes only one connection.
    let _namesake = named("player").spawn(|| ())?;
    let stall = |_| {
        let mut tail = agent.command("tail");
        Ok(Running(tail.args(["--comm", "player"]).stdout(Stdio::piped()).spawn()?))
    };
    let _stalled = (0..64).map(stall).collect::<Result<Vec<_>>>()?;
    agent.scrape_until("a full house", |it| it.value("runlag_clients") == 64.0)?;
    let refusal = stdout(&mut agent.command("incidents")).unwrap_err().to_string();
    assert!(refusal.contains("already has 64 clients"), "{refusal}");
    assert_eq!(agent.scrape()?.lost("connection"), 1.0);

    // Their pipes and sockets fill up.
    let play = || ping_pong(named("partner"), |pipes| (0..20_000).for_each(|_| pipes.ping()));
    named("player").on(1).spawn(play)?.finish()?;
    agent.scrape_until("a free place", |it| it.value("runlag_clients") < 64.0)?;
    assert!(!glance(&agent, &["--comm", "napper"])?.all.is_empty());
    // Each that gave way was counted, and they stopped giving way once there was room.
    let metrics = agent.scrape()?;
    assert!(metrics.lost("connection") >= 2.0 && metrics.value("runlag_clients") >= 32.0);
    Ok(())
}

/// A figure of the agent's in /proc, in MiB.
fn memory(agent: &Agent, key: &str) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", agent.process.0.id()))?;
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    Ok(line.split_whitespace().nth(1).unwrap().parse::<u64>()? / 1024)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_64_lists_of_a_full_store_take_little_memory_and_give_it_back() -> Result<()> {
    let (_alone, folder) = (alone(), tempfile::tempdir()?);
    fill_with_dead_pods(&folder.path().join("state"), 1000)?;
    // With no samples and no new incidents, the lists are all that takes memory.
    let flags = ["--sample-rate", "0", "--incident-threshold", "1h"];
    let agent = Agent::start_in(RUNLAG.path(), folder, &flags)?;
    // Resets the peak, which is that of the start.
    fs::write(format!("/proc/{}/clear_refs", agent.process.0.id()), "5")?;
    let (heap, resident) = (memory(&agent, "RssAnon")?, memory(&agent, "VmRSS")?);
    let list = |_| Ok(agent.command("incidents").stdout(Stdio::piped()).spawn()?);
    for client in (0..64).map(list).collect::<Result<Vec<_>>>()? {
        let rows = String::from_utf8(client.wait_with_output()?.stdout)?;
        assert_eq!(rows.lines().count(), 1001);
    }
    agent.scrape_until("the clients to leave", |it| it.value("runlag_clients") == 0.0)?;
    let (peak, after) = (memory(&agent, "VmHWM")?, memory(&agent, "RssAnon")?);
    assert!(peak < resident + 32, "resident memory went from {resident} to {peak} MiB");
    assert!(after < heap + 12, "the heap went from {heap} to {after} MiB");
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_every_command_says_soon_that_a_stopped_agent_does_not_answer() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    let spawn = |line: &str| {
        let (name, flags) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = agent.command(name);
        command.args(flags.split_whitespace()).current_dir(&agent.folder);
        Ok((line.to_owned(), command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?))
    };
    let mut streaming = spawn("tail --cpu 4095")?;
    streaming.1.stdout.as_mut().unwrap().read_exact(&mut [0])?;
    agent.process.signal(Signal::STOP)?;
    let stopped = Instant::now();
    let catch = format!("catch --pid {} --function getppid --slower-than 1s", std::process::id());
    let lines = [
        "doctor",
        "incidents",
        "explain",
        "export 1 -o out",
        "latency --last 1s",
        "record --last 1s -o out.data",
        "tail --duration 2s",
        "tail --calls --comm nothing",
        "timehist --last 1s",
        &catch,
    ];
    let waiting = lines.into_iter().map(spawn).collect::<Result<Vec<_>>>()?;
    for (line, command) in waiting.into_iter().chain([streaming]) {
        let ended = command.wait_with_output()?;
        let said = String::from_utf8([ended.stdout, ended.stderr].concat())?;
        assert_eq!(ended.status.code(), Some(1), "{line}: {said}");
        assert!(said.contains("does not answer") && said.contains("kill -CONT"), "{line}: {said}");
    }
    assert!(stopped.elapsed() < ms(15_000), "{:?}", stopped.elapsed());
    Ok(())
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_an_agent_that_waits_for_its_disk_is_waited_for() -> Result<()> {
    let (_alone, agent) = (alone(), start(&[])?);
    // Reading a pipe takes as long as its writer likes, here longer than any silence may last.
    let folder = agent.folder.path().join("state/incidents/900");
    let pipe = folder.join("summary.json");
    fs::create_dir(&folder)?;
    mknodat(CWD, &pipe, FileType::Fifo, Mode::RWXU, 0)?;
    std::thread::spawn(move || {
        sleep(ms(6500));
        fs::write(pipe, r#"{"version":1,"comm":"patient"}"#)
    });
    let (text, errors) = output(agent.command("explain").arg("900"))?;
    assert!(text.starts_with("patient"), "{errors}");
    Ok(())
}
