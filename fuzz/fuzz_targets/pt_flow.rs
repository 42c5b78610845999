//! Any bytes as x86 code and its Intel PT trace. The fast path must agree with the slow one.

#![no_main]

use std::sync::Arc;

use runlag_decode::pt::{Buffer, Config, PtStream};
use runlag_decode::*;

/// A function every 16 bytes, and every fourth a stub.
struct Code(Vec<u8>);

impl Contents for Code {
    fn code(&self, offset: u64) -> &[u8] {
        self.0.code(offset)
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        let (start, is_stub) = (offset & !15, offset & 48 == 48);
        (offset < 96).then_some(Extent {
            start,
            end: start + 16,
            entry: start,
            is_stub,
            is_named: true,
        })
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[len, ratio], rest)) = input.split_first_chunk() else { return };
    let Some((code, packets)) = rest.split_at_checked(len.into()) else { return };
    let mut sideband = Sideband::default();
    let image = sideband.add_image(Image::from_contents("code", Code(code.to_vec())));
    sideband.map(None, 0, ImageSpan { start: 0x100, len: 0x100, offset: 0, image });
    let (tsc_per_crystal, nominal_ratio) = (Some((ratio.into(), 3)), Some(ratio));
    let config =
        Arc::new(Config { mtc_period: ratio, tsc_per_crystal, nominal_ratio, ..Config::default() });
    // PSB, TSC 1, TMA, PSBEND, TIP.PGE 0x100.
    let start = b"\x19\x01\0\0\0\0\0\0\x02\x73\0\0\0\0\0\x02\x23\x31\0\x01";
    let trace = Arc::new([&b"\x02\x82".repeat(8)[..], start, packets].concat());
    let [_, fast, slow] = [Detail::Quick, Detail::Profile, Detail::Blocks].map(|detail| {
        let buffers = vec![Buffer { len: trace.len() as u64, ..Buffer::default() }];
        let stream = PtStream::new(Source::default(), config.clone(), trace.clone(), buffers);
        let options = Options { detail, piece_size: Some(32), ..Options::default() };
        let Summary { totals, profile } =
            decode(&sideband, vec![Box::new(stream)], &options, &mut ()).unwrap();
        let mut rows: Vec<_> = profile.functions();
        rows.sort_by_key(|row| row.function.index());
        (totals, rows)
    });
    // How far each goes round an endless loop before it gives up is its own affair.
    if ![&fast, &slow].iter().any(|(totals, _)| totals.losses.keys().any(|it| it.gap == Gap::Loop))
    {
        assert_eq!(fast, slow);
    }
});
