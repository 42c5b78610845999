//! An open file that notices when it is overwritten.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use crate::build_id::build_id_of;
use crate::mapping::Inode;
use crate::root::Root;

/// One state of a file's contents. An inode is not enough: `cp` keeps it, and a new file can get it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    inode: Inode,
    size: u64,
    modified: (i64, i64),
    /// Unlike `modified`, it cannot be set back.
    pub(crate) changed: (i64, i64),
    links: u64,
    build_id: Option<Vec<u8>>,
}

impl FileVersion {
    fn of(file: &File) -> Option<Self> {
        let found = file.metadata().ok()?;
        Some(Self {
            inode: Inode { device: found.dev(), number: found.ino() },
            size: found.len(),
            modified: (found.mtime(), found.mtime_nsec()),
            changed: (found.ctime(), found.ctime_nsec()),
            links: found.nlink(),
            build_id: build_id_of(file),
        })
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id.as_deref()
    }

    pub(crate) fn inode(&self) -> Inode {
        self.inode
    }

    /// `changed` also moves when a file is deleted or its mode is set, which leaves its contents.
    fn has_same_contents(&self, later: &Self) -> bool {
        let may_be_rewritten =
            self.changed != later.changed && self.links == later.links && self.build_id.is_none();
        (self.size, self.modified, &self.build_id) == (later.size, later.modified, &later.build_id)
            && !may_be_rewritten
    }
}

pub struct VersionedFile {
    pub(crate) file: File,
    /// As it was when it was opened.
    pub(crate) version: Arc<FileVersion>,
    /// That of its process, where its debug file may be.
    pub(crate) root: Option<Root>,
}

impl VersionedFile {
    pub fn new(file: File) -> Option<Self> {
        Some(Self { version: Arc::new(FileVersion::of(&file)?), file, root: None })
    }

    /// Says that the process `pid`, as our /proc numbers it, has the file.
    pub fn in_root_of(self, pid: u32) -> Self {
        Self { root: Root::of(pid), ..self }
    }

    pub fn version(&self) -> &FileVersion {
        &self.version
    }

    /// Whether it still holds what it held when it was opened. Ask after reading it.
    pub fn is_intact(&self) -> bool {
        FileVersion::of(&self.file).is_some_and(|now| self.version.has_same_contents(&now))
    }
}
