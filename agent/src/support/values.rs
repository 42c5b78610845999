//! Parsers for the settings' values.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

const LONGEST_BOUND: Duration = Duration::from_secs(24 * 3600);

/// A histogram's upper bounds in nanoseconds, ascending.
#[derive(Clone, Debug, PartialEq)]
pub struct Bounds(pub Vec<u64>);

impl Bounds {
    pub fn parse<const MOST: usize>(text: &str) -> Result<Self, String> {
        let items =
            text.split(',').map(str::trim).filter(|item| !item.is_empty() && text != "none");
        let bounds = items.map(bound).collect::<Result<Vec<_>, _>>()?;
        if bounds.len() > MOST {
            Err(format!("there can be at most {MOST} bounds"))
        } else if !bounds.is_sorted_by(|lower, higher| lower < higher) {
            Err("each bound must be longer than the one before".into())
        } else {
            Ok(Self(bounds))
        }
    }
}

fn bound(text: &str) -> Result<u64, String> {
    match humantime::parse_duration(text) {
        Ok(bound) if bound <= LONGEST_BOUND && bound.as_nanos() % 1000 == 0 => {
            Ok(bound.as_nanos() as u64)
        }
        _ => Err(format!(
            "{text:?} is not whole microseconds up to a day, such as 500us, 20ms or 5s"
        )),
    }
}

pub fn address(text: &str) -> Result<SocketAddr, String> {
    let any_host = if text.starts_with(':') { "0.0.0.0" } else { "" };
    let found = format!("{any_host}{text}").to_socket_addrs().ok();
    // Where "localhost" has both, the IPv4 address is the one that every client tries.
    let address = found.and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    address.ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:17865 or [::]:17865".into())
}

pub fn size(text: &str) -> Result<u64, String> {
    let size = text.parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| "expected a size, such as 64MiB".into())
}

pub fn store_size(text: &str) -> Result<u64, String> {
    let bytes = size(text)?;
    if bytes < 1 << 20 {
        return Err("expected 1MiB or more".into());
    }
    Ok(bytes)
}

pub fn threshold(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_micros(100)..=LONGEST_BOUND;
    let threshold = humantime::parse_duration(text).ok().filter(|it| allowed.contains(it));
    threshold.ok_or_else(|| "expected a duration from 100us to a day, such as 50ms".into())
}

pub fn log_level(text: &str) -> Result<log::LevelFilter, String> {
    text.parse().map_err(|_| "expected error, warn, info or debug".into())
}

/// The value of `--last` or `--duration`.
pub fn span(text: &str) -> Result<Duration, String> {
    let span = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if span.is_zero() {
        return Err("the duration must be above zero, such as 5s".into());
    }
    Ok(span)
}
