//! Synthesizes the records that the kernel would have written for processes older than a session.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use runlag_perfdata::constants::{PERF_RECORD_MISC_KERNEL, PERF_RECORD_MISC_USER};
use runlag_perfdata::{Body, Comm, Mmap, SampleId, kind};
use runlag_symbols::{Inode, Kernel, Mapping, Process, build_id_of};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Records;
use crate::scope::{ids_in, threads_of};

#[derive(Default)]
pub struct Synthesizer {
    /// The processes whose mappings the records so far describe.
    known: FxHashSet<i32>,
    /// An inode names a file only while something maps it.
    build_ids: FxHashMap<Option<Inode>, Option<Vec<u8>>>,
}

impl Synthesizer {
    pub fn add_all(&mut self, out: &mut Records) {
        self.add(ids_in("/proc"), out);
    }

    pub fn add(&mut self, pids: impl IntoIterator<Item = u32>, out: &mut Records) {
        pids.into_iter().for_each(|pid| self.add_process(pid as i32, out));
        self.build_ids.clear();
    }

    /// Records for the processes that have trace in `records` and are not yet known. With
    /// `is_selective`, running on a CPU does not mean being traced.
    pub fn complete(&mut self, records: &Records, is_selective: bool) -> Records {
        let (mut out, mut wanted, mut forks, mut exits) = Default::default();
        let want = |wanted: &mut Vec<i32>, pid| {
            if !self.known.contains(&pid) && wanted.last() != Some(&pid) {
                wanted.push(pid);
            }
        };
        let mut execs = FxHashSet::default();
        for record in records.iter() {
            match record.kind {
                kind::SWITCH_CPU_WIDE if is_selective => {}
                kind::SWITCH_CPU_WIDE | kind::AUX | kind::ITRACE_START => {
                    want(&mut wanted, record.sample_id().ok().and_then(|id| id.pid).unwrap_or(0));
                }
                _ => match record.parse() {
                    Ok(Body::Fork(it)) if it.pid != it.ppid => Vec::push(&mut forks, it),
                    Ok(Body::Exit(it)) if it.pid == it.tid => Vec::push(&mut exits, it.pid),
                    Ok(Body::Comm(it)) if it.is_exec => drop(execs.insert(it.pid)),
                    _ => {}
                },
            }
        }
        forks.sort_by_key(|fork| fork.timestamp);
        for fork in forks {
            if wanted.contains(&fork.pid) {
                self.add_process(fork.ppid, &mut out);
            }
            // A child has its parent's mappings.
            if self.known.contains(&fork.ppid) {
                self.known.insert(fork.pid);
            } else {
                self.known.remove(&fork.pid);
            }
        }
        self.known.extend(execs);
        self.add(wanted.into_iter().map(|pid| pid as u32), &mut out);
        for pid in &exits {
            self.known.remove(pid);
        }
        out
    }

    fn add_process(&mut self, pid: i32, out: &mut Records) {
        if pid <= 0 || !self.known.insert(pid) {
            return;
        }
        let id = |tid| SampleId { pid: Some(pid), tid: Some(tid), ..SampleId::default() };
        for tid in threads_of(pid as u32) {
            let Ok(name) = fs::read(format!("/proc/{pid}/task/{tid}/comm")) else { continue };
            let name = name.strip_suffix(b"\n").unwrap_or(&name);
            out.push(
                &Body::Comm(Comm { pid, tid: tid as i32, name, is_exec: false }),
                &id(tid as i32),
            );
        }
        let Ok(process) = Process::read(pid as u32) else { return };
        for mapping @ Mapping { span, offset, inode, path, .. } in process.mappings() {
            let read = || build_id_of(&process.open(mapping)?);
            let map = Mmap {
                pid,
                tid: pid,
                address: span.start,
                length: span.end - span.start,
                file_offset: *offset,
                is_executable: true,
                cpu_mode: PERF_RECORD_MISC_USER,
                build_id: self.build_ids.entry(*inode).or_insert_with(read).clone(),
                path: if path.is_empty() { b"//anon" } else { path },
            };
            out.push(&Body::Mmap(map), &id(pid));
        }
    }

    /// The record that tells which kernel this is, and where it was loaded.
    pub fn add_kernel(out: &mut Records) {
        let lines =
            File::open("/proc/kallsyms").into_iter().flat_map(|it| BufReader::new(it).lines());
        let address = lines
            .map_while(Result::ok)
            .find_map(|line| u64::from_str_radix(line.strip_suffix(" T _stext")?, 16).ok());
        let address = address.unwrap_or(0);
        let map = Mmap {
            pid: -1,
            address,
            length: u64::MAX - address,
            file_offset: address,
            is_executable: true,
            cpu_mode: PERF_RECORD_MISC_KERNEL,
            build_id: Kernel::running_build_id(),
            path: b"[kernel.kallsyms]_stext",
            ..Mmap::default()
        };
        out.push(&Body::Mmap(map), &SampleId::default());
    }
}
