//! Fetches debug files by build id, into the cache that gdb and other clients of debuginfod share.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use runlag_symbols::Downloader;
use runlag_sync::lock;
use runlag_text::escape;

use crate::support::path::shown;
use crate::support::pem;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_mins(15);
const MAX_BYTES: u64 = 8 << 30;

#[derive(Debug)]
pub struct Debuginfod {
    /// One that fails is taken off the list.
    servers: Mutex<Vec<String>>,
    /// The builds that no server has.
    missing: Mutex<BTreeSet<String>>,
    cache: PathBuf,
}

impl Debuginfod {
    pub fn from_environment() -> Option<Self> {
        let urls = env::var("DEBUGINFOD_URLS").ok()?;
        // The list may also hold settings, such as `ima:enforcing`.
        let urls = urls.split_whitespace().filter(|word| !word.starts_with("ima:"));
        let servers = Vec::from_iter(urls.map(|url| url.trim_end_matches('/').to_owned()));
        if servers.is_empty() {
            return None;
        }
        let Some(cache) = cache_folder() else {
            log::warn!(
                "DEBUGINFOD_URLS is not used: set HOME or DEBUGINFOD_CACHE_PATH for its files"
            );
            return None;
        };
        Some(Self { servers: servers.into(), missing: Mutex::default(), cache })
    }
}

fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    variable("DEBUGINFOD_CACHE_PATH").or_else(|| {
        let caches =
            variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?;
        Some(caches.join("debuginfod_client"))
    })
}

impl Downloader for Debuginfod {
    fn debug_file(&self, build_id: &str) -> Option<PathBuf> {
        let path = self.cache.join(build_id).join("debuginfo");
        // Other clients note a miss with an empty file.
        if path.metadata().is_ok_and(|found| found.len() > 0) {
            return Some(path);
        }
        let mut servers = lock(&self.servers);
        if lock(&self.missing).contains(build_id) {
            return None;
        }
        for server in servers.clone() {
            match download(&format!("{server}/buildid/{build_id}/debuginfo"), &path) {
                Ok(true) => return Some(path),
                Ok(false) => {}
                Err(error) => {
                    let shown = escape(server.as_bytes());
                    log::warn!("cannot get debug files from {shown} in DEBUGINFOD_URLS: {error:#}");
                    servers.retain(|other| *other != server);
                }
            }
        }
        lock(&self.missing).insert(build_id.into());
        None
    }
}

/// False if the server has no such file.
fn download(url: &str, path: &Path) -> Result<bool> {
    let response = client().get(url).call()?;
    if response.status() == 404 {
        return Ok(false);
    }
    ensure!(response.status().is_success(), "it answered {}", response.status());
    log::info!("downloading {}", escape(url.as_bytes()));
    let folder = path.parent().unwrap_or(path);
    let draft = fs::create_dir_all(folder).and_then(|()| tempfile::NamedTempFile::new_in(folder));
    let mut draft = draft.with_context(|| format!("cannot write to {}", shown(folder)))?;
    let mut body = response.into_body().into_with_config().limit(MAX_BYTES).reader();
    // An error page must not stay in the cache.
    let mut magic = [0; 4];
    io::Read::read_exact(&mut body, &mut magic)?;
    ensure!(magic == *b"\x7fELF", "its answer is not an ELF file");
    io::copy(&mut io::Read::chain(&magic[..], body), &mut draft)?;
    draft.persist(path)?;
    Ok(true)
}

fn client() -> ureq::Agent {
    let tls = pem::client_tls(&pem::system_authorities());
    let seconds = env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|text| text.parse::<u32>().ok());
    let timeout = seconds.filter(|it| *it > 0).map(|it| Duration::from_secs(it.into()));
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .user_agent(concat!("runlag/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_recv_response(Some(timeout.unwrap_or(DEFAULT_TIMEOUT)))
        .timeout_recv_body(Some(DOWNLOAD_TIMEOUT));
    config.build().new_agent()
}
