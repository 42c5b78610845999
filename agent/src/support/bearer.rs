//! What may be sent as a bearer token.

use anyhow::{Result, ensure};

const MAX_BYTES: usize = 4096;

/// `text` without the white space around it. An error never quotes it.
pub fn token(text: &str) -> Result<&str> {
    let token = text.trim();
    ensure!(!token.is_empty(), "the token is empty");
    ensure!(
        token.len() <= MAX_BYTES && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "the token must be one word of up to {MAX_BYTES} printable ASCII characters"
    );
    Ok(token)
}
