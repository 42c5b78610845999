//! Writes code and packets, decodes them, and gives the result as short text.

use std::collections::BTreeMap;
use std::sync::Arc;

use runlag_decode::pt::{Buffer, Config, PtStream};
use runlag_decode::*;

pub const KERNEL: u64 = 0xffff_ffff_8100_0000;

/// Code at an address. Whatever is not written is NOPs.
#[derive(Clone)]
pub struct Code {
    base: u64,
    bytes: Vec<u8>,
    pub here: u64,
    names: BTreeMap<u64, String>,
}

impl Code {
    pub fn new(base: u64) -> Self {
        Self { base, bytes: Vec::new(), here: base, names: BTreeMap::new() }
    }

    pub fn at(mut self, address: u64) -> Self {
        self.here = address;
        self
    }

    /// A name that ends in `@plt` makes a stub.
    pub fn function(mut self, address: u64, name: &str) -> Self {
        self.names.insert(address - self.base, name.into());
        self.at(address)
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        let start = (self.here - self.base) as usize;
        self.bytes.resize(self.bytes.len().max(start + bytes.len()), 0x90);
        self.bytes[start..start + bytes.len()].copy_from_slice(bytes);
        self.here += bytes.len() as u64;
        self
    }

    fn relative(self, opcode: &[u8], target: u64) -> Self {
        let distance = target.wrapping_sub(self.here + opcode.len() as u64 + 4) as u32;
        self.bytes(opcode).bytes(&distance.to_le_bytes())
    }

    pub fn nop(self) -> Self {
        self.bytes(&[0x90])
    }

    /// Six bytes.
    pub fn jcc(self, target: u64) -> Self {
        self.relative(&[0x0f, 0x84], target)
    }

    /// Five bytes, as is `call`.
    pub fn jmp(self, target: u64) -> Self {
        self.relative(&[0xe9], target)
    }

    pub fn call(self, target: u64) -> Self {
        self.relative(&[0xe8], target)
    }

    pub fn ret(self) -> Self {
        self.bytes(&[0xc3])
    }

    /// Two bytes, as are `call_rax`, `syscall` and `iret`.
    pub fn jmp_rax(self) -> Self {
        self.bytes(&[0xff, 0xe0])
    }

    pub fn call_rax(self) -> Self {
        self.bytes(&[0xff, 0xd0])
    }

    pub fn syscall(self) -> Self {
        self.bytes(&[0x0f, 0x05])
    }

    pub fn iret(self) -> Self {
        self.bytes(&[0x48, 0xcf])
    }

    pub fn map(&self, sideband: &mut Sideband, pid: Option<u32>, time: u64) -> ImageId {
        let image = sideband.add_image(Image::from_contents("code", self.clone()));
        sideband.map(
            pid,
            time,
            ImageSpan { start: self.base, len: self.bytes.len() as u64, offset: 0, image },
        );
        image
    }
}

impl Contents for Code {
    fn code(&self, offset: u64) -> &[u8] {
        self.bytes.code(offset)
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        let (&start, name) = self.names.range(..=offset).next_back()?;
        let end = self.names.range(offset + 1..).next().map_or(u64::MAX, |(next, _)| *next);
        Some(Extent { start, end, entry: start, is_stub: name.ends_with("@plt"), is_named: true })
    }

    fn name(&self, start: u64) -> Option<String> {
        self.names.get(&start).cloned()
    }
}

/// Packets, written as words: `psb tsc:100 fup:1000 psbend TNT tip:1010 pgd`. Numbers are hex, a
/// word of `T` and `N` is a TNT packet, and `raw:02f3` is just those bytes.
pub fn packets(text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    for word in text.split_whitespace() {
        let (name, argument) = word.split_once(':').unwrap_or((word, ""));
        let number = u64::from_str_radix(argument, 16).ok();
        let low = |len: usize| number.unwrap().to_le_bytes()[..len].to_vec();
        let ip =
            |header: u8| number.map_or(vec![header], |_| [vec![header | 0xc0], low(8)].concat());
        bytes.extend(match name {
            "psb" => [0x02, 0x82].repeat(8),
            "psbend" => vec![0x02, 0x23],
            "start" => packets(&format!("psb psbend mode:1 pge:{argument}")),
            "tip" => ip(0x0d),
            "pge" => ip(0x11),
            "pgd" => ip(0x01),
            "fup" => ip(0x1d),
            "mode" => [vec![0x99], low(1)].concat(),
            "tsx" => vec![0x99, 0x20 | low(1)[0]],
            "ovf" => vec![0x02, 0xf3],
            "tsc" => [vec![0x19], low(7)].concat(),
            "tma" => [vec![0x02, 0x73], low(5)].concat(),
            "mtc" => [vec![0x59], low(1)].concat(),
            "cbr" => [vec![0x02, 0x03], low(2)].concat(),
            "cyc" => vec![low(1)[0] << 3 | 7, (number.unwrap() >> 5 << 1) as u8],
            "pip" => [vec![0x02, 0x43], low(6)].concat(),
            "ptw" => [vec![0x02, 0x32], low(8)].concat(),
            "ptw_ip" => [vec![0x02, 0xb2], low(8)].concat(),
            "raw" => {
                let byte = |at| u8::from_str_radix(&argument[at..at + 2], 16).unwrap();
                (0..argument.len()).step_by(2).map(byte).collect()
            }
            _ => {
                assert!(name.bytes().all(|letter| b"TN".contains(&letter)), "{word}");
                let bits =
                    name.bytes().fold(1_u64, |bits, letter| bits << 1 | u64::from(letter == b'T'));
                match name.len() {
                    ..=6 => vec![(bits << 1) as u8],
                    _ => [&[0x02, 0xa3], &bits.to_le_bytes()[..6]].concat(),
                }
            }
        });
    }
    bytes
}

/// All that a sink receives.
#[derive(Debug, Default, PartialEq)]
pub struct Events {
    /// `start-end` for ranges, and the names of gaps.
    pub flow: Vec<String>,
    /// `name(` and `)`; `?` marks an entry that was not seen, and `+` a call that is not whole.
    pub tree: Vec<String>,
    pub branches: Vec<(Context, Taken)>,
    pub samples: Vec<(u64, u64)>,
    /// The address of each instruction in the ranges.
    pub instructions: Vec<u64>,
    /// Each with its time.
    pub ptwrites: Vec<(u64, PtWrite)>,
}

pub struct Recorder<'a>(pub &'a Sideband, pub Events);

pub fn name(sideband: &Sideband, function: Function) -> String {
    let (image, offset) = sideband.entry(function).unwrap_or_default();
    let name = image.and_then(|image| sideband.image(image).contents()?.name(offset));
    name.unwrap_or_else(|| format!("{offset:x}"))
}

impl Sink for Recorder<'_> {
    fn ptwrite(&mut self, context: &Context, ptwrite: &PtWrite) {
        self.1.ptwrites.push((context.time, *ptwrite));
    }

    fn range(&mut self, context: &Context, range: &Range) {
        self.0.instructions(context.space, range, |address, _| {
            self.1.instructions.push(address);
            true
        });
        self.1.flow.push(format!("{:x}-{:x}", range.start as u16, range.end() as u16));
    }

    fn branch(&mut self, context: &Context, taken: &Taken) {
        self.1.branches.push((*context, *taken));
    }

    fn sample(&mut self, context: &Context, address: u64) {
        self.1.samples.push((context.time, address));
    }

    fn enter(&mut self, _: &Context, call: &Call) {
        let mark = if call.saw_entry { "" } else { "?" };
        self.1.tree.push(format!("{mark}{}(", name(self.0, call.function)));
    }

    fn exit(&mut self, _: &Context, call: &Call) {
        self.1.tree.push(if call.is_whole { ")" } else { "+)" }.into());
    }

    fn gap(&mut self, _: &Context, gap: Gap, _: Option<u64>, _: usize) {
        self.1.flow.push(format!("{gap:?}"));
        self.1.tree.push("!".into());
    }
}

pub struct Decoded {
    pub events: Events,
    pub totals: Totals,
    pub functions: BTreeMap<String, FunctionTimes>,
}

/// Traces, and all that is needed to decode them. Times are the TSC's.
#[derive(Default)]
pub struct Fixture {
    pub sideband: Sideband,
    pub config: Config,
}

impl Fixture {
    pub fn new(code: &[&Code]) -> Self {
        let mut fixture = Self::default();
        code.iter().for_each(|code| _ = code.map(&mut fixture.sideband, None, 0));
        fixture
    }

    pub fn source(cpu: u32) -> Source {
        Source { name: format!("cpu{cpu}"), cpu: Some(cpu), thread: None, clock: Clock::Kernel }
    }

    pub fn stream(&self, cpu: u32, bytes: &[u8], buffers: Vec<Buffer>) -> Box<dyn Stream> {
        let (config, storage) = (Arc::new(self.config.clone()), Arc::new(bytes.to_vec()));
        Box::new(PtStream::new(Self::source(cpu), config, storage, buffers))
    }

    pub fn decode_streams(&self, streams: Vec<Box<dyn Stream>>, options: &Options) -> Decoded {
        let mut recorder = Recorder(&self.sideband, Events::default());
        let Summary { totals, profile } =
            decode(&self.sideband, streams, options, &mut recorder).unwrap();
        let named = |row: FunctionTimes| {
            (
                name(&self.sideband, row.function),
                FunctionTimes { function: Function::UNKNOWN, ..row },
            )
        };
        Decoded {
            events: recorder.1,
            totals,
            functions: profile.functions().into_iter().map(named).collect(),
        }
    }

    /// One trace for each CPU.
    pub fn decode_with(&self, traces: &[Vec<u8>], options: &Options) -> Decoded {
        let whole = |bytes: &[u8]| vec![Buffer { len: bytes.len() as u64, ..Buffer::default() }];
        let streams = (0..).zip(traces).map(|(cpu, bytes)| self.stream(cpu, bytes, whole(bytes)));
        self.decode_streams(streams.collect(), options)
    }

    pub fn decode(&self, traces: &[&str]) -> Decoded {
        self.decode_bytes(&Vec::from_iter(traces.iter().map(|text| packets(text))))
    }

    /// Also checks that the fast paths, which report less, agree.
    pub fn decode_bytes(&self, traces: &[Vec<u8>]) -> Decoded {
        // The fast path leaves a buffer's last bytes to the slow one.
        let traces: Vec<_> = traces.iter().map(|bytes| [bytes, &[0; 16][..]].concat()).collect();
        let slow = self.decode_with(&traces, &detail(Detail::Blocks));
        let fast = self.decode_with(&traces, &detail(Detail::Profile));
        assert_eq!((&fast.totals, &fast.functions), (&slow.totals, &slow.functions));
        let calls = self.decode_with(&traces, &detail(Detail::Calls));
        assert_eq!((&calls.totals, &calls.functions), (&slow.totals, &slow.functions));
        assert_eq!(calls.events.tree, slow.events.tree);
        assert_eq!(calls.events.ptwrites, slow.events.ptwrites);
        let ranges = self.decode_with(&traces, &detail(Detail::Ranges)).events;
        assert_eq!((&ranges.flow, &ranges.tree), (&slow.events.flow, &slow.events.tree));
        slow
    }

    pub fn flow(&self, trace: &str) -> String {
        self.decode(&[trace]).events.flow.join(" ")
    }

    pub fn tree(&self, trace: &str) -> String {
        self.decode(&[trace]).events.tree.concat()
    }
}

pub fn detail(detail: Detail) -> Options {
    Options { detail, ..Options::default() }
}
