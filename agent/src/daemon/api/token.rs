//! The bearer token. Its file is read for each request, so a change takes effect at once.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use crate::support::path::shown;
use crate::support::{bearer, pem};

const ADVISED_LENGTH: usize = 16;

pub struct TokenFile {
    path: PathBuf,
    is_unusable: Cell<bool>,
}

impl TokenFile {
    pub fn open(path: &Path) -> Result<Self> {
        if read(path)?.len() < ADVISED_LENGTH {
            log::warn!(
                "the token in {} is short enough to guess; make one with `openssl rand -hex 32`",
                shown(path)
            );
        }
        Ok(Self { path: path.into(), is_unusable: Cell::new(false) })
    }

    /// While the file is missing or empty, no token is right.
    pub fn admits(&self, headers: &HeaderMap) -> bool {
        let Some(offered) = offered(headers) else { return false };
        let token = read(&self.path);
        if let (false, Err(error)) = (self.is_unusable.replace(token.is_err()), &token) {
            log::warn!("{error:#}; the API accepts no token until that is mended");
        }
        // Their digests are compared, so that the time does not tell the token's length either.
        let [token, offered] = match token {
            Ok(token) => [&token, offered].map(|it| digest(&SHA256, it.as_bytes())),
            Err(_) => return false,
        };
        token.as_ref().ct_eq(offered.as_ref()).into()
    }
}

fn offered(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("Bearer").then_some(token.trim())
}

fn read(path: &Path) -> Result<String> {
    let read = || {
        // A pipe could be read only once, and opening it could block.
        ensure!(path.is_file() || !path.exists(), "{} is not a regular file", shown(path));
        Ok(bearer::token(&pem::read_text(path)?).with_context(|| shown(path))?.to_owned())
    };
    read().context("api-token-file")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_the_token_that_the_file_holds_now_is_admitted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("token");
        fs::write(&path, "\u{feff}first\r\n").unwrap();
        let file = TokenFile::open(&path).unwrap();
        let admits = |value: &str| {
            file.admits(&HeaderMap::from_iter([(AUTHORIZATION, value.parse().unwrap())]))
        };
        assert!(admits("Bearer first") && admits("bearer  first"));
        let wrong = ["Bearer firs", "Bearer first1", "Bearer ", "Basic first", "first", ""];
        assert!(!wrong.into_iter().any(admits) && !file.admits(&HeaderMap::new()));

        fs::write(&path, "second").unwrap();
        assert!(admits("Bearer second") && !admits("Bearer first"));
        fs::write(&path, "\n").unwrap();
        assert!(!admits("Bearer second") && !admits("Bearer "));
        fs::remove_file(&path).unwrap();
        assert!(!admits("Bearer second"));
    }
}
