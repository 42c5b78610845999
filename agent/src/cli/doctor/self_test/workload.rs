//! The self-test's child, whose calls are known. Each byte of its input is an order.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use runlag_symbols::{Binary, Process};

pub const FUNCTIONS: &str = "*self_test::workload::known_*";
pub const OUTER_CALLS: usize = 10;
pub const INNER_CALLS: usize = 7;
pub const SLEEP: Duration = Duration::from_millis(2);
/// Any other order is to spin for so many milliseconds.
const MAKE_CALLS: u8 = 0;

#[inline(never)]
fn known_inner(number: usize) -> usize {
    black_box(number ^ 0x5e1f)
}

#[inline(never)]
fn known_outer() {
    for number in 0..black_box(INNER_CALLS) {
        black_box(known_inner(number));
    }
    std::thread::sleep(SLEEP);
    black_box(());
}

pub fn be_workload() -> Result<()> {
    // Of a few readings of both clocks, the pair that is closest together.
    let pair = |_| (runlag_capture::host::now(), Instant::now());
    let origin = Instant::now();
    let lag = |(ns, time): &(u64, Instant)| (*time - origin).as_nanos() as i128 - i128::from(*ns);
    let (zero_ns, zero) = (0..8).map(pair).min_by_key(lag).context("no clock")?;
    let mut answer = vec![1];
    loop {
        io::stdout().write_all(&answer)?;
        io::stdout().flush()?;
        let mut order = [0];
        if io::stdin().read(&mut order)? == 0 {
            return Ok(());
        }
        answer = if order == [MAKE_CALLS] {
            let spans = [(); OUTER_CALLS].map(|()| {
                let start = Instant::now();
                known_outer();
                [start, Instant::now()]
            });
            let times =
                spans.as_flattened().iter().map(|it| zero_ns + (*it - zero).as_nanos() as u64);
            times.flat_map(u64::to_le_bytes).collect()
        } else {
            let end = Instant::now() + Duration::from_millis(order[0].into());
            while Instant::now() < end {
                (0..black_box(100)).for_each(|number| _ = black_box(number));
            }
            vec![1]
        };
    }
}

/// An address filter for the inner function alone.
pub fn inner_filter() -> Result<String> {
    let (address, path) = (known_inner as *const () as u64, std::env::current_exe()?);
    let (process, binary) = (Process::read(std::process::id())?, Binary::open(&path)?);
    let mapping = process.mapping_at(address).context("runlag's own code is not mapped")?;
    let offset = address - mapping.span.start + mapping.offset;
    let symbol = binary.address_of(offset).and_then(|address| binary.symbols().at(address));
    let symbol = symbol.context("this copy of runlag has been stripped of its symbols")?;
    Ok(format!("filter {offset:#x} / {:#x} @ {}", symbol.end - symbol.start, path.display()))
}

/// Killed when dropped.
pub struct Workload(Child);

impl Workload {
    /// Returns once it is waiting for orders.
    pub fn start(spawn: impl FnOnce(&mut Command) -> io::Result<Child>) -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command
            .args(["doctor", "--self-test-workload"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut workload = Self(spawn(&mut command).context("cannot start the workload")?);
        workload.ask(&[], &mut [0])?;
        Ok(workload)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    fn ask(&mut self, order: &[u8], answer: &mut [u8]) -> Result<()> {
        let pipes = self.0.stdin.as_mut().zip(self.0.stdout.as_mut());
        let (input, output) = pipes.context("the workload has no pipes")?;
        let outcome = input.write_all(order).and_then(|()| output.read_exact(answer));
        outcome.map_err(|_| anyhow::anyhow!("the workload has died"))
    }

    /// When each outer call began and ended, by the workload's own clock.
    pub fn make_calls(&mut self) -> Result<[u64; 2 * OUTER_CALLS]> {
        let mut times = [[0; 8]; 2 * OUTER_CALLS];
        self.ask(&[MAKE_CALLS], times.as_flattened_mut())?;
        Ok(times.map(u64::from_le_bytes))
    }

    pub fn spin(&mut self, milliseconds: u8) -> Result<()> {
        self.ask(&[milliseconds.max(1)], &mut [0])
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
