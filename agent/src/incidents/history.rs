//! Each cgroup's worst delay in each minute: `history/MINUTE.json.zst`, counted from 1970.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::disk;
use super::heading::{Heading, Text};
use super::story::Story;

const KEPT: Duration = Duration::from_secs(24 * 3600);
/// In one minute; the least delayed are left out.
const MAX_GROUPS: usize = 1000;
const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(Default, Serialize, Deserialize)]
struct Minute {
    /// By the group's path.
    worst: BTreeMap<String, Story>,
}

pub struct History {
    folder: PathBuf,
    number: u64,
    minute: Minute,
    is_dirty: bool,
    max_bytes: u64,
    max_age: Duration,
}

fn minute_of(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs() / 60)
}

fn path_of(folder: &Path, minute: u64) -> PathBuf {
    folder.join(format!("{minute}.json.zst"))
}

/// Newest first.
fn minutes(folder: &Path) -> io::Result<Vec<u64>> {
    let names = disk::finished(folder)?;
    let mut minutes: Vec<u64> =
        names.iter().filter_map(|name| name.strip_suffix(".json.zst")?.parse().ok()).collect();
    minutes.sort_unstable_by(|a, b| b.cmp(a));
    Ok(minutes)
}

fn inflate(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    zstd::Decoder::new(fs::File::open(path)?)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn read(path: &Path) -> Result<Minute> {
    disk::decode(&inflate(path)?)
}

/// The group and length of a minute's worst delay that is longer than `least_ns`, and picked.
fn worst_in(
    bytes: &[u8],
    least_ns: u64,
    picks: impl Fn(&Heading) -> bool,
) -> Result<Option<(String, u64)>> {
    #[derive(Deserialize)]
    struct Headings<'a> {
        version: u32,
        #[serde(borrow)]
        worst: FxHashMap<Text<'a>, Heading<'a>>,
    }
    let minute = serde_json::from_slice::<Headings>(bytes);
    if !minute.as_ref().is_ok_and(|minute| minute.version <= disk::VERSION) {
        disk::check_version(bytes)?;
    }
    let picked = minute?.worst.into_iter().filter(|(_, it)| it.delay_ns > least_ns && picks(it));
    Ok(picked.max_by_key(|(_, it)| it.delay_ns).map(|(group, it)| (group.0.into(), it.delay_ns)))
}

/// The worst picked delay from `since` on that is longer than `least_ns`.
pub fn worst_since(
    state_dir: &Path,
    since: SystemTime,
    mut least_ns: u64,
    picks: impl Fn(&Heading) -> bool,
    mut skip: impl FnMut(anyhow::Error),
) -> Result<Option<Story>> {
    let (folder, mut worst) = (state_dir.join("history"), None);
    for minute in minutes(&folder)?.into_iter().take_while(|&it| it >= minute_of(since)) {
        let path = path_of(&folder, minute);
        match inflate(&path).and_then(|bytes| Ok((worst_in(&bytes, least_ns, &picks)?, bytes))) {
            Ok((Some((group, delay_ns)), bytes)) => {
                (least_ns, worst) = (delay_ns, Some((group, bytes, path)))
            }
            Ok((None, _)) => {}
            Err(error) => skip(error.context(path.display().to_string())),
        }
    }
    let Some((group, bytes, path)) = worst else { return Ok(None) };
    Ok(disk::decode::<Minute>(&bytes).context(path.display().to_string())?.worst.remove(&group))
}

impl History {
    pub fn open(state_dir: &Path, max_bytes: u64, max_age: Duration) -> io::Result<Self> {
        let (folder, max_age) = (state_dir.join("history"), max_age.min(KEPT));
        disk::create_folder(&folder)?;
        Ok(Self {
            folder,
            number: 0,
            minute: Minute::default(),
            is_dirty: false,
            max_bytes,
            max_age,
        })
    }

    /// Moves on to the minute of `now`, which an agent before this one may have begun.
    pub fn advance(&mut self, now: SystemTime) -> io::Result<()> {
        if minute_of(now) == self.number {
            return Ok(());
        }
        let flushed = self.flush();
        (self.number, self.is_dirty) = (minute_of(now), false);
        self.minute = read(&path_of(&self.folder, self.number)).unwrap_or_default();
        self.prune().and(flushed)
    }

    /// Whether a delay is worse than what this minute holds for its group.
    pub fn wants(&self, group: &str, delay_ns: u64) -> bool {
        match self.minute.worst.get(group) {
            Some(worst) => delay_ns > worst.delay_ns,
            None => {
                self.minute.worst.len() < MAX_GROUPS
                    || self.least().is_some_and(|least| delay_ns > least.1)
            }
        }
    }

    pub fn keep(&mut self, group: &str, story: Story) {
        self.minute.worst.insert(group.into(), story.abridged());
        if self.minute.worst.len() > MAX_GROUPS
            && let Some((least, _)) = self.least()
        {
            self.minute.worst.remove(&least.clone());
        }
        self.is_dirty = true;
    }

    fn least(&self) -> Option<(&String, u64)> {
        self.minute
            .worst
            .iter()
            .map(|(group, story)| (group, story.delay_ns))
            .min_by_key(|&(_, delay)| delay)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if !self.is_dirty {
            return Ok(());
        }
        let draft = self.folder.join(".draft");
        disk::write_file(&draft, &zstd::bulk::compress(&disk::encode(&self.minute)?, 1)?)?;
        fs::rename(draft, path_of(&self.folder, self.number))?;
        self.is_dirty = false;
        Ok(())
    }

    fn prune(&self) -> io::Result<()> {
        let mut bytes = 0;
        for minute in minutes(&self.folder)? {
            let path = path_of(&self.folder, minute);
            bytes += path.metadata()?.len().next_multiple_of(4096);
            if bytes > self.max_bytes
                || self.number.saturating_sub(minute) > self.max_age.as_secs() / 60
            {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_minutes_worst_survives_a_restart_and_lasts_a_day() {
        let state = tempfile::tempdir().unwrap();
        let at = |minute: u64| SystemTime::UNIX_EPOCH + Duration::from_secs(60 * (1000 + minute));
        let run_agent = |minute, delay_ns| {
            let mut history = History::open(state.path(), u64::MAX, Duration::MAX).unwrap();
            history.advance(at(minute)).unwrap();
            if history.wants("/a", delay_ns) {
                history.keep("/a", Story { delay_ns, ..Story::default() });
            }
            history.flush().unwrap();
        };
        let worst = |since, below| {
            let picks = |it: &Heading| it.delay_ns < below;
            let story = worst_since(state.path(), at(since), 0, picks, |error| panic!("{error}"));
            story.unwrap().map(|story| story.delay_ns)
        };
        [(0, 10), (0, 30), (0, 20), (1, 5)]
            .into_iter()
            .for_each(|(minute, delay)| run_agent(minute, delay));
        assert_eq!([worst(0, 99), worst(0, 30), worst(1, 99)], [30, 5, 5].map(Some));
        run_agent(24 * 60 + 1, 7);
        assert_eq!([worst(0, 99), worst(0, 7), worst(0, 5)], [Some(7), Some(5), None]);
    }

    #[test]
    fn a_heading_is_read_through_escapes_and_a_newer_minute_is_refused_by_name() {
        let mut story = Story { delay_ns: 9, ..Story::default() };
        story.task.comm = Some(r#"a"\x09"#.into());
        let bytes = disk::encode(&Minute { worst: [("/\"".into(), story)].into() }).unwrap();
        let is_named = |it: &Heading| super::super::heading::text(&it.comm) == Some(r#"a"\x09"#);
        assert_eq!(worst_in(&bytes, 0, is_named).unwrap(), Some(("/\"".into(), 9)));
        for newer in [r#"{"version":2,"worst":{}}"#, r#"{"version":2,"worst":[]}"#] {
            assert!(
                worst_in(newer.as_bytes(), 0, is_named).unwrap_err().to_string().contains("newer")
            );
        }
    }
}
