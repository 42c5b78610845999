//! What earlier packets leave for later ones to rely on.

use super::packet::{Ip, Packet};
use crate::{Isa, Mode};

/// What the next FUP belongs to, or what the last one waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Binding {
    /// A FUP starts an interrupt.
    #[default]
    None,
    /// A FUP only says where some event happened.
    Event,
    Transaction {
        begins: bool,
    },
    Abort,
    /// A FUP says where tracing carries on after an overflow.
    Overflow,
    /// Between PSB and PSBEND.
    Sync,
    /// A FUP has come, and the next TIP gives the target.
    Target {
        is_abort: bool,
    },
}

#[derive(Debug, Default)]
pub(super) struct Flow {
    pub last_ip: u64,
    pub mode: Mode,
    pub binding: Binding,
    /// Whether the CPU is making branch packets.
    pub is_enabled: bool,
    pub is_guest: bool,
    /// The address in the PSB+ that is being read.
    pub sync_ip: Option<u64>,
    /// Where the flow starts, unless a TIP.PGE shows that tracing was off after all.
    pub resume_at: Option<(u64, Mode)>,
    /// Decisions that follow an indirect branch whose TIP the CPU has deferred, and their number.
    pub deferred: (u64, u32),
    /// Since the last PSB, code outside a filter has run, and so may have returned unseen.
    pub has_left_filter: bool,
    /// Where an interrupt last turned tracing off. To carry on there is no return.
    pub interrupted_at: Option<u64>,
    /// A PTW's payload, until its FUP comes.
    pub ptwrite_payload: Option<u64>,
    /// Whether a PIP has come since tracing was last turned on, or since the last PSB+.
    pub has_changed_cr3: bool,
    /// The walker's count of instructions when a PSB+, an overflow or a TIP.PGE last started the flow.
    pub started_at: Option<u64>,
}

pub(super) fn is_kernel(address: u64) -> bool {
    address >> 63 == 1
}

impl Flow {
    pub fn address(&mut self, ip: Ip) -> Option<u64> {
        self.last_ip = ip.expand(self.last_ip)?;
        Some(self.last_ip)
    }

    /// Takes note of a packet that moves nothing by itself.
    pub fn note(&mut self, packet: Packet) {
        use Packet::*;
        let binding = match packet {
            Psb => {
                (self.last_ip, self.sync_ip, self.binding) = (0, None, Binding::Sync);
                (self.has_left_filter, self.interrupted_at) = (false, None);
                return;
            }
            Pip { is_guest, .. } => return self.is_guest = is_guest,
            TraceStop => return self.is_enabled = false,
            ModeExec { bits: 16, .. } => self.set_isa(Isa::X86_16),
            ModeExec { bits: 32, .. } => self.set_isa(Isa::X86_32),
            ModeExec { .. } => self.set_isa(Isa::X86_64),
            ModeTsx { is_abort: true, .. } => Binding::Abort,
            ModeTsx { in_transaction, .. } => Binding::Transaction { begins: in_transaction },
            Ptw { has_fup: true, .. } | ExStop { has_fup: true } | Bep { has_fup: true } => {
                Binding::Event
            }
            Cfe { has_fup: true, .. } | Trig { has_fup: true, .. } => Binding::Event,
            _ => return,
        };
        if !matches!(self.binding, Binding::Sync | Binding::Overflow | Binding::Target { .. }) {
            self.binding = binding;
        }
    }

    /// With event trace, a change of the interrupt flag is a MODE.Exec with a FUP of its own.
    fn set_isa(&mut self, isa: Isa) -> Binding {
        self.mode.isa = isa;
        if self.binding == Binding::None { Binding::Event } else { self.binding }
    }
}
