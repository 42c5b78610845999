//! What both ends of TLS need: the algorithms, and certificates and keys from PEM files.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem};

use super::path::shown;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds in seconds")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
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
