//! An event in perf's syntax, such as `intel_pt/cyc=1/u` or `cs_etm/timestamp=5,@tmc_etr0/`.

use std::fmt;
use std::str::FromStr;

use runlag_text::escape;

use crate::Kind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub kind: Kind,
    pub(crate) terms: Vec<(String, u64)>,
    pub(crate) sink: Option<String>,
    /// Of `u`, `k` and `h`. With none, all three are traced.
    pub(crate) modifiers: String,
}

impl Spec {
    /// What runlag traces unless told otherwise: user code, with the default terms.
    pub fn default_for(kind: Kind) -> Self {
        Self { kind, terms: Vec::new(), sink: None, modifiers: "u".into() }
    }

    pub(crate) fn traces(&self, level: char) -> bool {
        self.modifiers.is_empty() || self.modifiers.contains(level)
    }
}

/// Decimal, or hexadecimal behind `0x`.
pub(crate) fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let shown = |text: &str| escape(text.as_bytes()).into_owned();
        let parts: Vec<_> = text.split('/').map(str::trim).collect();
        let kind = Kind::ALL.into_iter().find(|kind| kind.name() == parts[0]);
        let (Some(kind), &[_, terms, modifiers]) = (kind, &parts[..]) else {
            return Err(
                "expected intel_pt/TERMS/ or cs_etm/TERMS/, such as intel_pt/cyc=1/u".into()
            );
        };
        if !modifiers.chars().all(|modifier| "ukh".contains(modifier)) {
            return Err(format!("{}: the modifiers are u, k and h", shown(modifiers)));
        }
        let mut spec = Self { modifiers: modifiers.into(), ..Self::default_for(kind) };
        for term in terms.split(',').map(str::trim).filter(|term| !term.is_empty()) {
            if let Some(sink) = term.strip_prefix('@') {
                spec.sink = Some(shown(sink));
                continue;
            }
            let (name, value) = term.split_once('=').unwrap_or((term, "1"));
            let value = number(value.trim())
                .ok_or_else(|| format!("{}: the value must be a whole number", shown(term)))?;
            spec.terms.push((shown(name.trim()), value));
        }
        Ok(spec)
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let terms = self.terms.iter().map(|(name, value)| format!("{name}={value}"));
        let terms: Vec<_> = terms.chain(self.sink.iter().map(|sink| format!("@{sink}"))).collect();
        write!(f, "{}/{}/{}", self.kind.name(), terms.join(","), self.modifiers)
    }
}
