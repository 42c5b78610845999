//! Clients that are too many, too slow or too wordy, on the port and on the socket.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::thread::sleep;

use anyhow::Result;
use runlag_testkit::agent::{Running, eventually, http_get};
use runlag_testkit::workload::{named, nap_on, rally};

use crate::scene::{alone, glance, ms, start, stdout};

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
    let play = || rally(named("partner"), |paddle| (0..20_000).for_each(|_| paddle.serve()));
    named("player").on(1).spawn(play)?.finish()?;
    agent.scrape_until("a free place", |it| it.value("runlag_clients") < 64.0)?;
    assert!(!glance(&agent, &["--comm", "napper"])?.all.is_empty());
    sleep(ms(100));
    let metrics = agent.scrape()?;
    assert!(metrics.lost("connection") >= 2.0 && metrics.value("runlag_clients") >= 32.0);
    Ok(())
}
