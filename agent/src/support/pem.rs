//! What both ends of TLS need: the algorithms, and certificates and keys from PEM files.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem};
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, RootCerts, TlsConfig, TlsConfigBuilder};
use ureq::typestate::AgentScope;

use super::path::shown;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Where distributions keep the authorities that the host trusts.
const SYSTEM_AUTHORITIES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// A client that takes its credentials nowhere but where it is sent: no proxy, and no redirect.
pub fn http_client() -> ConfigBuilder<AgentScope> {
    ureq::Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("runlag/", env!("CARGO_PKG_VERSION")))
}

/// Those that this host trusts, which may be none.
pub fn system_authorities() -> Vec<CertificateDer<'static>> {
    let chosen = std::env::var_os("SSL_CERT_FILE");
    let mut files = chosen.into_iter().chain(SYSTEM_AUTHORITIES.map(Into::into));
    files.find_map(|file| certificates(file.as_ref()).ok()).unwrap_or_default()
}

/// Trusts only these authorities.
pub fn client_tls(authorities: &[CertificateDer]) -> TlsConfigBuilder {
    let authorities = authorities.iter().map(|it| Certificate::from_der(it).to_owned());
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider())
        .root_certs(RootCerts::Specific(Arc::new(authorities.collect())))
}

/// A small text file, without the byte-order mark that some editors add.
pub fn read_text(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text))
        .with_context(|| format!("cannot read {} as text", shown(path)))?;
    ensure!((text.len() as u64) < MAX_FILE_BYTES, "{} must be under 1 MiB", shown(path));
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// At least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_text(path)?.as_bytes()).collect();
    let found = found.map_err(|_| anyhow!("{} is not valid PEM", shown(path)))?;
    ensure!(!found.is_empty(), "{} holds no PEM certificate", shown(path));
    Ok(found)
}

/// The parser's own messages can quote the file, so they are left out.
pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(read_text(path)?.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => {
            anyhow!("{} holds no PEM private key without a passphrase", shown(path))
        }
        _ => anyhow!("{} is not valid PEM", shown(path)),
    })
}
