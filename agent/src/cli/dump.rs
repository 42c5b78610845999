//! `runlag dump`: one line per trace packet.

use anyhow::{Context, Result};
use runlag_sched::print::Put;

use super::decode::input::{ImageArgs, InputArgs};
use super::output::Output;

const PIECE_SIZE: usize = 16 << 10;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: InputArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let images = ImageArgs::default();
    let input = args.input.open(&images, &images.options()?)?;
    let (mut output, mut has_bytes, mut has_packets) = (Output::new()?, false, false);
    for mut stream in input.streams {
        let name = stream.source().name;
        while let Some(piece) = stream.next_piece(PIECE_SIZE).with_context(|| args.input.name())? {
            piece.dump(&mut |offset, packet| {
                output.buffer.text(&name).formatted(format_args!(" {offset:08x} {packet}\n"));
            });
            has_bytes |= piece.bytes() > 0;
            has_packets |= !output.buffer.is_empty();
            if output.is_full() {
                output.flush()?;
            }
        }
    }
    output.flush()?;
    if let Some(note) = input.late_notes.and_then(|note| note()) {
        log::warn!("{note}");
    }
    match (has_bytes, has_packets) {
        (false, _) => log::info!("the recording holds no trace data"),
        (_, false) => log::info!("the trace has no sync point to start from"),
        _ => {}
    }
    if let Some(fault) = input.fault {
        return Err(fault).with_context(|| args.input.name());
    }
    Ok(())
}
