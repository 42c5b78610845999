//! The header of this host's recordings.

use anyhow::Result;
use runlag_capture::host;
use runlag_perfdata::{Feature, Header};

/// Describes this host in a recording.
pub fn host_header() -> Result<Header> {
    let (mut header, system) = (Header::default(), rustix::system::uname());
    header.set_string(Feature::HOSTNAME, system.nodename().to_bytes());
    header.set_string(Feature::OSRELEASE, system.release().to_bytes());
    header.set_string(Feature::ARCH, system.machine().to_bytes());
    header.set_string(Feature::VERSION, concat!("runlag ", env!("CARGO_PKG_VERSION")).as_bytes());
    let cpus = host::Cpus::read()?.present;
    header.set_cpus(cpus, cpus);
    Ok(header)
}
