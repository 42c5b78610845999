//! Who gets answers from the API, and how much of the agent a client can take.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;
use runlag_testkit::agent::{eventually, http_get};
use xshell::cmd;

use super::{TOKEN, remote, start_in};
use crate::scene::{alone, output, stdout};
use crate::tls::certificates;

#[test]
#[ignore = "needs root and OpenSSL: cargo xtask test"]
fn host_only_data_needs_the_token_or_a_certificate_from_the_apis_own_authority() -> Result<()> {
    let (_alone, (folder, sh)) = (alone(), certificates()?);
    let flags = "--api-tls-cert=ours-server.crt --api-tls-key=ours-server.key --api-client-ca=ours.crt \
                 --tls-cert=ours-server.crt --tls-key=ours-server.key --tls-client-ca=theirs.crt \
                 --log-level=debug";
    let agent = start_in(folder, &Vec::from_iter(flags.split(' ')))?;
    let (api, metrics) = (agent.api_url()?, format!("https://{}/", agent.address));
    let curl = |url: String, flags: &str| {
        cmd!(sh, "curl -s --noproxy '*' -o page --cacert ours.crt {url}")
            .args(["-w", "%{http_code}"])
            .args(flags.split_whitespace())
            .ignore_status()
            .read()
    };
    let [ours, theirs] =
        ["ours", "theirs"].map(|name| format!("--cert {name}-client.crt --key {name}-client.key"));
    let token = format!("--oauth2-bearer {TOKEN}");
    for path in ["api/v1/incidents", "api/v1/blame", "page/blame", "page/incidents"] {
        let statuses = ["", "--oauth2-bearer wrong", &theirs, &ours, &token]
            .map(|flags| curl(format!("{api}{path}"), flags).unwrap());
        // "000" stands for a handshake that failed.
        assert_eq!(statuses, ["401", "401", "000", "200", "200"], "{path}");
        assert_eq!(curl(format!("{metrics}{path}"), &theirs)?, "404");
    }
    for path in ["api/v1/incidents/1", "api/v1/explain", "debug/pprof/delay", "other"] {
        assert_eq!(curl(format!("{api}{path}?token={TOKEN}"), "")?, "401");
    }
    assert_eq!(curl(format!("{metrics}metrics"), &theirs)?, "200");
    assert_eq!(curl(format!("{api}api/v1/incidents"), &format!("{token} -X DELETE"))?, "405");
    assert_eq!(curl(api.clone(), "")?, "200");

    let blame = |flags: &str, token: &str| {
        let mut blame = remote(&agent, "blame")?;
        stdout(blame.args(flags.split_whitespace()).env("RUNLAG_TOKEN", token))
    };
    blame(&format!("--ca ours.crt {ours}"), "")?;
    blame("--ca ours.crt", TOKEN)?;
    fs::write(agent.folder.path().join("token"), "the-token-that-follows")?;
    blame("--ca ours.crt", "the-token-that-follows")?;
    for (flags, token, expected) in [
        ("--ca ours.crt", TOKEN, "refused the token in RUNLAG_TOKEN"),
        ("--ca ours.crt", "", "needs a token; set RUNLAG_TOKEN"),
        ("--ca theirs.crt", TOKEN, "give its certificate's authority with --ca"),
        ("--ca ours.crt --cert ours-client.crt --key theirs.key", "", "cannot use ours-client.crt"),
    ] {
        let error = blame(flags, token).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let log = agent.log()?;
    assert!(!log.contains(TOKEN) && !log.contains("that-follows"), "{log}");
    Ok(())
}

fn send(address: &str, paths: &[&str]) -> Result<BufReader<TcpStream>> {
    let mut connection = TcpStream::connect(address)?;
    connection.set_read_timeout(Some(Duration::from_secs(60)))?;
    for (index, path) in paths.iter().enumerate() {
        let end = if index + 1 == paths.len() { "Connection: close\r\n" } else { "" };
        let head = format!("HEAD {path} HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\n{end}\r\n");
        connection.write_all(head.as_bytes())?;
    }
    Ok(BufReader::new(connection))
}

fn first_line(connection: &mut BufReader<TcpStream>) -> Result<String> {
    let mut line = String::new();
    connection.read_line(&mut line)?;
    Ok(line)
}

#[test]
#[ignore = "needs root: cargo xtask test"]
fn host_only_a_full_port_keeps_out_neither_scrapes_nor_those_with_the_token() -> Result<()> {
    let (_alone, agent) = (alone(), start_in(tempfile::tempdir()?, &[])?);
    let url = agent.api_url()?;
    let address = url.trim_start_matches("http://").trim_end_matches('/');

    // The first answer shows that the agent knows who this is.
    let mut known = send(address, &["/api/v1/incidents", "/debug/pprof/delay?seconds=1"])?;
    assert!(first_line(&mut known)?.contains("200"));
    let idle = (0..100).map(|_| TcpStream::connect(address)).collect::<Result<Vec<_>, _>>()?;
    stdout(&mut remote(&agent, "incidents")?)?;
    let mut rest = String::new();
    known.read_to_string(&mut rest)?;
    assert!(rest.contains("HTTP/1.1 200"), "{rest}");
    drop(idle);

    let profiles = (0..9).map(|_| send(address, &["/debug/pprof/delay?seconds=120"]));
    let mut profiles = profiles.collect::<Result<Vec<_>>>()?;
    profiles.iter().try_for_each(|it| it.get_ref().set_nonblocking(true))?;
    let refusal = eventually("one to be refused", || {
        Ok(profiles.iter_mut().find_map(|it| first_line(it).ok()))
    })?;
    assert!(refusal.contains("429"), "{refusal}");
    assert_eq!(http_get(&agent.address, "/metrics")?.0, 200);
    assert!(output(&mut remote(&agent, "blame")?)?.0.contains("This covers"));

    // Clients that leave give up their places.
    drop(profiles);
    stdout(&mut remote(&agent, "blame")?)?;
    assert!(first_line(&mut send(address, &["/debug/pprof/delay?seconds=1"])?)?.contains("200"));
    Ok(())
}
