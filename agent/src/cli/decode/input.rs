//! The options that say which trace to read.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use runlag_decode::pt::Config;
use runlag_text::escape;
use runlag_tracefile::{Input, Options, RawImage};

use crate::cli::exit::Usage;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Raw {
    /// Intel PT
    Pt,
}

#[derive(clap::Args)]
pub struct InputArgs {
    /// The trace to read: a perf.data file or a CoreSight snapshot folder; - is standard input
    #[arg(short, long, value_name = "PATH", default_value = "perf.data")]
    input: PathBuf,
    /// Read the input as raw trace bytes, not perf.data; give its code with --image
    #[arg(long, value_name = "PROTOCOL")]
    raw: Option<Raw>,
}

#[derive(clap::Args, Default)]
pub struct ImageArgs {
    /// Look for programs and libraries under this folder instead of /
    #[arg(long, value_name = "DIR", conflicts_with = "raw")]
    symfs: Option<PathBuf>,
    /// The kernel's vmlinux, for kernel trace that was recorded without `perf record --kcore`
    #[arg(short = 'k', long, value_name = "FILE", conflicts_with = "raw")]
    vmlinux: Option<PathBuf>,
    /// With --raw: FILE holds code that was loaded at the hexadecimal address ADDR; may be repeated
    #[arg(long, value_name = "FILE@ADDR", requires = "raw", value_parser = parse_image)]
    image: Vec<RawImage>,
}

fn parse_image(text: &str) -> Result<RawImage, String> {
    let (path, address) =
        text.rsplit_once('@').ok_or("expected FILE@ADDR, such as a.bin@0x1000")?;
    let digits = address.strip_prefix("0x").or(address.strip_prefix("0X")).unwrap_or(address);
    let address = u64::from_str_radix(digits, 16)
        .map_err(|_| "ADDR must be a hexadecimal address, such as 0x1000")?;
    Ok(RawImage { path: path.into(), address })
}

impl ImageArgs {
    pub fn new(symfs: Option<PathBuf>, vmlinux: Option<PathBuf>) -> Self {
        Self { symfs, vmlinux, ..Self::default() }
    }

    pub fn options(&self) -> Result<Options> {
        if let Some(symfs) = self.symfs.as_deref().filter(|symfs| !symfs.is_dir()) {
            bail!("--symfs: {} is not a folder", printable(symfs));
        }
        if let Some(vmlinux) = self.vmlinux.as_deref().filter(|vmlinux| !vmlinux.is_file()) {
            bail!("--vmlinux: {} is not a file", printable(vmlinux));
        }
        let options = Options::new(crate::cli::symbol_files::finder(self.symfs.as_deref()));
        Ok(Options { vmlinux: self.vmlinux.clone(), ..options })
    }
}

fn printable(path: &Path) -> String {
    escape(path.as_os_str().as_encoded_bytes()).into_owned()
}

impl InputArgs {
    pub fn name(&self) -> String {
        if self.input == Path::new("-") { "standard input".into() } else { printable(&self.input) }
    }

    pub fn open(&self, images: &ImageArgs, options: &Options) -> Result<Input> {
        if self.input == Path::new("-") && io::stdin().is_terminal() {
            bail!(Usage("standard input is a terminal; pipe a trace in, or pass -i FILE".into()));
        }
        let config = Config { is_very_quick: options.is_very_quick, ..Config::default() };
        let input = match self.raw {
            Some(Raw::Pt) => runlag_tracefile::open_raw_pt(&self.input, &images.image, config),
            None => runlag_tracefile::open(&self.input, options),
        };
        let input = input.with_context(|| self.name())?;
        input.notes.iter().for_each(|note| log::warn!("{note}"));
        Ok(input)
    }
}
