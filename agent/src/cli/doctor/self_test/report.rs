//! `doctor --self-test --report`: a recording of the self-test's workload, and of nothing else.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use runlag_perfdata::{Body, ContextSwitch, Feature, Header, SampleId, Writer, kind};
use runlag_pmu::{Records, TraceWriter};

use super::direct::Traced;
use crate::services::events::host_header;

/// `findings` go into the file's description of the CPU.
pub fn write_report(path: &Path, findings: &str, traced: Option<&Traced>) -> Result<()> {
    let (host, mut header) = (host_header()?, Header::default());
    for feature in [Feature::OSRELEASE, Feature::ARCH, Feature::VERSION, Feature::NRCPUS] {
        header.set_feature(feature, host.feature(feature).unwrap_or_default().to_vec());
    }
    let model = cpu_model(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
    header.set_string(Feature::CPUDESC, format!("{model}\n{findings}").as_bytes());
    let trace = traced.and_then(|traced| {
        let offset = traced.readouts.first()?.clock_offset;
        Some((traced, TraceWriter::new(&traced.description, offset, &mut header)))
    });
    let mut writer = Writer::new(BufWriter::new(File::create(path)?), header)?;
    if let Some((traced, mut trace)) = trace {
        trace.write_records(&mut writer, &traced.known)?;
        for readout in &traced.readouts {
            trace.write_records(&mut writer, &own_records(&readout.records, traced.pid))?;
            trace.write_chunks(&mut writer, readout)?;
        }
    }
    // A file with no records counts as unfinished, and gets no header.
    writer.record(&Body::FinishedRound, &SampleId::default())?;
    Ok(writer.finish()?.flush()?)
}

fn cpu_model(cpuinfo: &str) -> String {
    let fields = ["model", "cpu family", "stepping", "microcode", "CPU "];
    let first = cpuinfo.lines().take_while(|line| !line.is_empty());
    let lines = first.filter(|line| fields.iter().any(|field| line.starts_with(field)));
    Vec::from_iter(lines.map(|line| line.replace('\t', ""))).join(", ")
}

/// The sideband covers the whole host. Other tasks become the idle task.
fn own_records(records: &Records, pid: u32) -> Records {
    let mut own = Records::default();
    for record in records.iter() {
        let (Ok(body), Ok(id)) = (record.parse(), record.sample_id()) else { continue };
        let is_own = id.pid == Some(pid as i32);
        match body {
            Body::Switch(switch) if is_own => {
                own.push(&Body::Switch(ContextSwitch { other: Some((0, 0)), ..switch }), &id);
            }
            _ if is_own || record.kind == kind::AUX_OUTPUT_HW_ID => own.copy(&record),
            _ => {}
        }
    }
    own
}
