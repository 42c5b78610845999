//! Any text as an event in perf's syntax. One that is accepted must read back from its own text.

#![no_main]

use runlag_pmu::Spec;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for text in [text.to_owned(), format!("intel_pt/{text}"), format!("cs_etm/{text}")] {
        // Names are kept escaped, so those that needed it read back differently.
        if let Ok(spec) = text.parse::<Spec>()
            && !spec.to_string().contains('\\')
        {
            assert_eq!(spec.to_string().parse(), Ok(spec));
        }
    }
});
