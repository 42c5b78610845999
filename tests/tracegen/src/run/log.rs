//! Turns the plugin's log into a [`Run`], and undoes what is peculiar to QEMU.

#[path = "../../plugin/format.rs"]
pub mod format;

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::{Arch, Block, BlockId, Exit, Leg, LegEnd, Mapping, Run, Thread};

/// Threads are renumbered from here, so that output does not depend on the host's ids.
const FIRST_TID: u32 = 1001;

pub fn read(arch: Arch, mut log: &[u8]) -> Result<Run> {
    let run = Run { arch, blocks: vec![], mappings: vec![], threads: vec![], output: vec![] };
    let mut reader = Reader { run, blocks: vec![], threads: HashMap::new() };
    while let Some((header, rest)) = log.split_first_chunk::<16>() {
        let [kind, pid, tid, len] = [0, 4, 8, 12].map(|at| number(&header[at..at + 4]) as u32);
        let payload;
        (payload, log) = rest.split_at_checked(len as usize).context("the log is cut short")?;
        reader.record(kind, pid, tid, payload)?;
    }
    reader.finish()
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
}

struct Reader {
    run: Run,
    /// By the plugin's id: the block, and whether a signal handler starts with it.
    blocks: Vec<(BlockId, bool)>,
    /// By the host's thread id.
    threads: HashMap<u32, Follower>,
}

#[derive(Default)]
struct Follower {
    thread: usize,
    /// The unfinished leg.
    blocks: Vec<BlockId>,
    /// For each running signal handler, the leg that it interrupted, unless it came at a system call.
    handlers: Vec<Option<usize>>,
    leaving_handler: bool,
}

impl Reader {
    /// The index of a thread, which is added at its first mention.
    fn thread(&mut self, host_tid: u32) -> usize {
        let threads = &mut self.run.threads;
        let follower = self.threads.entry(host_tid).or_insert_with(|| {
            let tid = FIRST_TID + threads.len() as u32;
            threads.push(Thread { pid: tid, tid, legs: vec![] });
            Follower { thread: threads.len() - 1, ..Follower::default() }
        });
        follower.thread
    }

    fn record(&mut self, kind: u32, pid: u32, tid: u32, payload: &[u8]) -> Result<()> {
        let (process, thread) = (self.thread(pid), self.thread(tid));
        self.run.threads[thread].pid = self.run.threads[process].tid;
        let (spawns, signal_returns): (&[u64], &[u64]) = match self.run.arch {
            Arch::X86_64 => (&[56, 57, 58], &[15]),
            Arch::I386 | Arch::Arm32 => (&[2, 120, 190], &[119, 173]),
            Arch::Arm64 => (&[220], &[139]),
        };
        match kind {
            format::START => self.amend_last_leg(thread, LegEnd::Exec),
            format::BLOCK => self.define(payload)?,
            format::STEPS => self.follow(tid, payload),
            format::SYSCALL => {
                let follower = self.threads.get_mut(&tid).expect("it was just added");
                follower.leaving_handler = signal_returns.contains(&number(payload));
                let blocks = std::mem::take(&mut follower.blocks);
                if !blocks.is_empty() {
                    self.run.threads[thread].legs.push(Leg { blocks, end: LegEnd::Syscall });
                }
            }
            format::SYSCALL_RESULT => {
                let result = number(&payload[8..]) as i32;
                if spawns.contains(&number(&payload[..8])) && result > 0 {
                    let child = self.thread(result as u32);
                    self.amend_last_leg(thread, LegEnd::Spawn(child));
                }
            }
            _ => bail!("unknown record {kind}"),
        }
        Ok(())
    }

    fn amend_last_leg(&mut self, thread: usize, end: LegEnd) {
        if let Some(leg) = self.run.threads[thread].legs.last_mut() {
            leg.end = end;
        }
    }

    fn define(&mut self, payload: &[u8]) -> Result<()> {
        let [id, start, offset, path_len] =
            [0..4, 4..12, 12..20, 20..24].map(|field| number(&payload[field]));
        let (path, mut code) = payload[24..].split_at(path_len as usize);
        let path = Path::new(str::from_utf8(path)?);
        let mappings = &mut self.run.mappings;
        let known = mappings.iter().position(|mapping| mapping.puts(path, offset, start));
        if known.is_none() {
            mappings.push(Mapping::around(path, offset, start)?);
        }
        let mapping = known.unwrap_or(mappings.len() - 1);
        let mut instructions = vec![];
        while let [len, rest @ ..] = code {
            instructions.push(&rest[..usize::from(*len)]);
            code = &rest[usize::from(*len)..];
        }
        self.blocks.resize(self.blocks.len().max(id as usize + 1), (0, false));
        let is_handler = mappings[mapping].has_handler_at(start);
        self.blocks[id as usize] = (self.run.blocks.len() as BlockId, is_handler);
        self.run.blocks.push(Block::new(self.run.arch, start, &instructions, Some(mapping)));
        Ok(())
    }

    fn follow(&mut self, tid: u32, steps: &[u8]) {
        let follower = self.threads.get_mut(&tid).expect("it was just added");
        let legs = &mut self.run.threads[follower.thread].legs;
        for step in steps.as_chunks().0 {
            let (id, is_handler) = self.blocks[u32::from_le_bytes(*step) as usize];
            let start = self.run.blocks[id as usize].start;
            match (is_handler, std::mem::take(&mut follower.leaving_handler)) {
                (true, false) if follower.blocks.is_empty() => follower.handlers.push(None),
                (true, false) => {
                    follower.handlers.push(Some(legs.len()));
                    // Where the signal came is known only once its handler has returned there.
                    let blocks = std::mem::take(&mut follower.blocks);
                    legs.push(Leg { blocks, end: LegEnd::Interrupted(0) });
                }
                (false, true) => {
                    if let Some(Some(leg)) = follower.handlers.pop() {
                        legs[leg].end = LegEnd::Interrupted(start);
                    }
                }
                _ => {}
            }
            if let Some(&previous) = follower.blocks.last() {
                let previous = &mut self.run.blocks[previous as usize];
                if previous.last() == start && previous.exit == Exit::Repeat {
                    continue;
                }
                // QEMU handles 32-bit Arm's private system calls without telling the plugin.
                if previous.exit == Exit::Far {
                    let blocks = std::mem::take(&mut follower.blocks);
                    legs.push(Leg { blocks, end: LegEnd::Syscall });
                }
                previous.learn(self.run.arch, start);
            }
            follower.blocks.push(id);
        }
    }

    fn finish(mut self) -> Result<Run> {
        for mut follower in self.threads.into_values() {
            if let Some(next) = follower.blocks.pop().filter(|_| !follower.blocks.is_empty()) {
                let end = LegEnd::Interrupted(self.run.blocks[next as usize].start);
                self.run.threads[follower.thread].legs.push(Leg { blocks: follower.blocks, end });
            }
        }
        for leg in self.run.threads.iter().flat_map(|thread| &thread.legs) {
            check(&self.run.blocks, leg)?;
        }
        Ok(self.run)
    }
}

/// Refuses a leg that the code could not have taken, as when QEMU leaves a block half way.
fn check(blocks: &[Block], leg: &Leg) -> Result<()> {
    let mut path = leg.blocks.iter().map(|&id| &blocks[id as usize]);
    let mut from = path.next().context("an empty leg")?;
    for to in path {
        ensure!(from.can_lead_to(to.start), "{from:x?} cannot lead to {:#x}", to.start);
        from = to;
    }
    let ends_well = match leg.end {
        LegEnd::Interrupted(next) => next != 0 && from.can_lead_to(next),
        _ => from.exit == Exit::Far,
    };
    ensure!(ends_well, "{from:x?} cannot end in {:x?}", leg.end);
    Ok(())
}
