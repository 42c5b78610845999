//! The API's settings, and the combinations that would expose the host.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use crate::support::values;

#[derive(clap::Args, Debug, Default)]
pub struct ApiSettings {
    /// Serve the read-only API and the page here, such as 127.0.0.1:17866 [default: off]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    pub api_listen: Option<SocketAddr>,

    /// A file with the bearer token that the API's clients must send
    #[arg(long, value_name = "FILE")]
    pub api_token_file: Option<PathBuf>,

    /// Clients with a certificate from one of these PEM authorities may use the API without a token
    #[arg(long, value_name = "FILE")]
    pub api_client_ca: Option<PathBuf>,

    /// The API's PEM certificate, which it needs unless it listens on loopback
    #[arg(long, value_name = "FILE")]
    pub api_tls_cert: Option<PathBuf>,

    /// That certificate's PEM private key
    #[arg(long, value_name = "FILE")]
    pub api_tls_key: Option<PathBuf>,
}

impl ApiSettings {
    /// Where to listen, if the settings are safe. `None` if the API is off.
    pub fn address(&self) -> Result<Option<SocketAddr>> {
        let has_tls = self.api_tls_cert.is_some() || self.api_tls_key.is_some();
        let knows_clients = self.api_token_file.is_some() || self.api_client_ca.is_some();
        let Some(address) = self.api_listen else {
            ensure!(!has_tls && !knows_clients, "the other api- settings need api-listen");
            return Ok(None);
        };
        if !knows_clients {
            bail!("api-listen needs api-token-file or api-client-ca, to tell who may use the API");
        }
        ensure!(
            has_tls || self.api_client_ca.is_none(),
            "api-client-ca needs TLS; set api-tls-cert and api-tls-key"
        );
        ensure!(
            has_tls || address.ip().to_canonical().is_loopback(),
            "other hosts can reach api-listen {address}, so it needs TLS; set api-tls-cert and \
             api-tls-key, or listen on 127.0.0.1"
        );
        Ok(Some(address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_may_do_without_tls() {
        let is_allowed = |address: &str, api_tls_cert: Option<PathBuf>| {
            let (api_listen, api_token_file) = (address.parse().ok(), Some("token".into()));
            let settings =
                ApiSettings { api_listen, api_token_file, api_tls_cert, ..Default::default() };
            settings.address().is_ok()
        };
        for address in ["127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "[::ffff:127.0.0.1]:1"] {
            assert!(is_allowed(address, None), "{address}");
        }
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "[::ffff:192.0.2.1]:1"] {
            assert!(!is_allowed(address, None) && is_allowed(address, Some("a".into())));
        }
    }
}
