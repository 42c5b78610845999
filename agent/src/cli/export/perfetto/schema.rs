//! The few messages of Perfetto's `perfetto_trace.proto` that runlag writes, under its names.

use prost::{Message, Oneof};

/// `Trace` is nothing but packets, in this field.
pub const PACKET_FIELD: u32 = 1;
pub const STATE_CLEARED: u32 = 1;
pub const NEEDS_STATE: u32 = 2;
pub const SLICE_BEGIN: i32 = 1;
pub const SLICE_END: i32 = 2;
pub const INSTANT: i32 = 3;

#[derive(Message)]
pub struct TracePacket {
    #[prost(uint64, optional, tag = "8")]
    pub timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    pub trusted_packet_sequence_id: u32,
    #[prost(message, optional, tag = "12")]
    pub interned_data: Option<InternedData>,
    #[prost(uint32, tag = "13")]
    pub sequence_flags: u32,
    #[prost(oneof = "Data", tags = "1, 2, 11, 45, 60")]
    pub data: Option<Data>,
}

#[derive(Oneof)]
pub enum Data {
    #[prost(message, tag = "1")]
    FtraceEvents(FtraceEventBundle),
    #[prost(message, tag = "2")]
    ProcessTree(ProcessTree),
    #[prost(message, tag = "11")]
    TrackEvent(TrackEvent),
    #[prost(message, tag = "45")]
    SystemInfo(SystemInfo),
    #[prost(message, tag = "60")]
    TrackDescriptor(TrackDescriptor),
}

#[derive(Message)]
pub struct FtraceEventBundle {
    #[prost(uint32, required, tag = "1")]
    pub cpu: u32,
    #[prost(message, repeated, tag = "2")]
    pub event: Vec<FtraceEvent>,
}

#[derive(Message)]
pub struct FtraceEvent {
    #[prost(uint64, required, tag = "1")]
    pub timestamp: u64,
    /// The thread that was running.
    #[prost(uint32, required, tag = "2")]
    pub pid: u32,
    #[prost(oneof = "Tracepoint", tags = "4, 20, 491")]
    pub event: Option<Tracepoint>,
}

#[derive(Oneof)]
pub enum Tracepoint {
    #[prost(message, tag = "4")]
    Switch(SchedSwitch),
    #[prost(message, tag = "20")]
    Waking(SchedWaking),
    #[prost(message, tag = "491")]
    MigrateTask(SchedMigrateTask),
}

#[derive(Message)]
pub struct SchedSwitch {
    #[prost(string, tag = "1")]
    pub prev_comm: String,
    #[prost(int32, required, tag = "2")]
    pub prev_pid: i32,
    #[prost(int32, optional, tag = "3")]
    pub prev_prio: Option<i32>,
    #[prost(int64, required, tag = "4")]
    pub prev_state: i64,
    #[prost(string, tag = "5")]
    pub next_comm: String,
    #[prost(int32, required, tag = "6")]
    pub next_pid: i32,
    #[prost(int32, optional, tag = "7")]
    pub next_prio: Option<i32>,
}

#[derive(Message)]
pub struct SchedWaking {
    #[prost(string, tag = "1")]
    pub comm: String,
    #[prost(int32, required, tag = "2")]
    pub pid: i32,
}

#[derive(Message)]
pub struct SchedMigrateTask {
    #[prost(string, tag = "1")]
    pub comm: String,
    #[prost(int32, required, tag = "2")]
    pub pid: i32,
    #[prost(int32, required, tag = "4")]
    pub orig_cpu: i32,
    #[prost(int32, required, tag = "5")]
    pub dest_cpu: i32,
}

#[derive(Message)]
pub struct ProcessTree {
    #[prost(message, repeated, tag = "2")]
    pub threads: Vec<Thread>,
}

#[derive(Message)]
pub struct Thread {
    #[prost(int32, required, tag = "1")]
    pub tid: i32,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(int32, required, tag = "3")]
    pub tgid: i32,
}

#[derive(Message)]
pub struct SystemInfo {
    #[prost(message, required, tag = "1")]
    pub utsname: Utsname,
}

#[derive(Message)]
pub struct Utsname {
    #[prost(string, tag = "1")]
    pub sysname: String,
    #[prost(string, tag = "3")]
    pub release: String,
    #[prost(string, tag = "4")]
    pub machine: String,
}

#[derive(Message)]
pub struct TrackDescriptor {
    #[prost(uint64, tag = "1")]
    pub uuid: u64,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(message, optional, tag = "3")]
    pub process: Option<ProcessDescriptor>,
    #[prost(message, optional, tag = "4")]
    pub thread: Option<ThreadDescriptor>,
}

#[derive(Message)]
pub struct ProcessDescriptor {
    #[prost(int32, required, tag = "1")]
    pub pid: i32,
    #[prost(string, tag = "6")]
    pub process_name: String,
}

#[derive(Message)]
pub struct ThreadDescriptor {
    #[prost(int32, required, tag = "1")]
    pub pid: i32,
    #[prost(int32, required, tag = "2")]
    pub tid: i32,
    #[prost(string, tag = "5")]
    pub thread_name: String,
}

#[derive(Message)]
pub struct TrackEvent {
    #[prost(message, repeated, tag = "4")]
    pub debug_annotations: Vec<DebugAnnotation>,
    #[prost(int32, tag = "9")]
    pub r#type: i32,
    #[prost(uint64, tag = "10")]
    pub name_iid: u64,
    #[prost(uint64, tag = "11")]
    pub track_uuid: u64,
}

#[derive(Message)]
pub struct DebugAnnotation {
    #[prost(string, tag = "6")]
    pub string_value: String,
    #[prost(string, tag = "10")]
    pub name: String,
}

#[derive(Message)]
pub struct InternedData {
    #[prost(message, repeated, tag = "2")]
    pub event_names: Vec<EventName>,
}

#[derive(Message)]
pub struct EventName {
    #[prost(uint64, tag = "1")]
    pub iid: u64,
    #[prost(string, tag = "2")]
    pub name: String,
}
