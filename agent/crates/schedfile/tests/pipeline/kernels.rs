//! Files as other kernels, machines and perf versions write them, built byte by byte.

use runlag_sched::{Kind, State, Task};

use crate::read;

#[derive(Clone, Copy, Debug)]
struct Machine {
    is_big_endian: bool,
    long: usize,
    /// RHEL 9 and older PREEMPT_RT kernels have a further common field.
    extra_field: usize,
    attr_size: usize,
}

impl Machine {
    /// Each pair is a value and its size.
    fn pack(&self, fields: &[(u64, usize)]) -> Vec<u8> {
        let field = |&(value, size): &(u64, usize)| match self.is_big_endian {
            true => value.to_be_bytes()[8 - size..].to_vec(),
            false => value.to_le_bytes()[..size].to_vec(),
        };
        fields.iter().flat_map(field).collect()
    }

    fn record(&self, kind: u64, body: &[u8]) -> Vec<u8> {
        [&self.pack(&[(kind, 4), (0, 2), (body.len() as u64 + 8, 2)]), body].concat()
    }

    /// The format of sched_switch, and one event's raw data.
    fn switch(&self) -> (String, Vec<u8>) {
        let int = |value| self.pack(&[(value, 4)]);
        let fields = [
            ("int common_type_and_flags", int(0)),
            ("int common_pid", int(4242)),
            ("int common_preempt_lazy_count", vec![0; self.extra_field]),
            ("char prev_comm[TASK_COMM_LEN]", b"worker\0leftovers".to_vec()),
            ("pid_t prev_pid", int(4242)),
            ("int prev_prio", int(u32::MAX.into())),
            ("long prev_state", self.pack(&[(2, self.long)])),
            ("char next_comm[TASK_COMM_LEN]", b"fifteen-letters\0".to_vec()),
            ("pid_t next_pid", int(77)),
            ("int next_prio", int(139)),
        ];
        let (mut format, mut raw) = (String::from("name: sched_switch\nID: 9\nformat:\n"), vec![]);
        for (declaration, bytes) in fields {
            raw.resize(raw.len().next_multiple_of(if bytes.len() == 8 { 8 } else { 4 }), 0);
            let (offset, size) = (raw.len(), bytes.len());
            format += &format!("\tfield:{declaration};\toffset:{offset};\tsize:{size};\n");
            raw.extend(bytes);
        }
        raw.resize((raw.len() + 4).next_multiple_of(8) - 4, 0);
        (format + r#"print fmt: "", __print_flags(REC->prev_state, "|", {1, "S"}, {2, "D"})"#, raw)
    }

    /// The pipe format, with a group's counters in each sample.
    fn recording(&self, has_formats: bool) -> Vec<u8> {
        let (format, raw) = self.switch();
        let (tid, time, read, cpu, raw_data) = (1 << 1, 1 << 2, 1 << 4, 1 << 7, 1 << 10);
        let (group, id, lost) = (1 << 3, 1 << 2, 1 << 4);
        let mut attr = self.pack(&[(2, 4), (self.attr_size as u64, 4), (9, 8), (1, 8)]);
        attr.extend(self.pack(&[(tid | time | read | cpu | raw_data, 8), (group | id | lost, 8)]));
        attr.resize(self.attr_size, 0);

        let mut tracing = b"\x17\x08\x44tracing0.6\0......header_page\0".to_vec();
        tracing.extend([&[0; 8][..], b"header_event\0", &[0; 8]].concat());
        tracing.extend([&self.pack(&[(0, 4), (1, 4)])[..], b"sched\0"].concat());
        tracing.extend([self.pack(&[(1, 4), (format.len() as u64, 8)]), format.into()].concat());
        let announcement = self.record(66, &self.pack(&[(tracing.len() as u64, 4), (0, 4)]));

        let mut sample = self.pack(&[(4000, 4), (4242, 4), (123_456, 8), (5, 4), (0, 4), (2, 8)]);
        sample.extend([vec![0; 2 * 24], self.pack(&[(raw.len() as u64, 4)]), raw].concat());
        let magic = self.pack(&[(u64::from_le_bytes(*b"PERFILE2"), 8), (16, 8)]);
        let formats = if has_formats { [announcement, tracing].concat() } else { Vec::new() };
        [magic, self.record(64, &attr), formats, self.record(9, &sample)].concat()
    }
}

#[test]
fn fields_are_found_on_every_kind_of_machine_with_or_without_formats() {
    for variant in 0..48 {
        let machine = Machine {
            is_big_endian: variant & 1 != 0,
            long: [4, 8][variant >> 1 & 1],
            extra_field: [0, 1][variant >> 2 & 1],
            attr_size: [64, 136, 208][variant >> 4],
        };
        let (events, end) = read(&machine.recording(variant & 8 != 0));
        assert!(end.is_ok(), "{machine:?}: {end:?}");
        let [event] = events[..] else { panic!("{machine:?}: {events:?}") };
        let Kind::Switch(switch) = event.kind else { panic!("{event:?}") };
        assert_eq!((event.time, event.cpu, switch.state), (123_456, 5, State::UNINTERRUPTIBLE));
        assert_eq!(switch.prev, Task::new(4242, Some(4000), b"worker"));
        assert_eq!(switch.next, Task::new(77, None, b"fifteen-letters"));
        assert_eq!((switch.prev_prio, switch.next_prio), (Some(-1), Some(139)));
    }
}
