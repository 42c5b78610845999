//! Scratch cgroups in the hierarchy that runlag groups tasks by.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};

/// Removed when dropped, so its tasks and children must be dropped first.
pub struct Cgroup {
    pub folder: PathBuf,
    /// As the kernel names it, if that is text.
    pub path: String,
}

impl Cgroup {
    /// A new cgroup just below the root.
    pub fn scratch() -> Result<Self> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let serial = NEXT.fetch_add(1, Ordering::Relaxed);
        Self::create(&root()?, "", format!("runlag-test-{}-{serial}", std::process::id()))
    }

    pub fn child(&self, name: impl AsRef<OsStr>) -> Result<Self> {
        Self::create(&self.folder, &self.path, name)
    }

    fn create(parent: &Path, parent_path: &str, name: impl AsRef<OsStr>) -> Result<Self> {
        let folder = parent.join(name.as_ref());
        fs::create_dir(&folder).with_context(|| format!("creating {}", folder.display()))?;
        Ok(Self { folder, path: format!("{parent_path}/{}", name.as_ref().display()) })
    }

    /// Moves the calling process in.
    pub fn enter(&self) -> std::io::Result<()> {
        fs::write(self.folder.join("cgroup.procs"), "0")
    }

    /// The same, with so much weight that whatever else the host is running hardly competes.
    pub fn favoured() -> Result<Self> {
        let cgroup = Self::scratch()?;
        cgroup.set_weight(Self::FAVOURED_WEIGHT);
        Ok(cgroup)
    }

    pub const FAVOURED_WEIGHT: u32 = 10_000;

    /// On cgroup v2's scale, where the default is 100.
    pub fn set_weight(&self, weight: u32) {
        // Neither file exists where the cpu controller is off.
        let _ = fs::write(self.folder.join("cpu.shares"), (20 * weight).to_string());
        let _ = fs::write(self.folder.join("cpu.weight"), weight.to_string());
    }

    /// A new cgroup for real-time tasks that mostly sleep.
    pub fn for_real_time() -> Result<Self> {
        let cgroup = Self::scratch()?;
        cgroup.allow_real_time()?;
        Ok(cgroup)
    }

    /// Its parent must allow them too.
    pub fn allow_real_time(&self) -> Result<()> {
        // Only kernels that schedule real-time tasks by group have it, and it starts at 0.
        let allowance = self.folder.join("cpu.rt_runtime_us");
        if allowance.exists() {
            fs::write(allowance, "50000")?;
        }
        Ok(())
    }

    /// Allows a cgroup just below the root, and its descendants, so many percent of one CPU.
    pub fn limit(&self, percent: u32) -> Result<Quota> {
        if self.is_v1() {
            fs::write(self.folder.join("cpu.cfs_quota_us"), format!("{percent}000"))?;
            return Ok(Quota(None));
        }
        let controllers = root()?.join("cgroup.subtree_control");
        let was_enabled = self.folder.join("cpu.max").exists();
        fs::write(&controllers, "+cpu")?;
        fs::write(self.folder.join("cpu.max"), format!("{percent}000 100000"))?;
        Ok(Quota((!was_enabled).then_some(controllers)))
    }

    pub fn is_v1(&self) -> bool {
        self.folder.join("tasks").exists()
    }
}

/// Disables cgroup v2's cpu controller again, if it had to be enabled.
pub struct Quota(Option<PathBuf>);

impl Drop for Quota {
    fn drop(&mut self) {
        let _ = self.0.as_ref().map(|controllers| fs::write(controllers, "-cpu"));
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A task that has just been reaped can keep its cgroup busy for a moment.
        for _ in 0..200 {
            match fs::remove_dir(&self.folder) {
                Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                }
                _ => return,
            }
        }
    }
}

/// Where the cpu controller's v1 hierarchy is mounted, or else cgroup v2.
fn root() -> Result<PathBuf> {
    let mounts = fs::read_to_string("/proc/mounts")?;
    let find = |is_wanted: fn(&str, &str) -> bool| {
        mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, folder, kind, options, ..] if is_wanted(kind, options) => Some(folder.into()),
            _ => None,
        })
    };
    find(|kind, options| kind == "cgroup" && options.split(',').any(|option| option == "cpu"))
        .or_else(|| find(|kind, _| kind == "cgroup2"))
        .context("no cgroup hierarchy is mounted")
}
