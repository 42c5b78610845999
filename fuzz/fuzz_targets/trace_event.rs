//! Any text as an event and as an address filter, in perf's syntax. What is accepted must read back
//! from its own text.

#![no_main]

use std::sync::LazyLock;

use runlag_pmu::{Filter, Spec};
use runlag_symbols::Symbols;

static SYMBOLS: LazyLock<Symbols> = LazyLock::new(|| {
    Symbols::from_kallsyms(b"1000 T a\n1040 t b\n1100 W a.cold\nfffffffffffffff0 T z\n".as_slice())
});

fn locate(text: &str) -> Result<String, String> {
    Filter::parse(text)?.locate(&SYMBOLS, Some)
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    for text in [text.to_owned(), format!("intel_pt/{text}"), format!("cs_etm/{text}")] {
        // Names are kept escaped, so those that needed it read back differently.
        if let Ok(spec) = text.parse::<Spec>()
            && !spec.to_string().contains('\\')
        {
            assert_eq!(spec.to_string().parse(), Ok(spec));
        }
    }
    for action in ["", "filter ", "tracestop ", "start "] {
        if let Ok(located) = locate(&format!("{action}{text}")) {
            // What perf calls `tracestop` is to the kernel a `stop` with a size.
            let prefix =
                if located.starts_with("stop") && located.contains('/') { "trace" } else { "" };
            assert_eq!(locate(&format!("{prefix}{located}")), Ok(located));
        }
    }
});
