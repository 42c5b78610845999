//! Format files for the scheduler's tracepoints, as the kernel lays them out.

use std::fmt::Write;

/// The letter of each bit of `prev_state`, since Linux 4.14.
pub(crate) const STATE_LETTERS: &[u8] = b"SDTtXZPI";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tracepoint {
    Switch,
    Waking,
    Wakeup,
    WakeupNew,
    Migration,
}

/// What differs between kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Abi {
    /// The size of the fields that all tracepoints begin with.
    pub common: usize,
    pub long: usize,
    /// Whether a migration's `comm` is a `__data_loc`.
    pub has_dynamic_names: bool,
}

impl Abi {
    pub const USUAL: Self = Self { common: 8, long: 8, has_dynamic_names: false };
}

impl Tracepoint {
    pub fn name(self) -> &'static str {
        match self {
            Self::Switch => "sched_switch",
            Self::Waking => "sched_waking",
            Self::Wakeup => "sched_wakeup",
            Self::WakeupNew => "sched_wakeup_new",
            Self::Migration => "sched_migrate_task",
        }
    }

    pub fn format(self, id: u64, abi: Abi) -> String {
        let mut text = format!("name: {}\nID: {id}\nformat:\n", self.name());
        let mut list = |mut offset: usize, fields: &[(&str, usize)]| {
            for &(declaration, size) in fields {
                offset = offset.next_multiple_of(if size == 16 { 1 } else { size });
                let signed = u8::from(!declaration.contains("char") && size > 2);
                let place = format!("offset:{offset};\tsize:{size};\tsigned:{signed};");
                let _ = writeln!(text, "\tfield:{declaration};\t{place}");
                offset += size;
            }
            text.push('\n');
        };
        list(0, COMMON);
        let name = ("char comm[16]", 16);
        let (tid, prio) = (("pid_t pid", 4), ("int prio", 4));
        let print = match self {
            Self::Switch => {
                let prev =
                    [("char prev_comm[16]", 16), ("pid_t prev_pid", 4), ("int prev_prio", 4)];
                let next =
                    [("char next_comm[16]", 16), ("pid_t next_pid", 4), ("int next_prio", 4)];
                list(abi.common, &[&prev[..], &[("long prev_state", abi.long)], &next].concat());
                switch_print()
            }
            Self::Migration => {
                let name = if abi.has_dynamic_names { ("__data_loc char[] comm", 4) } else { name };
                list(abi.common, &[name, tid, prio, ("int orig_cpu", 4), ("int dest_cpu", 4)]);
                print(&["comm=%s", "pid=%d", "prio=%d", "orig_cpu=%d", "dest_cpu=%d"])
            }
            _ => {
                list(abi.common, &[name, tid, prio, ("int target_cpu", 4)]);
                print(&["comm=%s", "pid=%d", "prio=%d", "target_cpu=%03d"])
            }
        };
        format!("{text}print fmt: {print}\n")
    }
}

const COMMON: &[(&str, usize)] = &[
    ("unsigned short common_type", 2),
    ("unsigned char common_flags", 1),
    ("unsigned char common_preempt_count", 1),
    ("int common_pid", 4),
];

fn print(parts: &[&str]) -> String {
    let names = parts.iter().filter_map(|part| Some(part.split_once('=')?.0));
    let arguments: String = names.map(|name| format!(", REC->{name}")).collect();
    format!("\"{}\"{arguments}", parts.join(" "))
}

fn switch_print() -> String {
    let pairs = STATE_LETTERS.iter().enumerate();
    let pairs: String =
        pairs.map(|(bit, &c)| format!(", {{ {:#x}, \"{}\" }}", 1 << bit, char::from(c))).collect();
    let state = format!("REC->prev_state ? __print_flags(REC->prev_state, \"|\"{pairs}) : \"R\"");
    let prev = ["prev_comm=%s", "prev_pid=%d", "prev_prio=%d", "prev_state=%s"];
    let next = ["next_comm=%s", "next_pid=%d", "next_prio=%d"];
    print(&[prev.as_slice(), &next].concat())
        .replace(" next_comm=", " ==> next_comm=")
        .replace("REC->prev_state", &state)
}
