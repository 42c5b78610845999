//! Time, and the thread and address space that depend on it.

use super::{Detail, Walker};
use crate::event::Event;
use crate::sideband::Switch;
use crate::{Clock, Source, Thread};

#[derive(Default)]
pub(super) struct ThreadTracker<'a> {
    thread: Option<Thread>,
    /// The arrivals on the stream's CPU.
    switches: &'a [Switch],
    /// How many of them have happened, once the walker follows them.
    arrived: Option<usize>,
    /// The last of those is known only from the time, so the trace may have yet to show it.
    is_presumed: bool,
    /// Whether trace time can be compared with the sideband's.
    has_kernel_time: bool,
    /// Whether the address space has been looked up in this piece.
    has_space: bool,
    /// If not, the CPU is traced only while chosen threads are on it.
    has_every_switch: bool,
    /// Stands in for trace time where that is not the kernel's.
    sideband_time: Option<u64>,
    pub switch_address: Option<u64>,
}

impl ThreadTracker<'_> {
    /// When the thread that the walker follows came to the CPU.
    pub fn arrived_at(&self) -> Option<u64> {
        Some(self.switches.get(self.arrived?.checked_sub(1)?)?.earliest)
    }

    /// The same among a newer list of the CPU's `switches`.
    pub fn attach(self, switches: &[Switch], arrived_at: Option<u64>) -> ThreadTracker<'_> {
        let find = |time| switches.partition_point(|switch| switch.earliest <= time).max(1);
        let Self {
            thread,
            is_presumed,
            has_kernel_time,
            has_space,
            has_every_switch,
            sideband_time,
            switch_address,
            ..
        } = self;
        let arrived = arrived_at.map(find);
        ThreadTracker {
            thread,
            switches,
            arrived,
            is_presumed,
            has_kernel_time,
            has_space,
            has_every_switch,
            sideband_time,
            switch_address,
        }
    }

    /// When the next thread is on the CPU, whether or not the trace has shown the switch.
    fn next_switch(&self) -> u64 {
        match self.arrived.and_then(|arrived| self.switches.get(arrived..)) {
            Some([next, after @ ..]) if self.switch_address.is_some() || !self.has_every_switch => {
                next.latest.min(after.first().map_or(u64::MAX, |after| after.earliest))
            }
            Some([next, ..]) => next.earliest,
            _ => u64::MAX,
        }
    }
}

impl Walker<'_> {
    pub(super) fn enter_source(&mut self, source: &Source) {
        let cpu = source.cpu.filter(|_| source.thread.is_none());
        self.tracker = ThreadTracker {
            thread: source.thread,
            switches: cpu.map_or(&[], |cpu| self.sideband.switches(cpu)),
            arrived: None,
            is_presumed: false,
            has_kernel_time: source.clock == Clock::Kernel,
            has_space: false,
            has_every_switch: self.sideband.has_every_switch,
            sideband_time: None,
            switch_address: self.sideband.switch_address(),
        };
        self.deadline = 0;
    }

    /// Where trace time is not the kernel's, says when on the kernel's clock the trace was made.
    pub fn set_sideband_time(&mut self, time: u64) {
        self.tracker.sideband_time = Some(time);
        self.refresh_space();
    }

    fn sideband_time(&self) -> Option<u64> {
        if self.tracker.has_kernel_time { Some(self.due) } else { self.tracker.sideband_time }
    }

    pub fn time(&self) -> u64 {
        self.time
    }

    /// Times that would go backwards are ignored.
    #[inline]
    pub fn set_time(&mut self, time: u64) {
        self.set_time_of_next_decision(time);
        self.catch_up();
    }

    /// Like [`set_time`](Self::set_time), but direct jumps and calls on the way to the next branch
    /// that the trace decides keep the old time.
    #[inline(always)]
    pub fn set_time_of_next_decision(&mut self, time: u64) {
        self.due = self.due.max(time);
        if self.due >= self.deadline {
            self.pass_deadline();
        }
    }

    #[inline(always)]
    pub(crate) fn catch_up(&mut self) {
        if self.detail > Detail::Profile && self.time != self.due {
            self.emit_progress();
        }
        self.time = self.due;
    }

    #[cold]
    fn pass_deadline(&mut self) {
        self.commit();
        // No switch happens in user code, whatever the clocks say.
        let is_in_kernel = self.is_following() && self.blocks.get(self.at).range.start >> 63 == 1;
        if is_in_kernel && self.due >= self.tracker.next_switch() {
            self.catch_up();
            self.follow_cpu();
        } else {
            self.refresh_space();
        }
    }

    pub fn thread(&self) -> Option<Thread> {
        self.tracker.thread
    }

    /// The trace itself says which thread runs.
    pub fn set_thread(&mut self, thread: Thread) {
        self.tracker.arrived = None;
        self.change_thread(thread);
    }

    /// Takes the thread from the CPU's switch records, now and as time passes.
    pub fn follow_cpu(&mut self) {
        let tracker = &self.tracker;
        let time = self.sideband_time().unwrap_or(0);
        let arrived = tracker.switches.partition_point(|switch| switch.earliest <= time);
        self.arrive(arrived.max(1));
        self.tracker.is_presumed = true;
    }

    /// The kernel is changing stacks, so the next record's thread runs from here.
    pub(super) fn pass_switch(&mut self) {
        let ThreadTracker { switches, arrived: Some(arrived), .. } = self.tracker else { return };
        // A flow that began between a switch's two records has already counted that switch.
        let until = switches.get(arrived).map_or(u64::MAX, |next| next.earliest);
        let until = switches.get(arrived - 1).map_or(0, |last| last.latest.min(until));
        let is_counted = std::mem::take(&mut self.tracker.is_presumed)
            && self.sideband_time().is_some_and(|now| now < until);
        if !is_counted {
            self.arrive((arrived + 1).min(switches.len()));
        }
    }

    fn arrive(&mut self, arrived: usize) {
        if let Some(switch) = self.tracker.switches.get(arrived - 1) {
            self.tracker.arrived = Some(arrived);
            self.change_thread(switch.thread);
        }
    }

    fn change_thread(&mut self, thread: Thread) {
        if self.tracker.thread.replace(thread) != Some(thread) {
            self.emit(Event::Thread(Some(thread)));
            if self.is_lost && !self.is_tolerant {
                self.returns.clear();
            }
        }
        self.refresh_space();
    }

    pub(super) fn refresh_space(&mut self) {
        let tracker = &self.tracker;
        // Without a common clock, a process's last program is the best guess.
        let time = self.sideband_time().unwrap_or(u64::MAX);
        let (space, until) = self.sideband.space(tracker.thread.map(|it| it.pid), time);
        self.deadline =
            if tracker.has_kernel_time { until.min(tracker.next_switch()) } else { u64::MAX };
        if std::mem::replace(&mut self.tracker.has_space, true) && space == self.blocks.space() {
            return;
        }
        self.emit(Event::Space(space));
        self.blocks.set_space(space);
        let here = self.is_following().then_some(&mut self.at);
        for node in self.returns.entries().chain(here) {
            let range = self.blocks.get(*node).range;
            *node = self.blocks.find(range.start, range.mode);
        }
    }
}
