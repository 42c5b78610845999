//! The history of all delay: `blame/minute-MS.zst` and `blame/hour-HOUR.zst`.
//!
//! A minute's file is named after its start, in milliseconds since 1970, so an agent that restarts
//! adds a file and never changes another's. When an hour is over, its minutes are added up into its
//! file. Minutes are kept for a day and hours for `store-age`, as far as the size limit allows.
//!
//! A file is zstd around a version byte and a [`Profile`] in postcard's encoding.

use std::fs::{self, File, FileType};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use runlag_blame::{Detail, Profile, ProfileBuilder};

use crate::disk::{self, At, BLOCK, Error, Result};

const VERSION: u8 = 2;
const MAX_FILE_BYTES: u64 = 16 << 20;
const MINUTE_MS: u64 = 60_000;
const HOUR_MS: u64 = 60 * MINUTE_MS;
const MINUTES_KEPT_HOURS: u64 = 24;

/// With these, a day of a host with 130 busy cgroups fits the default store.
pub const MINUTE_DETAIL: Detail = Detail { accounts: 4000, stacks: 1500 };
const HOUR_DETAIL: Detail = Detail { accounts: 8000, stacks: 3000 };

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// By its start, in milliseconds since 1970.
    Minute(u64),
    /// Counted from 1970.
    Hour(u64),
}

impl Part {
    pub fn of_minute(profile: &Profile) -> Self {
        Self::Minute(profile.period.start_ns / 1_000_000)
    }

    pub fn whole_hour(self) -> Self {
        Self::Hour(self.hour())
    }

    fn hour(self) -> u64 {
        match self {
            Self::Minute(start_ms) => start_ms / HOUR_MS,
            Self::Hour(hour) => hour,
        }
    }

    fn path(self, state_dir: &Path) -> PathBuf {
        folder(state_dir).join(match self {
            Self::Minute(start_ms) => format!("minute-{start_ms}.zst"),
            Self::Hour(hour) => format!("hour-{hour}.zst"),
        })
    }

    pub fn read(self, state_dir: &Path) -> Result<Profile> {
        let (path, mut bytes) = (self.path(state_dir), Vec::new());
        let decoder = File::open(&path).and_then(zstd::Decoder::new).at(&path)?;
        decoder.take(MAX_FILE_BYTES).read_to_end(&mut bytes).at(&path)?;
        let profile = match bytes.split_first() {
            Some((&VERSION, content)) => postcard::from_bytes::<Profile>(content).ok(),
            Some((&newer, _)) if newer > VERSION => {
                return Err(Error::NewerFormat(path, newer.into()));
            }
            Some((1..VERSION, _)) => {
                let error = "it is from a development version, whose format is no longer read";
                return Err(io::Error::other(error)).at(&path);
            }
            _ => None,
        };
        profile.filter(Profile::is_consistent).ok_or(io::Error::other("it is damaged")).at(&path)
    }

    fn write(self, state_dir: &Path, profile: &Profile) -> Result<()> {
        let draft = folder(state_dir).join(".draft");
        let bytes = postcard::to_extend(profile, vec![VERSION]).map_err(io::Error::other);
        let bytes = bytes.and_then(|bytes| zstd::bulk::compress(&bytes, 1)).at(&draft)?;
        disk::create_folder(&folder(state_dir))?;
        disk::write_file(&draft, &bytes).inspect_err(|_| disk::discard(&draft))?;
        fs::rename(&draft, self.path(state_dir)).at(&draft)
    }
}

fn folder(state_dir: &Path) -> PathBuf {
    state_dir.join("blame")
}

/// The minutes and then the hours, each oldest first.
fn parts(state_dir: &Path) -> Result<Vec<Part>> {
    let numbered = |prefix| disk::numbered(&folder(state_dir), [prefix, ".zst"], FileType::is_file);
    let minutes = numbered("minute-")?.into_iter().map(Part::Minute);
    Ok(minutes.chain(numbered("hour-")?.into_iter().map(Part::Hour)).collect())
}

/// The fewest parts that may hold some of a span of milliseconds, and nothing twice.
pub fn parts_in(state_dir: &Path, span_ms: Range<u64>) -> Result<Vec<Part>> {
    Ok(choose(&parts(state_dir)?, span_ms))
}

fn choose(parts: &[Part], span_ms: Range<u64>) -> Vec<Part> {
    let has_minutes = |hour| parts.iter().any(|&it| it != Part::Hour(hour) && it.hour() == hour);
    let hours = Vec::from_iter(parts.iter().copied().filter(|&part| {
        let Part::Hour(hour) = part else { return false };
        let (start, end) = (hour.saturating_mul(HOUR_MS), (hour + 1).saturating_mul(HOUR_MS));
        let is_inside = span_ms.start <= start && end <= span_ms.end;
        is_inside || span_ms.start < end && start < span_ms.end && !has_minutes(hour)
    }));
    let minutes = parts.iter().copied().filter(|&part| {
        let Part::Minute(start) = part else { return false };
        // A minute ends with the agent's first reading after it.
        span_ms.start < start + 2 * MINUTE_MS
            && start < span_ms.end
            && !hours.contains(&part.whole_hour())
    });
    hours.iter().copied().chain(minutes).collect()
}

/// The parts to delete, of those that come with their sizes.
///
/// Minutes go before hours, and an hour's minutes together, so that what is left of them is whole.
fn expired(parts: &[(Part, u64)], hour_now: u64, max_hours: u64, max_bytes: u64) -> Vec<Part> {
    let mut ordered = parts.to_vec();
    let is_summed = |part: Part| parts.iter().any(|&(other, _)| other == part.whole_hour());
    ordered.sort_by_cached_key(|&(part, _)| match part {
        Part::Minute(start) if is_summed(part) => (0, start),
        Part::Hour(hour) => (1, hour),
        Part::Minute(start) => (2, start),
    });
    let mut bytes: u64 = parts.iter().map(|(_, bytes)| bytes).sum();
    let (mut expired, mut broken_hour) = (Vec::new(), None);
    for (part, size) in ordered {
        let age = hour_now.saturating_sub(part.hour());
        let is_summed_minute = matches!(part, Part::Minute(_)) && is_summed(part);
        let is_old = age > max_hours || is_summed_minute && age > MINUTES_KEPT_HOURS;
        if is_old || bytes > max_bytes || is_summed_minute && broken_hour == Some(part.hour()) {
            (bytes, broken_hour) = (bytes - size, Some(part.hour()));
            expired.push(part);
        }
    }
    expired
}

pub struct BlameHistory {
    state_dir: PathBuf,
    max_bytes: u64,
    max_age: Duration,
    last_saved: Option<Part>,
}

impl BlameHistory {
    pub fn new(state_dir: &Path, max_bytes: u64, max_age: Duration) -> Self {
        Self { state_dir: state_dir.into(), max_bytes, max_age, last_saved: None }
    }

    /// Saves a minute, or as much of it as has passed. Minutes must come in order.
    pub fn save(&mut self, minute: &Profile) -> Result<()> {
        let part = Part::of_minute(minute);
        let written = part.write(&self.state_dir, minute);
        if self.last_saved.replace(part) == Some(part) {
            return written;
        }
        let summed = self.sum_up_hours_before(part.hour());
        self.prune(part.hour()).and(summed).and(written)
    }

    fn sum_up_hours_before(&self, hour_now: u64) -> Result<()> {
        let parts = parts(&self.state_dir)?;
        if parts.contains(&Part::Hour(hour_now)) {
            // The clock has been set back, and this hour is getting more minutes.
            disk::discard(&Part::Hour(hour_now).path(&self.state_dir));
        }
        let minutes = Vec::from_iter(parts.iter().filter(|part| matches!(part, Part::Minute(_))));
        for minutes in minutes.chunk_by(|one, other| one.hour() == other.hour()) {
            let hour = Part::Hour(minutes[0].hour());
            if hour.hour() < hour_now && !parts.contains(&hour) {
                let mut sum = ProfileBuilder::default();
                // A damaged minute shows as time that is not covered.
                for minute in minutes.iter().flat_map(|minute| minute.read(&self.state_dir)) {
                    sum.merge(&minute);
                    sum.bound(HOUR_DETAIL);
                }
                hour.write(&self.state_dir, &sum.build(HOUR_DETAIL))?;
            }
        }
        Ok(())
    }

    fn prune(&self, hour_now: u64) -> Result<()> {
        let size = |part: Part| Some(part.path(&self.state_dir).metadata().ok()?.len());
        let sized = |part| Some((part, size(part)?.next_multiple_of(BLOCK)));
        let parts = Vec::from_iter(parts(&self.state_dir)?.into_iter().filter_map(sized));
        let max_hours = self.max_age.as_secs().div_ceil(3600);
        for part in expired(&parts, hour_now, max_hours, self.max_bytes) {
            let path = part.path(&self.state_dir);
            fs::remove_file(&path).at(&path)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use runlag_blame::{Account, Blocker, Period, Workload};
    use runlag_capture::Cause;

    use super::*;

    /// One second of delay in a minute that is counted from 1970.
    fn minute(number: u64) -> Profile {
        let mut builder = ProfileBuilder::default();
        let (start_ns, covered_ns) = (number * 60_000_000_000, 60_000_000_000);
        builder.period =
            Period { start_ns, end_ns: start_ns + covered_ns, covered_ns, estimated_ns: 0 };
        let victim =
            builder.workload(&Workload { cgroup: Some("/a".into()), ..Workload::default() });
        let account =
            Account { victim, cause: Some(Cause::IdleCpu), blocker: Blocker::Nobody, quota: None };
        builder.add_delay(account, 1_000_000_000);
        builder.build(MINUTE_DETAIL)
    }

    /// The files that are read for these minutes, and the seconds of delay in them.
    fn read(state_dir: &Path, minutes: Range<u64>) -> (usize, u64) {
        let parts =
            parts_in(state_dir, minutes.start * MINUTE_MS..minutes.end * MINUTE_MS).unwrap();
        let delay_ns =
            |part: &Part| part.read(state_dir).unwrap().delays().map(|(_, time)| time).sum::<u64>();
        (parts.len(), parts.iter().map(delay_ns).sum::<u64>() / 1_000_000_000)
    }

    #[test]
    fn whole_hours_are_read_as_one_file_and_outlast_their_minutes() {
        let state = tempfile::tempdir().unwrap();
        let save = |number| {
            let mut history =
                BlameHistory::new(state.path(), u64::MAX, Duration::from_secs(48 * 3600));
            history.save(&minute(number)).unwrap();
        };
        [60, 90, 119, 120, 150, 180].into_iter().for_each(save);
        assert_eq!(read(state.path(), 0..200), (3, 6));
        assert_eq!(read(state.path(), 100..180), (2, 3));
        save(26 * 60);
        assert_eq!(read(state.path(), 100..180), (2, 5));
        save(50 * 60);
        assert_eq!(read(state.path(), 0..200), (2, 3));
    }

    #[test]
    fn a_full_history_gives_up_whole_hours_of_minutes_and_then_the_oldest_hours() {
        let at = |minute| Part::Minute(minute * MINUTE_MS);
        let parts =
            [at(0), at(1), at(60), at(61), at(120), Part::Hour(0), Part::Hour(1)].map(|it| (it, 1));
        assert_eq!(expired(&parts, 2, 100, 7), []);
        assert_eq!(expired(&parts, 2, 100, 6), [at(0), at(1)]);
        assert_eq!(expired(&parts, 2, 100, 2), [at(0), at(1), at(60), at(61), Part::Hour(0)]);
    }

    #[test]
    fn a_damaged_or_newer_file_is_named_and_never_trusted() {
        let state = tempfile::tempdir().unwrap();
        let part = Part::of_minute(&minute(1));
        part.write(state.path(), &minute(1)).unwrap();
        let whole = zstd::decode_all(&*fs::read(part.path(state.path())).unwrap()).unwrap();
        let read_as = |bytes: &[u8]| {
            fs::write(part.path(state.path()), zstd::bulk::compress(bytes, 1).unwrap()).unwrap();
            part.read(state.path())
        };
        assert!(matches!(read_as(&[VERSION + 1]), Err(Error::NewerFormat(_, 3))));
        for at in 0..whole.len() {
            assert!(read_as(&whole[..at]).unwrap_err().to_string().contains("minute-60000.zst"));
            let mut changed = whole.clone();
            changed[at] ^= 0x15;
            // Whatever is accepted can be used.
            read_as(&changed).iter().for_each(|profile| drop(profile.entries()));
        }
    }
}
