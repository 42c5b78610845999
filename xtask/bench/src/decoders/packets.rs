//! PT packets alone, counted in this process from memory.

use std::fs;
use std::hint::black_box;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use iptr_decoder::DecodeOptions;
use iptr_decoder::packet_handler::packet_counter::PacketCounter;
use runlag_decode::pt::Parser;

use super::inputs::Input;
use crate::measure::{median, summarise, table_head};

const RUNS: usize = 15;

fn ours(trace: &[u8]) -> Result<usize> {
    let mut packets = 0;
    let used = Parser::default().for_each(trace, |_| packets += 1);
    ensure!(used == trace.len(), "runlag stops at byte {used}");
    Ok(packets)
}

fn iptr(trace: &[u8]) -> Result<usize> {
    let mut counter = PacketCounter::new();
    iptr_decoder::decode(trace, DecodeOptions::default(), &mut counter)
        .map_err(|error| anyhow!("iptr-decoder: {error:?}"))?;
    Ok(counter.packet_count())
}

pub fn beside_iptr(_runlag: &Path) -> Result<()> {
    table_head(1, &["PT packets", "Million", "iptr-decoder MB/s", "runlag MB/s", "Ratio"]);
    let mut ratios = vec![];
    for input in Input::all("pt")? {
        let trace = fs::read(input.folder.join("trace.bin"))?;
        let (packets, mut seconds) = (iptr(&trace)?, [vec![], vec![]]);
        for _ in 0..RUNS {
            for (count, seconds) in [ours, iptr].into_iter().zip(&mut seconds) {
                let start = Instant::now();
                let found = count(black_box(&trace))?;
                seconds.push(start.elapsed().as_secs_f64());
                ensure!(found == packets, "{}: {found} packets against {packets}", input.label);
            }
        }
        let megabytes = input.megabytes()?;
        let [ours, theirs] = seconds.map(|seconds| megabytes / median(seconds.into_iter()));
        let (label, millions, ratio) = (&input.label, packets as f64 / 1e6, ours / theirs);
        println!("| {label} | {millions:.1} | {theirs:.0} | {ours:.0} | {ratio:.1}× |");
        ratios.push(ratio);
    }
    summarise("Packets against iptr-decoder", &ratios);
    Ok(())
}
