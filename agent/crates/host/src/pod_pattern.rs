//! `--pod NAMESPACE/NAME`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodPattern(String);

impl PodPattern {
    /// `pod` is `NAMESPACE/NAME`.
    pub fn matches(&self, pod: &str) -> bool {
        WildMatch::new(&self.0).matches(pod)
    }

    /// Also matches the pods that a Deployment or StatefulSet of this name has, in any namespace.
    pub fn widened(&self) -> Self {
        Self(format!("*/{}*", self.0.rsplit('/').next().unwrap_or_default()))
    }
}

impl FromStr for PodPattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |part: &str| {
            !part.is_empty()
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.*?".contains(c))
        };
        match text.split_once('/') {
            Some((namespace, name)) if is_name(namespace) && is_name(name) => Ok(Self(text.into())),
            _ => Err("expected NAMESPACE/NAME, such as shop/api-0 or 'shop/api-*'"),
        }
    }
}

impl fmt::Display for PodPattern {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}
