//! Any bytes as the code and the trace of any Arm trace unit, framed or not.

#![no_main]

use std::sync::Arc;

use runlag_decode::coresight::{
    Buffer, Capture, Framing, Identity, Protocol, Setup, ThreadIds, Timebase, Unit, UnitStream,
    etm3, etm4,
};
use runlag_decode::{Detail, Image, ImageSpan, Options, Sideband, Source, Stream, decode};

fn protocol(kind: u8, options: u32, depth: u8) -> Option<Protocol> {
    let old = |idr| {
        let (control, ccer) = (options & 0x3000_d000, options.rotate_left(4));
        etm3::Config::new(etm3::Registers { control, ccer, idr: idr | options & 1 << 20 })
    };
    let new = |idr1| {
        let (configr, idr0, idr2) = (options & 0x18c0, options, options & 1 << 31 | 0x1088);
        let (idr8, devarch) = (depth.into(), 0x4773_5a13);
        etm4::Config::new(etm4::Registers { configr, idr0, idr1, idr2, idr8, devarch })
    };
    match kind % 4 {
        0 => old(0x250).map(Protocol::Etm3).ok(),
        1 => old(0x310).map(Protocol::Etm3).ok(),
        2 => new(0x440).map(Protocol::Etm4).ok(),
        _ => new(0xff0).map(Protocol::Etm4).ok(),
    }
}

fn run(input: &[u8]) -> Option<()> {
    let (&[kind, flags, depth, a, b, c, d], input) = input.split_first_chunk()?;
    let (code, trace) = input.split_at_checked(64)?;
    let mut sideband = Sideband::default();
    let image = sideband.add_image(Image::from_bytes("code", code.to_vec()));
    for start in [0, 64, u64::MAX - 64] {
        sideband.map(None, 0, ImageSpan { start, len: 64, offset: 0, image });
    }
    let unit =
        Unit { trace_id: 1, protocol: protocol(kind, u32::from_le_bytes([a, b, c, d]), depth)? };
    let framing =
        [None, None, Some(Framing::Memory), Some(Framing::Dstream)][usize::from(kind >> 6)];
    // Enough repeats to be cut into pieces, at times.
    let sync = b"\0\0\0\0\0\0\0\0\0\0\0\x80";
    let mut trace = [&sync[..if framing.is_none() { 12 } else { 0 }], trace].concat();
    if flags & 0xfa == 0xf0 {
        trace = trace.repeat(16_000 / trace.len().max(1));
    }
    let stream = || {
        let range = 0..trace.len() as u64;
        let buffer = Arc::new(Buffer::new(Arc::new(trace.clone()), range, framing));
        let capture = Capture { buffer, unit, thread: None, time: None, is_truncated: false };
        let identity = Identity { ids: ThreadIds::Vmid, processes: None };
        let setup = Setup { identity, timebase: Timebase::Relative, is_tolerant: flags & 4 != 0 };
        UnitStream::new(Source::default(), setup, &Arc::default(), [capture].into_iter())
    };
    let details = [Detail::Quick, Detail::Profile, Detail::Calls, Detail::Blocks];
    let (detail, log) = (details[usize::from(flags & 3)], flags & 8 != 0);
    let options = Options { detail, log, piece_size: Some(1000), ..Options::default() };
    decode(&sideband, vec![Box::new(stream())], &options, &mut ()).ok()?;
    stream().next_piece(1000).ok()??.dump(&mut |_, line| drop(line.to_string()));
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    run(input);
});
