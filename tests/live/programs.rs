//! Real programs for scenes: Redis and its load, and xz.

use std::fs::File;
use std::net::TcpStream;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use anyhow::Result;
use runlag_testkit::agent::{eventually, free_port};
use runlag_testkit::tools;
use runlag_testkit::workload::{Placement, Process};

/// Before the scene, so that apt disturbs nothing. `redis-server` would also start a service.
pub fn install() -> Result<()> {
    tools::apt_install(&["redis-tools", "xz-utils"])
}

pub struct Redis {
    pub process: Process,
    port: String,
}

impl Redis {
    pub fn start(placement: Placement) -> Result<Self> {
        // One program is both the checker and the server, and goes by the name that it is called by.
        let folder = tools::cached("redis-server", |sh| {
            Ok(symlink("/usr/bin/redis-check-rdb", sh.current_dir().join("redis-server"))?)
        })?;
        let port = free_port()?.to_string();
        let mut command = Command::new(folder.join("redis-server"));
        command.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
        let process = placement.run(command.stdout(Stdio::null()))?;
        eventually("Redis to listen", || Ok(TcpStream::connect(format!("127.0.0.1:{port}")).ok()))?;
        Ok(Self { process, port })
    }

    /// Requests from so many clients, each of which waits for its answer, until this is dropped.
    pub fn load(&self, placement: Placement, clients: u32) -> Result<Process> {
        let mut command = Command::new("redis-benchmark");
        command.args(["-h", "127.0.0.1", "-p", &self.port, "-t", "get", "-n", "100000000", "-q"]);
        placement.run(command.args(["-c", &clients.to_string()]).stdout(Stdio::null()))
    }
}

/// Compresses until it is dropped.
pub fn xz(placement: Placement, threads: u32) -> Result<Process> {
    let mut command = Command::new("xz");
    command.args(["-1", &format!("-T{threads}")]).stdin(File::open("/dev/urandom")?);
    placement.run(command.stdout(Stdio::null()))
}
