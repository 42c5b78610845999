//! Packets as text, for `dump` and the log.

use std::fmt;

use super::packet::{Fault, Ip, Packet, Parser};
use super::sync::find_sync;

/// A packet, with the address against which its own is compressed.
pub(super) struct Described(pub Packet, pub u64);

impl fmt::Display for Described {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        use Packet::*;
        let address = |f: &mut fmt::Formatter, name: &str, ip: Ip| match ip.expand(self.1) {
            Some(address) => write!(f, "{name} {address:#x}"),
            None => write!(f, "{name} suppressed"),
        };
        match self.0 {
            Pad => f.write_str("PAD"),
            Tnt(bits) => {
                let mut text = [0; 64];
                let text = &mut text[..bits.ilog2() as usize];
                for (index, letter) in text.iter_mut().rev().enumerate() {
                    *letter = if bits >> index & 1 == 1 { b'T' } else { b'N' };
                }
                f.write_str("TNT ")?;
                f.write_str(str::from_utf8(text).unwrap_or_default())
            }
            Tip(ip) => address(f, "TIP", ip),
            TipPge(ip) => address(f, "TIP.PGE", ip),
            TipPgd(ip) => address(f, "TIP.PGD", ip),
            Fup(ip) => address(f, "FUP", ip),
            ModeExec { bits, interrupts } => {
                write!(f, "MODE.Exec {bits}-bit if={}", u8::from(interrupts))
            }
            ModeTsx { is_abort: true, .. } => f.write_str("MODE.TSX abort"),
            ModeTsx { in_transaction, .. } => write!(f, "MODE.TSX in={}", u8::from(in_transaction)),
            Pip { cr3, is_guest } => write!(f, "PIP {cr3:#x} guest={}", u8::from(is_guest)),
            Vmcs(base) => write!(f, "VMCS {base:#x}"),
            Psb => f.write_str("PSB"),
            PsbEnd => f.write_str("PSBEND"),
            Ovf => f.write_str("OVF"),
            TraceStop => f.write_str("TraceStop"),
            Tsc(ticks) => write!(f, "TSC {ticks:#x}"),
            Tma { crystal, fast } => write!(f, "TMA ctc={crystal:#x} fc={fast:#x}"),
            Mtc(ticks) => write!(f, "MTC {ticks:#x}"),
            Cyc(cycles) => write!(f, "CYC {cycles:#x}"),
            Cbr(ratio) => write!(f, "CBR {ratio:#x}"),
            Mnt(payload) => write!(f, "MNT {payload:#x}"),
            Ptw { payload, has_fup } => write!(f, "PTW {payload:#x} ip={}", u8::from(has_fup)),
            ExStop { has_fup } => write!(f, "EXSTOP ip={}", u8::from(has_fup)),
            Mwait { hints, extensions } => write!(f, "MWAIT hints={hints:#x} ext={extensions:#x}"),
            Pwre(payload) => write!(f, "PWRE {payload:#x}"),
            Pwrx(payload) => write!(f, "PWRX {payload:#x}"),
            Bbp { kind, item_len } => write!(f, "BBP type={kind:#x} size={item_len}"),
            Bip { id, value } => write!(f, "BIP id={id:#x} {value:#x}"),
            Bep { has_fup } => write!(f, "BEP ip={}", u8::from(has_fup)),
            Cfe { kind, vector, has_fup } => {
                write!(f, "CFE type={kind:#x} vector={vector:#x} ip={}", u8::from(has_fup))
            }
            Evd { kind, payload } => write!(f, "EVD type={kind:#x} {payload:#x}"),
            Trig { has_fup, triggers } => write!(f, "TRIG {triggers:#x} ip={}", u8::from(has_fup)),
        }
    }
}

/// Calls `line` for each packet from the first sync point on. `bytes` are at `offset` in a stream.
pub(super) fn dump(bytes: &[u8], offset: u64, line: &mut dyn FnMut(u64, fmt::Arguments)) {
    let Some(mut at) = find_sync(bytes) else { return };
    let (mut parser, mut last_ip) = (Parser::default(), 0);
    while at < bytes.len() {
        let offset = offset + at as u64;
        match parser.parse(&bytes[at..]) {
            Ok((packet, len)) => {
                line(offset, format_args!("{}", Described(packet, last_ip)));
                last_ip = match packet {
                    Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                        ip.expand(last_ip).unwrap_or(last_ip)
                    }
                    Packet::Psb => 0,
                    _ => last_ip,
                };
                at += len;
            }
            Err(fault) => {
                let rest = &bytes[at + 1..];
                let skipped = 1 + find_sync(rest).unwrap_or(rest.len());
                let why = if fault == Fault::Invalid { "BAD" } else { "CUT" };
                line(offset, format_args!("{why} {:#04x}, {skipped} bytes skipped", bytes[at]));
                (parser, at) = (Parser::default(), at + skipped);
            }
        }
    }
}
