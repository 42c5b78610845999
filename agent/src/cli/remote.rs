//! `--url`: asks an agent's API, on any host.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use runlag_api::blame::{BlameAnswer, BlameQuery};
use runlag_api::query::{Answer, Query, Wanted};
use runlag_text::escape;
use serde::de::DeserializeOwned;
use ureq::http::{StatusCode, Uri};
use ureq::tls::{Certificate, ClientCert, PrivateKey};

use super::exit::Usage;
use crate::formats::parameters::{MAX_ANSWER_BYTES, Parameters, VERSION_HEADER, WHOLE_ANSWER};
use crate::support::path::shown;
use crate::support::{bearer, pem};

const TOKEN_VARIABLE: &str = "RUNLAG_TOKEN";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct RemoteArgs {
    /// Ask the agent whose API is at this address, with the token in RUNLAG_TOKEN
    #[arg(long, conflicts_with_all = ["socket", "state_dir"])]
    url: Option<String>,
    /// The PEM authority of that agent's certificate [default: the system's]
    #[arg(long, value_name = "FILE", requires = "url")]
    ca: Option<PathBuf>,
    /// A PEM client certificate, instead of a token
    #[arg(long, value_name = "FILE", requires_all = ["url", "key"])]
    cert: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

pub struct Remote {
    /// Without a slash at its end.
    url: String,
    client: ureq::Agent,
    token: Option<String>,
}

impl RemoteArgs {
    pub fn is_given(&self) -> bool {
        self.url.is_some()
    }

    /// The flags as they were given.
    pub fn flags(&self) -> impl Iterator<Item = (&'static str, std::ffi::OsString)> {
        let files = [("--ca", &self.ca), ("--cert", &self.cert), ("--key", &self.key)];
        let files = files.into_iter().filter_map(|(flag, it)| Some((flag, it.clone()?.into())));
        self.url.iter().map(|url| ("--url", url.into())).chain(files)
    }

    pub fn open(&self) -> Result<Option<Remote>> {
        let Some(url) = &self.url else { return Ok(None) };
        let (is_https, is_loopback) = check(url).map_err(|it| Usage(format!("--url: {it}")))?;
        let mut config =
            pem::http_client().timeout_connect(Some(CONNECT_TIMEOUT)).timeout_global(Some(TIMEOUT));
        if is_https {
            config = config.tls_config(self.tls()?);
        } else if self.ca.is_some() || self.cert.is_some() {
            bail!(Usage("--ca and --cert need a --url that starts with https://".into()));
        }
        if !is_loopback {
            config = config.proxy(ureq::Proxy::try_from_env());
        }
        let token = std::env::var_os(TOKEN_VARIABLE).filter(|token| !token.is_empty());
        let token = token.map(|it| bearer::token(&it.to_string_lossy()).map(String::from));
        Ok(Some(Remote {
            url: url.trim_end_matches('/').into(),
            client: config.build().new_agent(),
            token: token.transpose().context(TOKEN_VARIABLE)?,
        }))
    }

    fn tls(&self) -> Result<ureq::tls::TlsConfig> {
        let authorities = self.ca.as_deref().map(pem::certificates).transpose()?;
        let mut tls = pem::client_tls(&authorities.unwrap_or_else(pem::system_authorities));
        if let (Some(certificate), Some(key)) = (&self.cert, &self.key) {
            let chain = pem::certificates(certificate)?;
            // The client would panic at a key that does not fit.
            rustls::sign::CertifiedKey::from_der(
                chain.clone(),
                pem::private_key(key)?,
                &pem::provider(),
            )
            .with_context(|| format!("cannot use {} with {}", shown(certificate), shown(key)))?;
            let chain = Vec::from_iter(chain.iter().map(|it| Certificate::from_der(it).to_owned()));
            let key = PrivateKey::from_pem(pem::read_text(key)?.as_bytes())?;
            tls = tls.client_cert(Some(ClientCert::new_with_certs(&chain, key)));
        }
        Ok(tls.build())
    }
}

/// Whether the URL is HTTPS, and whether it is this host's. An error does not quote it.
fn check(url: &str) -> Result<(bool, bool), &'static str> {
    const EXPECTED: &str = "expected an address such as https://node-7:17866";
    if url.contains(['@', '?', '#']) {
        return Err("it may hold only a host, a port and a path; put the token in RUNLAG_TOKEN");
    }
    let url: Uri = url.parse().map_err(|_| EXPECTED)?;
    let host = url.host().ok_or(EXPECTED)?.trim_matches(['[', ']']);
    let address = host.parse::<std::net::IpAddr>();
    let is_loopback = host == "localhost" || address.is_ok_and(|it| it.is_loopback());
    match url.scheme_str() {
        Some("https") => Ok((true, is_loopback)),
        Some("http") if is_loopback => Ok((false, true)),
        Some("http") => {
            Err("http:// would send the token to another host unencrypted; use https://")
        }
        _ => Err(EXPECTED),
    }
}

impl Remote {
    pub fn query(&self, query: Query) -> Result<Answer> {
        let (path, parameters) = match query.wanted {
            Wanted::Incidents => ("incidents".into(), query.into()),
            Wanted::Worst => ("explain".into(), query.into()),
            Wanted::Incident(id) => (format!("incidents/{id}"), Parameters::default()),
        };
        let reply = self.get(&path, &parameters)?;
        let mut lines = reply.body.lines();
        let mut answer: Answer = reply.parse(lines.next_back().unwrap_or_default())?;
        for line in lines {
            answer.incidents.push(reply.parse(line)?);
        }
        Ok(answer)
    }

    pub fn blame(&self, query: BlameQuery) -> Result<BlameAnswer> {
        let reply = self.get("blame", &query.into())?;
        let answer: BlameAnswer = reply.parse(&reply.body)?;
        ensure!(answer.profile.is_consistent(), "{} sent a damaged profile", self.url);
        Ok(answer)
    }

    fn get(&self, path: &str, parameters: &Parameters) -> Result<Reply> {
        let url = &self.url;
        let mut request = self.client.get(format!("{url}/api/v1/{path}?{}", parameters.encode()));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        // As text, or a broken connection would pass for a closed standard output.
        let failed = |error: ureq::Error| {
            let is_unknown = error.to_string().contains("UnknownIssuer");
            let cure = if is_unknown { "; give its certificate's authority with --ca" } else { "" };
            anyhow!("cannot ask {url}: {error}{cure}")
        };
        let mut response = request.header("Accept", WHOLE_ANSWER).call().map_err(failed)?;
        let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES as u64 + 1);
        let body = String::from_utf8_lossy(&body.read_to_vec().map_err(failed)?).into_owned();
        let version = response.headers().get(VERSION_HEADER).map(|it| escape(it.as_bytes()).into());
        match (response.status(), version) {
            (StatusCode::OK, Some(version)) => Ok(Reply { body, version }),
            (StatusCode::OK, None) => {
                bail!("{url} is not a runlag agent's API; see its api-listen")
            }
            (StatusCode::UNAUTHORIZED, _) if self.token.is_none() => {
                bail!("{url} needs a token; set {TOKEN_VARIABLE} to that in its api-token-file")
            }
            (StatusCode::UNAUTHORIZED, _) => bail!("{url} refused the token in {TOKEN_VARIABLE}"),
            (status, _) => {
                let reason = body.trim();
                let reason = escape(&reason.as_bytes()[..reason.len().min(1000)]);
                bail!("{url} answered {status}: {reason}")
            }
        }
    }
}

struct Reply {
    body: String,
    /// The agent's.
    version: String,
}

impl Reply {
    fn parse<T: DeserializeOwned>(&self, line: &str) -> Result<T> {
        serde_json::from_str(line).map_err(|error| {
            let version = &self.version;
            anyhow!(
                "cannot read the answer ({error}); use the agent's version of runlag, {version}"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_travels_neither_unencrypted_nor_in_the_url() {
        for url in ["http://127.0.0.1:1", "http://localhost:1/", "http://[::1]:1", "https://a/b/"] {
            assert!(check(url).is_ok(), "{url}");
        }
        for url in ["http://a:1", "http://127.0.0.1.a", "https://:t@a", "https://a?t", "a:1", ""] {
            assert!(check(url).is_err(), "{url}");
        }
    }
}
