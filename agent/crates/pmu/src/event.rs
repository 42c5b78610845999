//! A descriptor from `perf_event_open`.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

use perf_event_open_sys::bindings::{self, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use runlag_perfdata::{Attr, ReadFormat};

#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    Everything,
    Thread(u32),
    Cgroup(&'a File),
}

pub(crate) struct Event(pub File);

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

impl Event {
    /// With no `cpu`, the event follows its thread.
    pub fn open(
        attr: &Attr,
        aux_watermark: u32,
        target: Target,
        cpu: Option<u32>,
    ) -> io::Result<Self> {
        let mut raw = perf_event_attr {
            type_: attr.pmu,
            size: size_of::<perf_event_attr>() as u32,
            config: attr.config,
            config3: attr.config3,
            sample_type: attr.sample_format.bits(),
            read_format: ReadFormat::TOTAL_TIME_ENABLED.bits(),
            _bitfield_1: bindings::__BindgenBitfieldUnit::new(attr.flags.bits().to_le_bytes()),
            aux_watermark,
            clockid: attr.clockid,
            ..perf_event_attr::default()
        };
        raw.__bindgen_anon_1.sample_period = attr.sample_period;
        raw.__bindgen_anon_3.config1 = attr.config1;
        raw.__bindgen_anon_4.config2 = attr.config2;
        let (pid, flags) = match target {
            Target::Everything => (-1, 0),
            Target::Thread(tid) => (tid as i32, 0),
            Target::Cgroup(folder) => (folder.as_raw_fd(), bindings::PERF_FLAG_PID_CGROUP),
        };
        let flags = (flags | bindings::PERF_FLAG_FD_CLOEXEC).into();
        let cpu = cpu.map_or(-1, |cpu| cpu as i32);
        // SAFETY: `raw` is as long as its `size` says.
        let fd = checked(unsafe { perf_event_open(&mut raw, pid, cpu, -1, flags) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: the request takes no pointer.
        checked(unsafe { ioctls::ENABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    pub fn disable(&self) -> io::Result<()> {
        // SAFETY: the request takes no pointer.
        checked(unsafe { ioctls::DISABLE(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Makes the driver hand over the trace so far.
    ///
    /// Setting the period stops and restarts the event within one interrupt. Between a disable and
    /// an enable, the task would run on untraced.
    pub fn flush(&self) -> io::Result<()> {
        let period = 1u64;
        // SAFETY: the request reads one `u64`, which outlives the call.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), bindings::PERIOD as _, &period) };
        checked(result).map(drop)
    }

    pub fn write_to(&self, owner: &Self) -> io::Result<()> {
        // SAFETY: the request takes no pointer.
        checked(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), owner.0.as_raw_fd()) }).map(drop)
    }

    pub fn set_filter(&self, filter: &str) -> io::Result<()> {
        let filter = CString::new(filter)?;
        // SAFETY: the kernel only reads the string, which outlives the call.
        let result = unsafe { ioctls::SET_FILTER(self.0.as_raw_fd(), filter.as_ptr().cast_mut()) };
        checked(result).map(drop)
    }

    pub fn time_enabled(&self) -> io::Result<u64> {
        let mut words = [[0; 8]; 2];
        (&self.0).read_exact(words.as_flattened_mut())?;
        Ok(u64::from_ne_bytes(words[1]))
    }
}
