//! Opens files below another process's root folder, which may be a container's.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, openat, readlinkat};

use crate::file::open_regular;
use crate::mapping::Inode;

const MAX_STEPS: usize = 128;

/// It is not held open, which would keep a container's file systems busy.
#[derive(Clone, Debug)]
pub(crate) struct Root {
    path: PathBuf,
    pub inode: Inode,
}

fn inode_of(found: &fs::Metadata) -> Inode {
    Inode { device: found.dev(), number: found.ino() }
}

impl Root {
    pub fn of(pid: u32) -> Option<Self> {
        Self::at(format!("/proc/{pid}/root").into())
    }

    pub fn at(path: PathBuf) -> Option<Self> {
        Some(Self { inode: inode_of(&fs::metadata(&path).ok()?), path })
    }

    /// A regular file. Links and `..` mean what they mean to the process, and so never lead outside.
    /// `openat2` could do this, but systemd's `RestrictSUIDSGID` forbids that call.
    pub fn open(&self, path: &Path) -> Option<File> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let root = File::from(rustix::fs::open(&self.path, flags, Mode::empty()).ok()?);
        if inode_of(&root.metadata().ok()?) != self.inode {
            return None;
        }
        let mut opened = vec![OwnedFd::from(root)];
        let mut ahead = Vec::from_iter(path.iter().rev().map(OsString::from));
        for _ in 0..MAX_STEPS {
            let folder = opened.last()?;
            let Some(name) = ahead.pop() else {
                return open_regular(format!("/proc/self/fd/{}", folder.as_raw_fd()).as_ref());
            };
            match name.as_bytes() {
                b"/" => opened.truncate(1),
                b".." => opened.truncate((opened.len() - 1).max(1)),
                b"." => {}
                _ => match readlinkat(folder, &name, Vec::new()) {
                    Ok(target) => {
                        let target = Path::new(OsStr::from_bytes(target.as_bytes()));
                        ahead.extend(target.iter().rev().map(OsString::from));
                    }
                    Err(_) => {
                        let next = openat(folder, &name, flags | OFlags::NOFOLLOW, Mode::empty());
                        opened.push(next.ok()?);
                    }
                },
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_lead_where_they_do_for_the_process_and_never_outside() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("root");
        fs::create_dir_all(inner.join("a/b")).unwrap();
        fs::write(inner.join("file"), "inside").unwrap();
        fs::write(outer.path().join("file"), "outside").unwrap();
        let links =
            [("absolute", "/file"), ("up", "../../../file"), ("loop", "loop"), ("dir", "/a")];
        for (name, target) in links {
            symlink(target, inner.join("a/b").join(name)).unwrap();
        }
        symlink(outer.path().join("file"), inner.join("escape")).unwrap();
        let root = Root::at(inner).unwrap();
        let read = |path: &str| std::io::read_to_string(root.open(path.as_ref())?).ok();
        for path in ["/a/b/absolute", "/a/b/up", "/../file", "/a/b/dir/b/./up"] {
            assert_eq!(read(path).as_deref(), Some("inside"), "{path}");
        }
        assert_eq!(["/a/b/loop", "/escape", "/a"].map(read), [None, None, None]);
    }
}
