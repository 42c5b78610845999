//! Runs trace over a few words of code, and tells what came out as text.

use std::sync::Arc;

use runlag_decode::coresight::{
    Buffer, Capture, Protocol, Setup, Timebase, Unit, UnitStream, etm4,
};
use runlag_decode::{
    Context, Detail, Gap, Image, ImageSpan, Options, Range, Sideband, Sink, Source, Stream, Summary,
};

const NOP: u32 = 0xd503_201f;

/// A64, at 0x1000.
pub const PROGRAM: [u32; 11] = [
    NOP,         // 1000
    0x9400_0007, // 1004 bl 1020
    NOP,         // 1008
    0x54ff_ffa1, // 100c b.ne 1000
    NOP,         // 1010
    0xd400_0001, // 1014 svc
    0xd61f_0000, // 1018 br x0
    0x17ff_fff9, // 101c b 1000
    NOP,         // 1020
    NOP,         // 1024
    0xd65f_03c0, // 1028 ret
];

/// Sync and trace info.
pub const SYNC: &[u8] = b"\0\0\0\0\0\0\0\0\0\0\0\x80\x01\x00";
pub const E: &[u8] = &[0xf7];
pub const N: &[u8] = &[0xf6];

/// A target address in the first 64 KiB.
pub fn to(address: u16) -> [u8; 5] {
    [0x9a, (address >> 2) as u8 & 0x7f, (address >> 9) as u8, 0, 0]
}

/// The same, with the context of a 64-bit program.
pub fn enter(address: u16) -> Vec<u8> {
    [&[0x82], &to(address)[1..], &[0x30]].concat()
}

pub fn timestamp(ticks: u32) -> [u8; 5] {
    let byte = |number: u32| (ticks >> (7 * number)) as u8 | 0x80;
    [0x02, byte(0), byte(1), byte(2), byte(3) & 0x7f]
}

/// Has Q elements, and cycle counts that commit.
pub const ETE: etm4::Registers = etm4::Registers {
    configr: 0x801,
    idr0: 0x0801_cea1,
    idr1: 0x4100_fff0,
    idr2: 0xd000_1088,
    idr8: 0,
    devarch: 0x4773_5a13,
};
pub const RETURN_STACK: u32 = 1 << 12;

pub fn ete(configr: u32, speculation: u32) -> Protocol {
    let registers = etm4::Registers { configr: ETE.configr | configr, idr8: speculation, ..ETE };
    Protocol::Etm4(etm4::Config::new(registers).unwrap())
}

pub fn memory(code: &[u32]) -> Sideband {
    let bytes: Vec<u8> = code.iter().flat_map(|word| word.to_le_bytes()).collect();
    let (mut sideband, len) = (Sideband::default(), bytes.len() as u64);
    let image = sideband.add_image(Image::from_bytes("program", bytes));
    sideband.map(None, 0, ImageSpan { start: 0x1000, len, offset: 0, image });
    sideband
}

pub fn stream(protocol: Protocol, is_tolerant: bool, trace: &[u8]) -> Box<dyn Stream> {
    let buffer = Arc::new(Buffer::new(Arc::new(trace.to_vec()), 0..trace.len() as u64, None));
    let unit = Unit { trace_id: 1, protocol };
    let capture = Capture { buffer, unit, thread: None, time: None, is_truncated: false };
    let setup = Setup { timebase: Timebase::Relative, is_tolerant, ..Setup::default() };
    Box::new(UnitStream::new(Source::default(), setup, &Arc::default(), [capture].into_iter()))
}

/// Ranges as `START-END`, with neighbours merged, and gaps by name.
#[derive(Default)]
pub struct FlowText {
    pub lines: Vec<(Context, String)>,
    open: Option<(Context, u64, u64)>,
}

impl FlowText {
    fn close(&mut self) {
        if let Some((context, start, end)) = self.open.take() {
            self.lines.push((context, format!("{start:x}-{end:x}")));
        }
    }

    pub fn text(&self) -> String {
        Vec::from_iter(self.lines.iter().map(|(_, line)| line.as_str())).join(" ")
    }
}

impl Sink for FlowText {
    fn range(&mut self, context: &Context, range: &Range) {
        match &mut self.open {
            Some((was, _, end)) if *end == range.start && was.source == context.source => {
                *end = range.end();
            }
            _ => {
                self.close();
                self.open = Some((*context, range.start, range.end()));
            }
        }
    }

    fn gap(&mut self, context: &Context, gap: Gap, _: Option<u64>, _: usize) {
        self.close();
        self.lines.push((*context, format!("{gap:?}")));
    }
}

pub fn run(
    memory: &Sideband,
    streams: Vec<Box<dyn Stream>>,
    options: &Options,
) -> (FlowText, Summary) {
    let mut flow_text = FlowText::default();
    let summary = runlag_decode::decode(memory, streams, options, &mut flow_text).unwrap();
    flow_text.close();
    (flow_text, summary)
}

pub fn in_full() -> Options {
    Options { detail: Detail::Blocks, ..Options::default() }
}

/// Also checks that the fastest way through the decoder and the slowest count alike.
pub fn flow_of(code: &[u32], protocol: Protocol, is_tolerant: bool, packets: &[&[u8]]) -> String {
    let (memory, trace) = (memory(code), packets.concat());
    let decode = |options| run(&memory, vec![stream(protocol, is_tolerant, &trace)], &options);
    let (flow_text, logged) = decode(Options { log: true, ..in_full() });
    assert_eq!(decode(in_full()).0.text(), flow_text.text());
    let counts = |it: Summary| (it.totals.packets, it.totals.instructions, it.totals.errors);
    assert_eq!(counts(decode(Options::default()).1), counts(logged));
    flow_text.text()
}

pub fn dump(mut stream: Box<dyn Stream>, piece_size: usize) -> Vec<String> {
    let mut lines = Vec::new();
    while let Some(piece) = stream.next_piece(piece_size).unwrap() {
        piece.dump(&mut |_, line| lines.push(line.to_string()));
    }
    lines
}
