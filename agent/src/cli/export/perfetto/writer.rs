//! Packets, tracks and slices.

use std::io::{self, Write};
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::schema::{
    self, Data, DebugAnnotation, EventName, InternedData, ProcessDescriptor, ThreadDescriptor,
    TracePacket, TrackDescriptor, TrackEvent,
};

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct Track(u64);

/// A slice's name, which the trace spells out once.
#[derive(Clone, Copy)]
pub struct Label(u64);

/// A key and a value, shown with the selected slice.
pub type Annotation<'a> = Option<(&'a str, &'a str)>;

/// Keeps the first failure to write for [`finish`](Self::finish), since decoders take none.
pub struct Writer<'a> {
    out: &'a mut dyn Write,
    buffer: Vec<u8>,
    failure: Option<io::Error>,
    tracks: u64,
    /// Whether there is any slice or mark.
    pub has_slices: bool,
    labels: FxHashMap<String, Label>,
    /// By pid. Perfetto takes a second track of one pid for another process.
    processes: FxHashMap<u32, Track>,
}

impl<'a> Writer<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        let (buffer, failure, tracks, has_slices, labels, processes) = Default::default();
        let mut writer = Self { out, buffer, failure, tracks, has_slices, labels, processes };
        writer.packet(TracePacket { sequence_flags: schema::STATE_CLEARED, ..Default::default() });
        writer
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.flush();
        self.failure.map_or(Ok(()), Err)
    }

    pub fn track(&mut self, name: String) -> Track {
        self.describe(TrackDescriptor { name, ..Default::default() })
    }

    pub fn thread_track(&mut self, pid: u32, tid: u32, name: &str) -> Track {
        let thread =
            ThreadDescriptor { pid: pid as i32, tid: tid as i32, thread_name: name.into() };
        self.describe(TrackDescriptor { thread: Some(thread), ..Default::default() })
    }

    pub fn name_process(&mut self, pid: u32, name: &str) {
        let process = ProcessDescriptor { pid: pid as i32, process_name: name.into() };
        let descriptor = TrackDescriptor { process: Some(process), ..Default::default() };
        if let Some(&Track(uuid)) = self.processes.get(&pid) {
            self.data(Data::TrackDescriptor(TrackDescriptor { uuid, ..descriptor }));
        } else {
            let track = self.describe(descriptor);
            self.processes.insert(pid, track);
        }
    }

    pub fn label(&mut self, name: &str) -> Label {
        if let Some(&label) = self.labels.get(name) {
            return label;
        }
        let iid = self.labels.len() as u64 + 1;
        self.labels.insert(name.into(), Label(iid));
        self.packet(TracePacket {
            interned_data: Some(InternedData {
                event_names: vec![EventName { iid, name: name.into() }],
            }),
            sequence_flags: schema::NEEDS_STATE,
            ..Default::default()
        });
        Label(iid)
    }

    #[inline]
    pub fn begin(&mut self, track: Track, time: u64, label: Label) {
        self.event(schema::SLICE_BEGIN, track, time, label, None);
    }

    /// Ends the track's innermost slice.
    #[inline]
    pub fn end(&mut self, track: Track, time: u64, note: Annotation) {
        self.event(schema::SLICE_END, track, time, Label(0), note);
    }

    pub fn slice(&mut self, track: Track, span: Range<u64>, name: &str, note: Annotation) {
        let label = self.label(name);
        self.begin(track, span.start, label);
        self.end(track, span.end, note);
    }

    pub fn instant(&mut self, track: Track, time: u64, name: &str) {
        let label = self.label(name);
        self.event(schema::INSTANT, track, time, label, None);
    }

    pub(super) fn data(&mut self, data: Data) {
        self.packet(TracePacket { data: Some(data), ..Default::default() });
    }

    fn describe(&mut self, track: TrackDescriptor) -> Track {
        self.tracks += 1;
        self.data(Data::TrackDescriptor(TrackDescriptor { uuid: self.tracks, ..track }));
        Track(self.tracks)
    }

    #[inline]
    fn event(&mut self, kind: i32, track: Track, time: u64, label: Label, note: Annotation) {
        self.has_slices = true;
        let annotate = |(name, value): (&str, &str)| {
            vec![DebugAnnotation { name: name.into(), string_value: value.into() }]
        };
        let event = TrackEvent {
            debug_annotations: note.map(annotate).unwrap_or_default(),
            r#type: kind,
            name_iid: label.0,
            track_uuid: track.0,
        };
        self.packet(TracePacket {
            timestamp: Some(time),
            sequence_flags: schema::NEEDS_STATE,
            data: Some(Data::TrackEvent(event)),
            ..Default::default()
        });
    }

    #[inline]
    fn packet(&mut self, mut packet: TracePacket) {
        // Sequence 1 is the tracing service's own.
        packet.trusted_packet_sequence_id = 2;
        prost::encoding::message::encode(schema::PACKET_FIELD, &packet, &mut self.buffer);
        if self.buffer.len() >= BUFFER_BYTES {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if self.failure.is_none() {
            self.failure = self.out.write_all(&self.buffer).err();
        }
        self.buffer.clear();
    }
}
