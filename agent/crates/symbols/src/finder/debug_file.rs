//! Looks for the file that has the symbols which were stripped from another.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Finder;
use crate::debug_id::DebugId;
use crate::file::open_regular;
use crate::root::Root;

impl Finder {
    /// For the file that its process, whose root is `root`, knew as `path`.
    pub(crate) fn debug_file(
        &self,
        id: &DebugId,
        path: &[u8],
        root: Option<&Root>,
    ) -> Option<File> {
        let path = Path::new(OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)));
        let places = id.places(path);
        let mut here = Vec::new();
        if let Some(symfs) = self.symfs() {
            // Also a folder into which the files were simply copied, stripped or not.
            let loose = places.iter().map(PathBuf::as_path).chain([path]);
            here.extend(loose.clone().map(|place| self.rooted(place)));
            here.extend(loose.filter_map(|place| Some(symfs.join(place.file_name()?))));
        }
        here.extend(places.iter().cloned());
        for name in ["debug", "elf"] {
            here.extend(self.cached(id.build_id.as_deref(), name));
        }
        let inside = places.iter().filter_map(|place| root?.open(place));
        let downloaded = std::iter::once_with(|| self.download(id.build_id.as_deref()?)).flatten();
        let outside = here.into_iter().chain(downloaded).filter_map(|place| open_regular(&place));
        inside.chain(outside).find(|file| id.is_satisfied_by(file))
    }
}
