//! Where the commands look for symbols.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use runlag_symbols::{Finder, Location};

use super::debuginfod::Debuginfod;
use crate::support::path::shown;

/// Looks below `symfs`, on this host, and on the servers that `DEBUGINFOD_URLS` names.
pub fn finder(symfs: Option<&Path>) -> Finder {
    let finder = Finder::new(symfs);
    match Debuginfod::from_environment() {
        Some(servers) => finder.with_downloader(Arc::new(servers)),
        None => finder,
    }
}

/// For the commands that show the agent's stacks.
#[derive(clap::Args)]
pub struct SymbolArgs {
    /// Name the functions that the agent could not, from the programs or debug files below this
    /// folder. The servers in DEBUGINFOD_URLS are asked too
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
}

impl SymbolArgs {
    pub fn names<'a>(
        &self,
        locations: impl Iterator<Item = &'a Location>,
    ) -> Result<BTreeMap<Location, Arc<str>>> {
        if let Some(symfs) = &self.symfs {
            ensure!(symfs.is_dir(), "--symfs: {} is not a folder", shown(symfs));
        }
        Ok(finder(self.symfs.as_deref()).name_locations(locations))
    }
}
