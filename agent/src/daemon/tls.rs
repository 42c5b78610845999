//! TLS for a port. Renewed files are picked up without a restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustls::server::WebPkiClientVerifier;
use rustls::{InconsistentKeys, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::support::path::shown;
use crate::support::pem;

const RELOAD_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args, Clone, Debug)]
pub struct TlsSettings {
    /// Serve HTTPS with this PEM certificate, followed by any intermediates
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,

    /// Serve /metrics only to clients with a certificate from one of these PEM authorities
    #[arg(long, value_name = "FILE")]
    pub tls_client_ca: Option<PathBuf>,
}

pub struct Tls {
    files: Files,
    config: Arc<ServerConfig>,
    loaded_at: Instant,
    is_stale: bool,
}

struct Files {
    certificate: PathBuf,
    key: PathBuf,
    client_authorities: Option<PathBuf>,
    /// The settings that gave those three.
    names: [&'static str; 3],
}

impl Tls {
    /// `None` for plain HTTP. Errors call the three settings by these `names`.
    pub fn open(settings: &TlsSettings, names: [&'static str; 3]) -> Result<Option<Self>> {
        let TlsSettings { tls_cert, tls_key, tls_client_ca } = settings.clone();
        let files = match (tls_cert, tls_key, tls_client_ca) {
            (None, None, None) => return Ok(None),
            (Some(certificate), Some(key), client_authorities) => {
                Files { certificate, key, client_authorities, names }
            }
            _ => bail!("TLS needs both {} and {}", names[0], names[1]),
        };
        Ok(Some(Self { config: files.load()?, files, loaded_at: Instant::now(), is_stale: false }))
    }

    pub fn checks_clients(&self) -> bool {
        self.files.client_authorities.is_some()
    }

    pub fn acceptor(&mut self) -> TlsAcceptor {
        if self.loaded_at.elapsed() > RELOAD_INTERVAL {
            self.loaded_at = Instant::now();
            // A renewal may have replaced only one of the files so far.
            let outcome = self.files.load().map(|config| self.config = config);
            if let (Err(error), false) = (&outcome, self.is_stale) {
                log::warn!("{error:#}; the earlier certificates stay in use");
            }
            self.is_stale = outcome.is_err();
        }
        self.config.clone().into()
    }
}

impl Files {
    fn load(&self) -> Result<Arc<ServerConfig>> {
        let chain = pem::certificates(&self.certificate).context(self.names[0])?;
        let key = pem::private_key(&self.key).context(self.names[1])?;
        let verifier = match &self.client_authorities {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let mut roots = RootCertStore::empty();
                for authority in pem::certificates(path).context(self.names[2])? {
                    roots.add(authority).with_context(|| shown(path)).context(self.names[2])?;
                }
                // Probes and holders of a token have none, so the handshake does not insist.
                WebPkiClientVerifier::builder_with_provider(roots.into(), pem::provider())
                    .allow_unauthenticated()
                    .build()?
            }
        };
        let (certificate, key_file) = (shown(&self.certificate), shown(&self.key));
        let builder = ServerConfig::builder_with_provider(pem::provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier);
        match builder.with_single_cert(chain, key) {
            Ok(config) => Ok(config.into()),
            Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
                bail!("{key_file} is not the key of the first certificate in {certificate}")
            }
            Err(error) => bail!("cannot use {certificate} with {key_file}: {error}"),
        }
    }
}
