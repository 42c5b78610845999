//! From the context that a unit traces to a thread and its memory.

use crate::{Sideband, Thread};

/// Which of the traced ids is the thread's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ThreadIds {
    #[default]
    None,
    ContextId,
    /// A 32-bit kernel keeps the address space number in the low byte. An id that is a known
    /// thread's as it stands is taken so, as perf takes it.
    ContextIdAboveAsid,
    /// A kernel at EL2 writes CONTEXTIDR_EL2, which is traced as the VMID.
    Vmid,
}

/// The exception levels and security states that have memory of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Regime {
    Secure1,
    NonSecure1,
    Realm1,
    Secure2,
    NonSecure2,
    Realm2,
    Monitor,
    Root,
}

pub const REGIMES: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub ids: ThreadIds,
    /// For each regime, the made-up process that has its memory, where that differs between them.
    pub processes: Option<[u32; REGIMES]>,
}

/// What a packet says of who runs. An id that is left out has not changed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    pub context_id: Option<u32>,
    pub vmid: Option<u32>,
    pub regime: Option<Regime>,
}

impl Identity {
    /// `None` if the report leaves `current` as it is.
    pub(super) fn thread(
        &self,
        report: Report,
        current: Option<Thread>,
        sideband: &Sideband,
        time: impl FnOnce() -> u64,
    ) -> Option<Thread> {
        let tid = match self.ids {
            ThreadIds::None => None,
            ThreadIds::ContextId => report.context_id,
            ThreadIds::ContextIdAboveAsid => report
                .context_id
                .map(|id| if sideband.thread(id, u64::MAX).is_some() { id } else { id >> 8 }),
            ThreadIds::Vmid => report.vmid,
        };
        let Some(processes) = self.processes else {
            let tid = tid.filter(|&tid| current.is_none_or(|current| current.tid != tid))?;
            return sideband.thread(tid, time()).or(Some(Thread { pid: tid, tid }));
        };
        let pid = report.regime.map(|regime| processes[regime as usize]);
        let pid = pid.or(current.map(|current| current.pid))?;
        let tid = tid.or(current.map(|current| current.tid)).unwrap_or(0);
        Some(Thread { pid, tid }).filter(|&thread| Some(thread) != current)
    }
}
