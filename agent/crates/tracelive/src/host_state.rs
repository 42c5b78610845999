//! Keeps the sideband up to date, and no larger than the host is.

use runlag_decode::{ImageId, Sideband};
use runlag_perfdata::{Body, Feature, Header, Task, kind};
use runlag_pmu::Records;
use runlag_symbols::Finder;
use runlag_text::escape;
use runlag_tracefile::{Images, SidebandQueue, place};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::files::{Files, Key};

/// Trace is never as late as this.
const HISTORY_NS: u64 = 1_000_000_000;
/// Programs and changes of the kernel's code each leave a little behind.
const MAX_ENTRIES: usize = 1 << 18;

pub(crate) struct HostState {
    pub sideband: Sideband,
    pub files: Files,
    queue: SidebandQueue,
    /// The kernel's images and the vDSO.
    system: Images,
    ids: FxHashMap<Key, ImageId>,
    parents: FxHashMap<u32, u32>,
    /// The threads that have exited, and when.
    exits: FxHashMap<u32, Task>,
    text_pokes: usize,
    pruned_at: u64,
}

impl HostState {
    pub fn new(files: Files) -> Self {
        let mut header = Header::default();
        header.set_string(Feature::OSRELEASE, rustix::system::uname().release().to_bytes());
        let system = Images::new(&header, None, &runlag_tracefile::Options::new(Finder::new(None)));
        let (sideband, queue, ids, parents, exits) = Default::default();
        Self { sideband, files, queue, system, ids, parents, exits, text_pokes: 0, pruned_at: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.files.is_full()
            || self.sideband.programs() + self.text_pokes + self.ids.len() > MAX_ENTRIES
    }

    /// Returns the number of records that the kernel says it has dropped.
    pub fn add(&mut self, records: &Records) -> u64 {
        let mut lost = 0;
        for record in records.iter().filter(|record| record.kind != kind::AUX) {
            let (Ok(body), Ok(id)) = (record.parse(), record.sample_id()) else { continue };
            match &body {
                Body::Lost { count, .. } => lost += count,
                Body::Exit(task) => drop(self.exits.insert(task.tid as u32, task.clone())),
                Body::Fork(task) => {
                    self.exits.remove(&(task.tid as u32));
                    if task.pid != task.ppid {
                        self.parents.insert(task.pid as u32, task.ppid as u32);
                    }
                }
                Body::TextPoke { .. } => self.text_pokes += 1,
                _ => {}
            }
            // Only samples can fail, and there are none.
            let _ = self.queue.add(&record, body, &id);
        }
        lost
    }

    pub fn apply_until(&mut self, until: u64) {
        let Self { files, system, ids, parents, .. } = self;
        self.queue.apply_until(until, &mut self.sideband, |sideband, time, pid, map| {
            let Some(pid) = pid.filter(|_| map.path != b"[vdso]") else {
                return system.map(sideband, time, pid, map);
            };
            let key = files.find(&map, pid, parents.get(&pid).copied());
            let add = |key: &Key| sideband.add_image(files.image(key, &map.path));
            let image = *ids.entry(key).or_insert_with_key(add);
            sideband.map(Some(pid), time, place(&map, image));
        });
    }

    /// The images of files named as `path` is. A container has the file in another folder.
    pub fn images_named(&self, path: &str) -> Vec<ImageId> {
        let name = escape(path.rsplit('/').next().unwrap_or(path).as_bytes());
        let is_it =
            |id: &ImageId| self.sideband.image(*id).name().rsplit('/').next() == Some(&name);
        self.ids.values().copied().filter(is_it).collect()
    }

    /// Call it once the kernel's mapping has been settled.
    pub fn map_kernel(&mut self) {
        self.system.map_rest_of_kernel(&mut self.sideband);
        if let Some(address) = self.system.kernel().get().address_of(b"__switch_to") {
            self.sideband.set_switch_address(address);
        }
    }

    /// Now and then gives the threads that have been gone for a while, to be [forgotten](Self::forget).
    pub fn exited(&mut self, now: u64) -> Option<FxHashSet<u32>> {
        if now <= self.pruned_at + HISTORY_NS {
            return None;
        }
        self.pruned_at = now;
        let gone = self.exits.iter().filter(|(_, exit)| exit.timestamp + HISTORY_NS < now);
        Some(gone.map(|(tid, _)| *tid).collect())
    }

    pub fn forget(&mut self, exited: &FxHashSet<u32>, now: u64) {
        for Task { pid, tid, .. } in exited.iter().filter_map(|tid| self.exits.remove(tid)) {
            self.sideband.forget_thread(tid as u32);
            // The first thread need not be the last to go.
            let threads = std::fs::read_dir(format!("/proc/{pid}/task"));
            if threads.is_err() || pid == tid && threads.is_ok_and(|threads| threads.count() <= 1) {
                self.sideband.forget_process(pid as u32);
                self.parents.remove(&(pid as u32));
            }
        }
        self.sideband.forget_before(now.saturating_sub(HISTORY_NS));
    }

    /// Between two sessions, no records of tasks arrive.
    pub fn forget_tasks(&mut self) {
        self.sideband.forget_tasks();
        (self.queue, self.parents, self.exits) = Default::default();
    }
}
