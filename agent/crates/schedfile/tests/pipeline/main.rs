//! From bytes to rows, against schedules whose true values are known.

mod kernels;
mod properties;
mod scenes;
mod simulation;

use std::io::Cursor;

use runlag_perfdata::{Header, Reader};
use runlag_sched::{Event, Line, Row, Timehist, TimehistOptions};
use runlag_schedfile::{EventWriter, Options, Recording, Result};

fn write(events: &[Event]) -> Vec<u8> {
    let mut writer = EventWriter::new(Cursor::new(Vec::new()), Header::default()).unwrap();
    events.iter().for_each(|event| writer.write(event).unwrap());
    writer.finish().unwrap().into_inner()
}

/// A file's events, and how it ended.
fn read(file: &[u8]) -> (Vec<Event>, Result<()>) {
    let (mut all, mut batch) = (Vec::new(), Vec::new());
    let end = Reader::new(Cursor::new(file.to_vec())).map_err(Into::into).and_then(|reader| {
        let mut recording = Recording::new(reader, Options::default())?;
        while recording.read(&mut batch)? {
            all.append(&mut batch);
        }
        Ok(())
    });
    (all, end)
}

fn rows_with(options: TimehistOptions, events: &[Event]) -> Vec<Row> {
    let mut timehist = Timehist::new(options);
    let mut rows = Vec::new();
    for event in events {
        timehist.process(event, |line| {
            rows.extend(if let Line::Row(row) = line { Some(*row) } else { None })
        });
    }
    rows
}

fn rows(events: &[Event]) -> Vec<Row> {
    rows_with(TimehistOptions::default(), events)
}
