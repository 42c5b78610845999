//! From the names in mapping records to code and symbols.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use runlag_decode::{Contents, Extent, Image, ImageId, ImageSpan, Sideband};
use runlag_perfdata::{Feature, Header};
use runlag_symbols::{Binary, Error, Finder, Kernel, KernelHints, Mapping, Symbol};
use runlag_text::escape;
use rustc_hash::FxHashMap;

use crate::Options;

const KERNEL: &[u8] = KernelHints::PATH;
const HOW_TO_GET_THE_KERNEL: &str = "record with `perf record --kcore`";

/// Puts `image` where `mapping` is.
pub fn place(mapping: &Mapping, image: ImageId) -> ImageSpan {
    let Mapping { span, offset, .. } = mapping;
    ImageSpan { start: span.start, len: span.end - span.start, offset: *offset, image }
}

pub struct Images {
    finder: Arc<Finder>,
    build_ids: FxHashMap<Vec<u8>, Vec<u8>>,
    known: FxHashMap<(Vec<u8>, Option<Vec<u8>>), ImageId>,
    hints: KernelHints,
    kernel: Option<LazyKernel>,
}

/// Looking for the kernel can mean reading all its symbols, which user-only trace never needs.
#[derive(Clone)]
pub struct LazyKernel(Arc<(Arc<Finder>, KernelHints, OnceLock<Kernel>)>);

impl LazyKernel {
    pub fn get(&self) -> &Kernel {
        let (finder, hints, kernel) = &*self.0;
        kernel.get_or_init(|| finder.kernel(hints))
    }
}

impl Images {
    pub fn new(header: &Header, kcore_dir: Option<PathBuf>, options: &Options) -> Self {
        let build_ids = header.build_ids().map(|it| (it.path.to_vec(), it.id.to_vec()));
        let build_ids: FxHashMap<_, _> = build_ids.collect();
        let hints = KernelHints {
            build_id: build_ids.get(KERNEL).cloned(),
            release: header.string(Feature::OSRELEASE).map(|it| escape(it).into_owned()),
            anchor: None,
            kcore_dir,
            vmlinux: options.vmlinux.clone(),
        };
        let finder = Arc::new(options.finder.clone());
        Self { finder, build_ids, known: FxHashMap::default(), hints, kernel: None }
    }

    pub fn kernel(&mut self) -> &LazyKernel {
        self.kernel.get_or_insert_with(|| {
            LazyKernel(Arc::new((self.finder.clone(), self.hints.clone(), OnceLock::new())))
        })
    }

    /// The images with this path: several, if the file was replaced during the recording.
    pub fn named(&self, path: &[u8]) -> impl Iterator<Item = ImageId> {
        self.known.iter().filter(move |((known, _), _)| known == path).map(|(_, id)| *id)
    }

    /// The kernel's mappings have no pid.
    pub fn map(&mut self, sideband: &mut Sideband, time: u64, pid: Option<u32>, mut map: Mapping) {
        if pid.is_none() {
            return self.map_kernel(sideband, time, map);
        }
        if map.path == b"[vdso]" {
            map.offset = 0;
            if map.span.start >> 32 == 0 && self.build_ids.contains_key(b"[vdso32]".as_slice()) {
                map.path = b"[vdso32]".to_vec();
            }
        }
        let build_id = map.build_id.take().or_else(|| self.build_ids.get(&map.path).cloned());
        let build_id = build_id.filter(|id| id.iter().any(|byte| *byte != 0));
        let image = *self.known.entry((map.path.clone(), build_id)).or_insert_with_key(
            |(path, build_id)| {
                let (finder, release) = (self.finder.clone(), self.hints.release.clone());
                let (name, path, build_id) = (escape(path), path.clone(), build_id.clone());
                sideband.add_image(Image::new(name, move || {
                    let binary =
                        open_file(&finder, &path, build_id.as_deref(), release.as_deref())?;
                    Ok(Box::new(FileImage(binary)))
                }))
            },
        );
        sideband.map(pid, time, place(&map, image));
    }

    /// Each module is an image of its own, for its name's sake, but all read the same memory.
    fn map_kernel(&mut self, sideband: &mut Sideband, time: u64, mut map: Mapping) {
        let is_main = map.path.starts_with(KERNEL);
        if is_main {
            self.hints.add_mapping(&map);
            map.path.truncate(KERNEL.len());
            // Where addresses are hidden from it, perf writes zeros.
            if map.span.start == 0 {
                map.span = 1 << 63..u64::MAX;
            }
        }
        map.offset = map.span.start;
        let kernel = self.kernel().clone();
        let image = *self.known.entry((map.path.clone(), None)).or_insert_with_key(|(path, _)| {
            sideband.add_image(Image::from_contents(escape(path), KernelImage { kernel, is_main }))
        });
        sideband.map(None, time, place(&map, image));
    }

    /// Gives the kernel all of its half of the addresses that is still free, as it also runs code
    /// that no record announces: BPF programs, trampolines, and modules loaded later.
    pub fn map_rest_of_kernel(&mut self, sideband: &mut Sideband) {
        let kernel = self.kernel().clone();
        let image = *self.known.entry((KERNEL.to_vec(), None)).or_insert_with(|| {
            sideband.add_image(Image::from_contents(
                escape(KERNEL),
                KernelImage { kernel, is_main: true },
            ))
        });
        sideband.fill(ImageSpan { start: 1 << 63, len: 1 << 63, offset: 1 << 63, image });
    }
}

fn open_file(
    finder: &Finder,
    path: &[u8],
    build_id: Option<&[u8]>,
    release: Option<&str>,
) -> Result<Binary, String> {
    if path.starts_with(b"//anon") || path.starts_with(b"/memfd:") || path == b"[heap]" {
        return Err("it was generated at run time; `perf inject --jit` can add such code".into());
    }
    let is_this_kernel = || {
        let own = std::fs::read_to_string("/proc/sys/kernel/osrelease");
        own.is_ok_and(|own| Some(own.trim_end()) == release)
    };
    let found = match finder.open(path, build_id) {
        Err(_) if path == b"[vdso]" && build_id.is_none() && is_this_kernel() => Finder::own_vdso(),
        found => found,
    };
    // The message will start with the file's name.
    found.map_err(|error| match error {
        Error::NotFound(_) | Error::NoFile => {
            "not found; pass --symfs with the folder that holds it".into()
        }
        Error::Unreadable(_, error) => format!("cannot be read: {error}"),
        Error::WrongBuild { found, wanted, .. } => {
            format!("this is another build, with the id {found} instead of {wanted}")
        }
    })
}

fn extent(symbol: &Symbol, bias: u64) -> Extent {
    let [start, end, entry] =
        [symbol.start, symbol.end, symbol.entry].map(|it| it.wrapping_sub(bias));
    Extent { start, end, entry, is_stub: symbol.is_stub, is_named: !symbol.raw_name.is_empty() }
}

/// Addressed by offsets in the file.
pub struct FileImage(pub Binary);

impl Contents for FileImage {
    fn code(&self, offset: u64) -> &[u8] {
        usize::try_from(offset).ok().and_then(|it| self.0.bytes().get(it..)).unwrap_or_default()
    }

    fn extent(&self, offset: u64) -> Option<Extent> {
        let address = self.0.address_of(offset)?;
        Some(extent(&self.0.symbols().at(address)?, address.wrapping_sub(offset)))
    }

    fn name(&self, start: u64) -> Option<String> {
        self.0.name_at_offset(start)
    }
}

/// Addressed as the kernel ran.
struct KernelImage {
    kernel: LazyKernel,
    is_main: bool,
}

impl Contents for KernelImage {
    fn code(&self, _: u64) -> &[u8] {
        &[]
    }

    fn read(&self, address: u64, limit: usize) -> Cow<'_, [u8]> {
        self.kernel.get().read(address, limit)
    }

    fn extent(&self, address: u64) -> Option<Extent> {
        Some(extent(&self.kernel.get().symbol_at(address)?, 0))
    }

    fn name(&self, start: u64) -> Option<String> {
        self.kernel.get().symbol_at(start)?.name()
    }

    fn problem(&self) -> Option<String> {
        let kernel = self.kernel.get();
        let problem = match kernel.has_code() && self.is_main {
            _ if kernel.is_memory() => return None,
            true => "a vmlinux lacks the kernel's changes to itself",
            false => "there is no copy of the kernel's memory",
        };
        Some(format!("{problem}; {HOW_TO_GET_THE_KERNEL}"))
    }
}
