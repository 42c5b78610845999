//! libipt's scripted tests, from the public corpus.
//!
//! Each has code (`.bin`), trace (`.pt`) and what libipt's ptxed prints for them (`.exp`).

use std::fs;
use std::path::Path;

use runlag_decode::pt::Filter;
use runlag_decode::{Image, ImageSpan};
use runlag_testkit::paths::corpus;

use crate::harness::Fixture;

#[derive(Debug, PartialEq)]
struct Outcome {
    instructions: Vec<u64>,
    has_error: bool,
    overflows: usize,
    ptwrites: Vec<u64>,
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

/// The number behind `word` in a script.
fn setting(script: &str, word: &str) -> Option<u64> {
    hex(script.split_whitespace().skip_while(|it| *it != word).nth(1)?)
}

fn by_libipt(listing: &str) -> Outcome {
    // A question mark stands before an instruction in a transaction.
    let addresses = listing.lines().filter_map(|line| hex(line.trim_matches(['?', ' '])));
    let payloads = listing.split("[ptwrite: ").skip(1);
    Outcome {
        instructions: addresses.collect(),
        has_error: listing.contains("error: "),
        overflows: listing.matches("overflow").count(),
        ptwrites: payloads.filter_map(|rest| hex(rest.split([',', ']']).next()?)).collect(),
    }
}

fn by_runlag(path: &Path, script: &str) -> Outcome {
    let origin = setting(script, "org").unwrap();
    let code = fs::read(path.with_extension("bin")).unwrap();
    let (mut fixture, len) = (Fixture::default(), code.len() as u64);
    let image = fixture.sideband.add_image(Image::from_bytes("code", code));
    fixture.sideband.map(None, 0, ImageSpan { start: origin, len, offset: 0, image });
    if let Some(first) = setting(script, "--filter:addr0_a") {
        let range = first..setting(script, "--filter:addr0_b").unwrap() + 1;
        fixture.config.filters.push(Filter { image: None, range, stops: false });
    }
    let decoded = fixture.decode_bytes(&[fs::read(path.with_extension("pt")).unwrap()]);
    let overflows = decoded.events.flow.iter().filter(|it| *it == "Overflow").count();
    Outcome {
        instructions: decoded.events.instructions,
        has_error: decoded.totals.errors > overflows as u64,
        overflows,
        ptwrites: decoded.events.ptwrites.iter().map(|(_, it)| it.payload).collect(),
    }
}

/// Where runlag means to differ from libipt.
fn allow_for_differences(name: &str, expected: &mut Outcome) {
    match name {
        // The error is about an option of ptxed.
        "bad_cpu" => expected.has_error = false,
        // The errors are in the order of event-trace packets, which do not affect the flow.
        "ptet-evd_cr2-cfe_iret"
        | "ptet-evd_cr2-evd_vmxq"
        | "ptet-evd_vmxq-cfe_intr"
        | "ptet-evd_vmxr-cfe_rsm"
        | "ptet-evd_vmxr-evd-cr2" => expected.has_error = false,
        // Looking for a second MOV CR3, libipt lists a HLT that no packet shows to have run.
        "pip-pip_mov_cr3-fail" => {
            expected.instructions.pop();
            expected.has_error = false;
        }
        _ => {}
    }
}

#[test]
fn every_public_script_gives_the_instructions_errors_and_payloads_that_libipt_gives() {
    let Some(folder) = corpus("pt-scripts") else { return };
    let (mut scripts, mut failures) = (0, Vec::new());
    for entry in fs::read_dir(&folder).unwrap() {
        let file = entry.unwrap().file_name().into_string().unwrap();
        // A CPU may follow in the name. runlag recognises errata without being told the CPU.
        let Some((name, _)) = file.split_once("-ptxed").filter(|_| file.ends_with(".exp")) else {
            continue;
        };
        let path = folder.join(format!("{name}.ptt"));
        let script = fs::read_to_string(&path).unwrap();
        let listing = fs::read_to_string(folder.join(&file)).unwrap();
        let mut expected = by_libipt(&listing);
        allow_for_differences(name, &mut expected);
        let mut found = by_runlag(&path, &script);
        // The longest scripts give only the number of their instructions.
        if let Some(count) = listing.strip_prefix("insn:") {
            assert_eq!(format!("{}.", found.instructions.len()), count.trim(), "{name}");
            found.instructions.clear();
        }
        if found != expected {
            let [found, expected] = [found, expected].map(|it| format!("{it:x?}"));
            failures.push(format!("{name}:\n  runlag {found:.200}\n  libipt {expected:.200}"));
        }
        scripts += 1;
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert_eq!(scripts, 191);
}
