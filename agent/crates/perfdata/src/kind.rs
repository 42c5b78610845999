//! Values of [`Record::kind`](crate::Record::kind).

pub use crate::constants::{
    PERF_RECORD_AUX as AUX, PERF_RECORD_AUX_OUTPUT_HW_ID as AUX_OUTPUT_HW_ID,
    PERF_RECORD_COMM as COMM, PERF_RECORD_EXIT as EXIT, PERF_RECORD_FORK as FORK,
    PERF_RECORD_ITRACE_START as ITRACE_START, PERF_RECORD_KSYMBOL as KSYMBOL,
    PERF_RECORD_LOST as LOST, PERF_RECORD_LOST_SAMPLES as LOST_SAMPLES, PERF_RECORD_MMAP as MMAP,
    PERF_RECORD_MMAP2 as MMAP2, PERF_RECORD_SAMPLE as SAMPLE, PERF_RECORD_SWITCH as SWITCH,
    PERF_RECORD_SWITCH_CPU_WIDE as SWITCH_CPU_WIDE, PERF_RECORD_TEXT_POKE as TEXT_POKE,
};

/// The first of the kinds that perf writes itself. These carry no sample id.
pub const HEADER_ATTR: u32 = 64;
pub const HEADER_TRACING_DATA: u32 = 66;
pub const HEADER_BUILD_ID: u32 = 67;
pub const FINISHED_ROUND: u32 = 68;
pub const ID_INDEX: u32 = 69;
pub const AUXTRACE_INFO: u32 = 70;
pub const AUXTRACE: u32 = 71;
pub const THREAD_MAP: u32 = 73;
pub const EVENT_UPDATE: u32 = 78;
pub const TIME_CONV: u32 = 79;
pub const HEADER_FEATURE: u32 = 80;
pub const COMPRESSED: u32 = 81;
pub const COMPRESSED2: u32 = 83;
