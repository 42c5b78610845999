//! What live decoding needs: to report chosen functions' calls, and to forget the past.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use super::Sideband;
use super::layout::Layout;
use crate::image::Entry;
use crate::{Extent, Function, Image};

/// Takes an image, and the offset at which a function starts in it.
pub(super) type Watch = Box<dyn Fn(&Image, u64) -> bool + Send + Sync>;

impl Sideband {
    pub(crate) fn empty() -> &'static Self {
        static EMPTY: LazyLock<Sideband> = LazyLock::new(Sideband::default);
        &EMPTY
    }

    /// Has each call of the chosen functions reach the sink, whatever the detail, unless it takes
    /// less than `shortest`. `choose` is asked once for each function, so call this before decoding.
    pub fn watch(
        &mut self,
        shortest: u64,
        choose: impl Fn(&Image, u64) -> bool + Send + Sync + 'static,
    ) {
        self.watch = Some(Box::new(choose));
        self.shortest_watched = shortest;
    }

    pub(crate) fn number(&self, entry: Entry, extent: Option<&Extent>) -> Function {
        let watch = self.watch.as_ref().zip(entry.0);
        let is_watched = || watch.is_some_and(|(choose, image)| choose(self.image(image), entry.1));
        self.functions.number(entry, extent, || is_watched().then_some(self.shortest_watched))
    }

    /// The threads that were on `cpu` during `span`, each with the time from which it was.
    pub fn threads_on(
        &self,
        cpu: u32,
        span: RangeInclusive<u64>,
    ) -> impl Iterator<Item = (u32, u64)> {
        let (switches, (from, to)) = (self.switches(cpu), span.into_inner());
        let first = switches.partition_point(|switch| switch.earliest <= from).saturating_sub(1);
        let during = switches[first..].iter().take_while(move |switch| switch.earliest <= to);
        during.map(move |switch| (switch.thread.tid, switch.earliest.max(from)))
    }

    /// Whether only the process `pid` was on `cpu` during `span`.
    pub fn ran_alone(&self, pid: u32, cpu: u32, span: RangeInclusive<u64>) -> bool {
        let is_own = |(tid, time)| self.thread(tid, time).is_some_and(|it| it.pid == pid);
        let mut threads = self.threads_on(cpu, span.clone());
        !span.is_empty() && threads.next().is_some_and(is_own) && threads.all(is_own)
    }

    /// Drops what only trace from before `time` could ask for.
    pub fn forget_before(&mut self, time: u64) {
        self.tasks.forget_before(time);
    }

    /// Drops a thread that has exited.
    pub fn forget_thread(&mut self, tid: u32) {
        self.tasks.remove(tid);
    }

    /// Drops a process's mappings. Its layouts' numbers stay taken, as walkers remember them.
    pub fn forget_process(&mut self, pid: u32) {
        for (_, index) in self.processes.remove(&pid).unwrap_or_default() {
            self.layouts[index as usize] = Layout::default();
        }
    }

    /// Drops all threads and processes. Images stay, and so what walkers have cached stays good.
    pub fn forget_tasks(&mut self) {
        self.tasks.clear();
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            self.forget_process(pid);
        }
    }

    /// The number of programs that have ever been started.
    pub fn programs(&self) -> usize {
        self.layouts.len()
    }
}
