//! Configuration against sysfs trees. Expected values are worked out from the drivers' source.

use std::fs;

use proptest::prelude::*;
use runlag_perfdata::{AttrFlags, TimeConv};
use runlag_pmu::{Description, Plan, Spec};

const PT: &str = "type=8 format/pt=config:0 format/cyc=config:1 format/mtc=config:9 \
    format/tsc=config:10 format/ptw=config:12 format/branch=config:13 \
    format/mtc_period=config:14-17 format/psb_period=config:24-27 \
    caps/mtc=1 caps/mtc_periods=249 caps/psb_cyc=1 caps/psb_periods=3f caps/ptwrite=0";
const CS: &str = "type=9 format/branch_broadcast=config:8 format/cycacc=config:12 \
    format/contextid=config:14 format/contextid1=config:14 format/contextid2=config:15 \
    format/timestamp=config:28 format/retstack=config:29 format/sinkid=config2:0-31 \
    sinks/tmc_etr0=0xabcd";
const WIDE: &str = "format/timestamp=config:4-7";
const EL2: &str = "format/contextid=config:15";
const ETM3: &str = "cpu0/mgmt/etmccer=0x344008f2 cpu0/mgmt/etmidr=0x410cf250";
const PTM: &str = "cpu0/mgmt/etmccer=0x34c01ac2 cpu0/mgmt/etmidr=0x411cf312";
const ETM4: &str = "cpu0/trcidr/trcidr0=0x28000ea1 cpu0/trcidr/trcidr1=0x4100f403 \
    cpu0/trcidr/trcidr2=0x488 cpu0/trcidr/trcidr8=0x0 cpu0/mgmt/trcauthstatus=0xcc";
/// On top of `ETM4`.
const ETE: &str = "cpu0/trcidr/trcidr1=0x4100fff0 cpu0/trcidr/trcidr2=0xc0001088 \
    cpu0/mgmt/trcdevarch=0x47705a13 cpu0/ts_source=1 sinks/trbe0=0x1234";

/// Each part has `FILE=TEXT` words; later ones replace earlier ones.
fn plan(parts: &[&str], event: &str) -> Result<Plan, String> {
    plan_with(parts, event, false)
}

fn plan_with(parts: &[&str], event: &str, is_per_thread: bool) -> Result<Plan, String> {
    let (devices, spec) = (tempfile::tempdir().unwrap(), event.parse::<Spec>()?);
    let name = if parts[0] == PT { "intel_pt" } else { "cs_etm" };
    for (file, text) in
        parts.iter().flat_map(|part| part.split(' ')).filter_map(|it| it.split_once('='))
    {
        let path = devices.path().join(name).join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    Plan::with(devices.path(), &[spec], is_per_thread).map_err(|error| error.to_string())
}

fn info(plan: Plan) -> Vec<u64> {
    let (cpus, online, time, filter) = (vec![0], vec![0], TimeConv::default(), String::new());
    Description {
        plan,
        cpus,
        threads: Vec::new(),
        online,
        time,
        opened_at: 0,
        is_selective: false,
        is_snapshot: false,
        filter,
    }
    .info()
    .1
}

#[test]
fn pt_defaults_yield_to_the_user_and_to_the_cpu() {
    for (caps, event, config) in [
        ("", "intel_pt//", 0x300_e601),
        ("", "intel_pt/cyc, psb_period=0/u", 0xe603),
        ("", "intel_pt/tsc=0,mtc_period=0x9/", 0x302_6201),
        ("caps/mtc=0 caps/psb_cyc=0", "intel_pt//", 0x2401),
        ("caps/mtc_periods=240 caps/psb_periods=3", "intel_pt//", 0x101_a601),
    ] {
        assert_eq!(plan(&[PT, caps], event).unwrap().attr.config, config, "{event} {caps}");
    }
    let flags = plan(&[PT], "intel_pt//k").unwrap().attr.flags;
    assert!(flags.contains(AttrFlags::EXCLUDE_USER) && !flags.contains(AttrFlags::EXCLUDE_KERNEL));
}

#[test]
fn coresight_gets_what_each_protocol_and_kernel_has() {
    let second_is_ptm = PTM.replace("cpu0", "cpu1");
    for (parts, event, config, control) in [
        (&[ETM4][..], "cs_etm//", 1 << 28 | 1 << 14, 1 << 11 | 1 << 6),
        (&[ETM4, WIDE], "cs_etm//", 9 << 4 | 1 << 14, 1 << 11 | 1 << 6),
        (&[ETM4, ETE], "cs_etm//", 1 << 28 | 1 << 14, 1 << 11 | 1 << 6),
        (&[ETM4, ETE, WIDE, EL2], "cs_etm//", 9 << 4 | 1 << 15, 1 << 11 | 1 << 7 | 1 << 15),
        (&[ETM4, ETE, WIDE, EL2], "cs_etm/contextid1/", 9 << 4 | 1 << 14, 1 << 11 | 1 << 6),
        (&[ETM4, WIDE], "cs_etm/timestamp=5,contextid=0/", 5 << 4, 1 << 11),
        (&[ETM4, WIDE], "cs_etm/timestamp=0,retstack/", 1 << 29 | 1 << 14, 1 << 12 | 1 << 6),
        (&[ETM4, "cpu0/trcidr/trcidr0=0xea1"], "cs_etm//", 1 << 14, 1 << 6),
        (&[ETM3], "cs_etm/retstack/", 1 << 29 | 1 << 28, 1 << 28),
        (&[ETM3, WIDE], "cs_etm//", 1 << 4, 1 << 28),
        (&[PTM], "cs_etm/retstack,cycacc/", 0x3000_1000, 0x3000_1000),
        (&[PTM, WIDE], "cs_etm//", 1 << 4, 1 << 28),
        (&[ETM4, &second_is_ptm, WIDE], "cs_etm//", 1 << 4, 1 << 11),
    ] {
        let plan = plan(&[&[CS], parts].concat(), event).unwrap();
        assert_eq!((plan.attr.config, info(plan)[6]), (config, control), "{event} {parts:?}");
    }
}

#[test]
fn per_thread_there_are_timestamps_and_no_context_ids_unless_asked_for() {
    for (parts, event, config, control) in [
        (&[ETM4][..], "cs_etm//", 1 << 28, 1 << 11),
        (&[ETM4, WIDE], "cs_etm//", 9 << 4, 1 << 11),
        (&[ETM4, ETE], "cs_etm//", 1 << 28, 1 << 11),
        (&[ETM4, ETE, WIDE, EL2], "cs_etm//", 9 << 4, 1 << 11),
        (&[ETM4, WIDE], "cs_etm/timestamp=0,contextid/", 1 << 14, 1 << 6),
        (&[ETM3], "cs_etm//", 1 << 28, 1 << 28),
        (&[PTM, WIDE], "cs_etm//", 1 << 4, 1 << 28),
    ] {
        let plan = plan_with(&[&[CS], parts].concat(), event, true).unwrap();
        assert_eq!((plan.attr.config, info(plan)[6]), (config, control), "{event} {parts:?}");
    }
    // PT's terms stay, and the file says that it has neither switches to go by nor rings per CPU.
    let plan = plan_with(&[PT], "intel_pt//", true).unwrap();
    assert_eq!((plan.attr.config, &info(plan)[7..10]), (0x300_e601, &[0; 3][..]));
}

#[test]
fn only_trbe_is_a_sink_of_one_cpu() {
    let own = plan(&[CS, ETM4, ETE], "cs_etm//").unwrap();
    assert!(!own.shares_sink() && own.timing_problem().is_none());
    let chosen = plan(&[CS, ETM4, ETE], "cs_etm/@tmc_etr0/").unwrap();
    assert!(chosen.shares_sink() && chosen.attr.config2 == 0xabcd);
    let older = plan(&[CS, ETM4], "cs_etm//").unwrap();
    assert!(older.shares_sink() && older.timing_problem().unwrap().contains("ts_source"));
    assert_eq!(info(own)[..6], [2, 9 << 32 | 1, 0, 0x5050_5050_5050_5050, 0, 9]);
}

#[test]
fn a_mistake_is_named() {
    for (parts, event, expected) in [
        (&[PT][..], "intel_pt/mtc_period=4/", "this CPU takes 0, 3, 6, 9"),
        (&[PT], "intel_pt/ptw/", "this CPU lacks it"),
        (&[PT], "intel_pt/cycle/", "no term cycle; it has branch, cyc"),
        (&[PT], "intel_pt/cyc=yes/", "whole number"),
        (&[PT], "intel_pt", "expected intel_pt/TERMS/"),
        (&[PT], "cs_etm//", "the kernel has no cs_etm"),
        (&[CS, ETM4], "cs_etm/timestamp=5/", "at most 1"),
        (&[CS, ETM4], "cs_etm/@etf/", "no sink etf; there are tmc_etr0"),
        (&[CS, ETM4, ETE], "cs_etm/contextid2/", "EL2"),
        (&[CS, PTM, WIDE], "cs_etm/timestamp=9/", "the PTM unit of CPU 0 takes at most 1"),
        (&[CS, ETM3], "cs_etm/contextid/", "the ETMv3 unit of CPU 0 takes at most 0"),
        (&[CS], "cs_etm//", "no trace unit"),
    ] {
        let message = plan(parts, event).unwrap_err();
        assert!(message.contains(expected), "{event}: {message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(6), ..ProptestConfig::default() })]

    /// Events travel to the agent as text.
    #[test]
    fn an_event_survives_being_printed(text in "(intel_pt|cs_etm)/[a-c0-9x=,@ /]{0,12}/[ukh]{0,2}") {
        if let Ok(spec) = text.parse::<Spec>() {
            prop_assert_eq!(spec.to_string().parse(), Ok(spec));
        }
    }
}
