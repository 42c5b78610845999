//! HTTPS and client certificates, with OpenSSL's certificates and curl as the client.

use std::fs;
use std::process::Command;

use anyhow::Result;
use runlag_testkit::agent::{Agent, eventually};
use runlag_testkit::tools;
use tempfile::TempDir;
use xshell::{Shell, cmd};

use crate::scene::{RUNLAG, alone, stdout};

/// Two authorities, `ours` and `theirs`, each with a `-server` and a `-client`.
pub fn certificates() -> Result<(TempDir, Shell)> {
    tools::apt_install(&["curl", "openssl"])?;
    let (folder, sh) = (tempfile::tempdir()?, Shell::new()?);
    sh.change_dir(&folder);
    let issue = |name: &str| {
        cmd!(sh, "openssl req -x509 -nodes -subj /CN={name} -keyout {name}.key -out {name}.crt")
            .args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"])
            .quiet()
            .ignore_stderr()
    };
    for authority in ["ours", "theirs"] {
        issue(authority).run()?;
        for role in ["server", "client"] {
            issue(&format!("{authority}-{role}"))
                .args(["-CA", &format!("{authority}.crt"), "-CAkey", &format!("{authority}.key")])
                .args(["-addext", "basicConstraints=CA:FALSE"])
                .args(["-addext", "subjectAltName=IP:127.0.0.1"])
                .run()?;
        }
    }
    Ok((folder, sh))
}

#[test]
#[ignore = "needs root and OpenSSL: cargo xtask test"]
fn host_only_metrics_need_a_trusted_certificate_and_renewals_need_no_restart() -> Result<()> {
    let (_alone, (folder, sh)) = (alone(), certificates()?);
    let as_on_windows = |text: String| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    sh.write_file("live.crt", as_on_windows(sh.read_file("ours-server.crt")?))?;
    sh.write_file("live.key", as_on_windows(sh.read_file("ours-server.key")?))?;
    let flags = ["--tls-cert=live.crt", "--tls-key=live.key", "--tls-client-ca=ours.crt"];
    let agent = Agent::start_in(RUNLAG.path(), folder, &flags)?;
    let address = &agent.address;
    // "000" if there was no HTTP answer at all.
    let status = |trusted: &str, client: Option<&str>, path: &str| {
        let identity = client.iter().flat_map(|name| {
            [
                "--cert".into(),
                format!("{name}-client.crt"),
                "--key".into(),
                format!("{name}-client.key"),
            ]
        });
        cmd!(sh, "curl -s --noproxy '*' -o page --cacert {trusted}.crt https://{address}{path}")
            .args(["-w", "%{http_code}"])
            .args(identity)
            .ignore_status()
            .read()
    };
    assert_eq!(status("ours", Some("ours"), "/metrics")?, "200");
    assert!(sh.read_file("page")?.contains("runlag_sched_delay_seconds_count"));
    assert_eq!(status("ours", None, "/metrics")?, "403");
    assert_eq!(status("ours", None, "/healthz")?, "200");
    assert_eq!(status("ours", Some("theirs"), "/metrics")?, "000");
    assert!(agent.scrape().is_err());

    // Half of a renewal leaves the old pair in use.
    sh.copy_file("theirs-server.crt", "live.crt")?;
    eventually("the warning", || {
        assert_eq!(status("ours", None, "/healthz")?, "200");
        Ok(agent.log()?.contains("earlier certificates stay").then_some(()))
    })?;
    sh.copy_file("theirs-server.key", "live.key")?;
    eventually("the renewal", || Ok((status("theirs", None, "/healthz")? == "200").then_some(())))
}

#[test]
#[ignore = "needs OpenSSL: cargo xtask test"]
fn host_only_a_wrong_file_is_named_and_nothing_is_served_in_the_clear() -> Result<()> {
    let (folder, _) = certificates()?;
    fs::write(folder.path().join("binary.der"), [0x30, 0x82, 0xff])?;
    for (flags, expected) in [
        ("--tls-cert=ours.crt", "needs both tls-cert and tls-key"),
        ("--tls-client-ca=ours.crt", "needs both tls-cert and tls-key"),
        ("--tls-cert=ours.crt --tls-key=theirs.key", "theirs.key is not the key of"),
        ("--tls-cert=ours.key --tls-key=ours.key", "ours.key holds no PEM certificate"),
        ("--tls-cert=ours.crt --tls-key=ours.crt", "ours.crt holds no PEM private key"),
        ("--tls-cert=binary.der --tls-key=ours.key", "cannot read binary.der as text"),
        ("--tls-cert=ours.crt --tls-key=ours.key --tls-client-ca=gone", "cannot read gone"),
    ] {
        let mut agent = Command::new(RUNLAG);
        agent.args(["agent", "--listen=127.0.0.1:0", "--socket=socket", "--state-dir=state"]);
        let error = stdout(agent.args(flags.split(' ')).current_dir(&folder)).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    Ok(())
}
