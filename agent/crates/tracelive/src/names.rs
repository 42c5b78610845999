//! Functions' names, and the patterns that choose them.

use std::sync::atomic::{AtomicU64, Ordering};

use runlag_decode::Image;
use runlag_symbols::UNKNOWN;
use wildmatch::WildMatch;

#[derive(Debug)]
pub struct Name {
    /// Never the same for two names in one process, so that answers about it can be cached.
    pub id: u64,
    /// The file's name, without its folder.
    pub dso: String,
    /// For a function with no symbol, its offset in the file.
    pub function: String,
}

impl Name {
    pub(crate) fn new(image: Option<&Image>, entry: u64) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let path = image.map_or(UNKNOWN, Image::name);
        let dso = path.rsplit('/').next().unwrap_or(path).trim_end_matches(" (deleted)").into();
        let function = image.and_then(|image| image.contents()?.name(entry));
        let function = function.unwrap_or_else(|| format!("{entry:#x}"));
        Self { id: NEXT.fetch_add(1, Ordering::Relaxed), dso, function }
    }
}

/// `FUNCTION` or `FUNCTION@FILE`, with `*` and `?`.
#[derive(Clone, Debug, Default)]
pub struct Patterns(Vec<(WildMatch, WildMatch)>);

impl Patterns {
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let parse = |pattern: &str| {
            let split = pattern.rsplit_once('@').filter(|(_, file)| *file != "plt");
            let (function, file) = split.unwrap_or((pattern, "*"));
            let file = file.rsplit('/').next().unwrap_or(file);
            (WildMatch::new(function.trim()), WildMatch::new(file.trim()))
        };
        Self(patterns.into_iter().map(|pattern| parse(pattern.as_ref())).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, name: &Name) -> bool {
        self.0
            .iter()
            .any(|(function, file)| function.matches(&name.function) && file.matches(&name.dso))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_can_name_the_file() {
        let matches = |pattern, function: &str| {
            Patterns::new([pattern]).matches(&Name {
                id: 0,
                dso: "libc.so.6".into(),
                function: function.into(),
            })
        };
        assert!(matches("mall*", "malloc") && matches("*@libc*", "malloc"));
        assert!(matches("malloc@/lib/libc.so.6", "malloc") && matches("strlen@plt", "strlen@plt"));
        assert!(!matches("malloc@libm*", "malloc") && !matches("mall", "malloc"));
    }
}
