//! A plugin for QEMU's user mode that logs each block's code once and its id at every execution.
#![allow(unsafe_code)]

mod format;

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::{env, process, ptr, slice};

/// One of QEMU's blocks or instructions, valid during the callback that gave it.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(*mut c_void);

unsafe extern "C" {
    safe fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, call: extern "C" fn(u64, Handle));
    safe fn qemu_plugin_register_vcpu_tb_exec_cb(
        block: Handle,
        call: extern "C" fn(c_uint, usize),
        flags: c_int,
        argument: usize,
    );
    safe fn qemu_plugin_register_vcpu_syscall_cb(id: u64, call: extern "C" fn(u64, c_uint, i64));
    safe fn qemu_plugin_register_vcpu_syscall_ret_cb(
        id: u64,
        call: extern "C" fn(u64, c_uint, i64, i64),
    );
    safe fn qemu_plugin_tb_n_insns(block: Handle) -> usize;
    safe fn qemu_plugin_tb_vaddr(block: Handle) -> u64;
    safe fn qemu_plugin_tb_get_insn(block: Handle, index: usize) -> Handle;
    safe fn qemu_plugin_insn_size(instruction: Handle) -> usize;
    safe fn qemu_plugin_insn_data(instruction: Handle) -> *const u8;
    safe fn qemu_plugin_insn_vaddr(instruction: Handle) -> u64;
    safe fn qemu_plugin_insn_haddr(instruction: Handle) -> u64;
    safe fn gettid() -> u32;
    safe fn raise(signal: c_int) -> c_int;
    safe fn _exit(status: c_int) -> !;
    fn mmap(at: *mut u8, len: usize, prot: c_int, flags: c_int, fd: c_int, offset: i64) -> *mut u8;
}

#[unsafe(export_name = "qemu_plugin_version")]
pub static API_VERSION: c_int = 1;

const STEP_BYTES_PER_RECORD: usize = 1 << 18;
/// A workload makes this system call to get SIGALRM after so many blocks. A timer would interrupt
/// each run at another place.
const ALARM_SYSCALL: i64 = 2000;
const ALARM_BLOCKS: u32 = 100;
const SIGALRM: c_int = 14;

struct Shared {
    log: File,
    next_block: &'static AtomicI32,
    steps_left: &'static AtomicI32,
}

static SHARED: OnceLock<Shared> = OnceLock::new();

thread_local! {
    static STEPS: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    static BLOCKS_UNTIL_ALARM: Cell<u32> = const { Cell::new(0) };
    /// /proc/self/maps, as read since this thread's last system call.
    static MAPS: RefCell<Vec<Region>> = const { RefCell::new(Vec::new()) };
}

#[unsafe(no_mangle)]
pub extern "C" fn qemu_plugin_install(
    id: u64,
    _info: *const c_void,
    _argc: c_int,
    _argv: *const *const c_char,
) -> c_int {
    let folder = PathBuf::from(env::var_os(format::FOLDER_VARIABLE).expect("a folder for the log"));
    let open = |name| File::options().read(true).append(true).open(folder.join(name));
    let counters = open(format::COUNTERS).expect("the counters open");
    // SAFETY: the file holds two counters; its shared, writable mapping is checked and never undone.
    let [next_block, steps_left] = unsafe {
        let page = mmap(ptr::null_mut(), 8, 3, 1, counters.as_raw_fd(), 0);
        assert_ne!(page as isize, -1, "the counters map");
        &*page.cast::<[AtomicI32; 2]>()
    };
    let log = open(format::LOG).expect("the log opens");
    SHARED.get_or_init(|| Shared { log, next_block, steps_left });
    write(format::START, &[]);
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
    qemu_plugin_register_vcpu_syscall_cb(id, on_syscall);
    qemu_plugin_register_vcpu_syscall_ret_cb(id, on_syscall_result);
    0
}

fn shared() -> &'static Shared {
    SHARED.get().expect("the plugin is installed")
}

/// Appends a record in one write, so that threads and processes never mix theirs.
fn write(kind: u32, payload: &[u8]) {
    let header = [kind, process::id(), gettid(), payload.len() as u32].map(u32::to_le_bytes);
    (&shared().log).write_all(&[header.as_flattened(), payload].concat()).expect("the log grows");
}

extern "C" fn on_translate(_plugin: u64, block: Handle) {
    let id = shared().next_block.fetch_add(1, Ordering::Relaxed);
    let (path, offset) = locate(qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(block, 0)));
    let mut record = id.to_le_bytes().to_vec();
    record.extend(qemu_plugin_tb_vaddr(block).to_le_bytes());
    record.extend(offset.to_le_bytes());
    record.extend((path.len() as u32).to_le_bytes());
    record.extend(path.bytes());
    let count = qemu_plugin_tb_n_insns(block);
    for index in 0..count {
        let instruction = qemu_plugin_tb_get_insn(block, index);
        let mut size = qemu_plugin_insn_size(instruction);
        // Near the end of a page, QEMU counts bytes that it only peeked at.
        if index + 1 < count {
            let next = qemu_plugin_insn_vaddr(qemu_plugin_tb_get_insn(block, index + 1));
            size = size.min((next - qemu_plugin_insn_vaddr(instruction)) as usize);
        }
        if size > 0 {
            record.push(size as u8);
            // SAFETY: QEMU holds that many bytes of the instruction until this callback returns.
            record
                .extend(unsafe { slice::from_raw_parts(qemu_plugin_insn_data(instruction), size) });
        }
    }
    write(format::BLOCK, &record);
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_execute, 0, id as usize);
}

extern "C" fn on_execute(_cpu: c_uint, id: usize) {
    if BLOCKS_UNTIL_ALARM.replace(BLOCKS_UNTIL_ALARM.get().saturating_sub(1)) == 1 {
        raise(SIGALRM);
    }
    STEPS.with_borrow_mut(|steps| {
        steps.extend_from_slice(&(id as u32).to_le_bytes());
        if steps.len() >= STEP_BYTES_PER_RECORD {
            flush(steps);
        }
    });
}

fn flush(steps: &mut Vec<u8>) {
    write(format::STEPS, steps);
    let count = (steps.len() / 4) as i32;
    if shared().steps_left.fetch_sub(count, Ordering::Relaxed) <= count {
        _exit(0);
    }
    steps.clear();
}

extern "C" fn on_syscall(_plugin: u64, _cpu: c_uint, number: i64) {
    STEPS.with_borrow_mut(flush);
    MAPS.with_borrow_mut(Vec::clear);
    if number == ALARM_SYSCALL {
        BLOCKS_UNTIL_ALARM.set(ALARM_BLOCKS);
    }
    write(format::SYSCALL, &number.to_le_bytes());
}

extern "C" fn on_syscall_result(_plugin: u64, _cpu: c_uint, number: i64, result: i64) {
    write(format::SYSCALL_RESULT, [number, result].map(i64::to_le_bytes).as_flattened());
}

struct Region {
    start: u64,
    end: u64,
    offset: u64,
    path: String,
}

/// The file and offset behind an address of QEMU's own process.
fn locate(address: u64) -> (String, u64) {
    MAPS.with_borrow_mut(|maps| {
        let holds = |region: &&Region| (region.start..region.end).contains(&address);
        if !maps.iter().any(|region| holds(&region)) {
            let text = fs::read_to_string("/proc/self/maps").expect("/proc is mounted");
            *maps = text.lines().filter_map(parse_region).collect();
        }
        let region = maps.iter().find(holds).expect("executed code is mapped");
        (region.path.clone(), address - region.start + region.offset)
    })
}

fn parse_region(line: &str) -> Option<Region> {
    let fields: Vec<_> = line.splitn(6, ' ').collect();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = fields.first()?.split_once('-')?;
    let path = fields.get(5)?.trim().to_owned();
    Some(Region { start: hex(start)?, end: hex(end)?, offset: hex(fields[2])?, path })
}
