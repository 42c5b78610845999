//! The files that traced code came from, and the functions in them.

use std::borrow::Cow;
use std::sync::{Mutex, OnceLock};

use runlag_sync::lock;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ImageId(pub(crate) u32);

/// An image's code and symbols, addressed by the offsets that its mappings use.
pub trait Contents: Send + Sync {
    /// The bytes from `offset` on, as far as they are contiguous.
    fn code(&self, offset: u64) -> &[u8];

    /// Up to `limit` bytes from `offset` on. An image that is not in memory has only this.
    fn read(&self, offset: u64, limit: usize) -> Cow<'_, [u8]> {
        let code = self.code(offset);
        Cow::Borrowed(&code[..code.len().min(limit)])
    }

    /// The stretch of a function's code that holds `offset`.
    fn extent(&self, _offset: u64) -> Option<Extent> {
        None
    }

    /// The printable name of the symbol that starts at `start`.
    fn name(&self, _start: u64) -> Option<String> {
        None
    }

    /// Why code may be missing although the image could be opened.
    fn problem(&self) -> Option<String> {
        None
    }
}

impl Contents for Vec<u8> {
    fn code(&self, offset: u64) -> &[u8] {
        usize::try_from(offset).ok().and_then(|offset| self.get(offset..)).unwrap_or_default()
    }
}

/// One stretch of a function's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub start: u64,
    pub end: u64,
    /// Where the function is entered: `start`, unless the compiler moved this part away as cold.
    pub entry: u64,
    /// A PLT entry or a thunk, which only passes control on.
    pub is_stub: bool,
    /// False where only unwind tables tell of the function.
    pub is_named: bool,
}

type Opened = Result<Box<dyn Contents>, String>;

/// A file of code, opened when the trace first reaches it.
pub struct Image {
    name: String,
    open: Box<dyn Fn() -> Opened + Send + Sync>,
    opened: OnceLock<Opened>,
}

impl Image {
    /// `name` must be printable. `open` fails with a reason that users will read.
    pub fn new(name: impl Into<String>, open: impl Fn() -> Opened + Send + Sync + 'static) -> Self {
        Self { name: name.into(), open: Box::new(open), opened: OnceLock::new() }
    }

    pub fn from_contents(name: impl Into<String>, contents: impl Contents + 'static) -> Self {
        let opened = OnceLock::from(Ok(Box::new(contents) as Box<dyn Contents>));
        Self { opened, ..Self::new(name, || Err(String::new())) }
    }

    pub fn from_bytes(name: impl Into<String>, bytes: Vec<u8>) -> Self {
        Self::from_contents(name, bytes)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn contents(&self) -> Option<&dyn Contents> {
        self.opened.get_or_init(&self.open).as_deref().ok()
    }

    /// Why code is missing, if the image knows.
    pub fn problem(&self) -> Option<String> {
        match self.opened.get_or_init(&self.open) {
            Ok(contents) => contents.problem(),
            Err(reason) => Some(reason.clone()),
        }
    }
}

/// A function of some image. Numbers are small, and differ from one run to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function(pub(crate) u32);

impl Function {
    /// Code that no symbol covers.
    pub const UNKNOWN: Self = Self(0);
    const STUB: u32 = 1;
    const NAMED: u32 = 2;
    const WATCHED: u32 = 4;
    /// Even its calls that take no time are wanted. With this bit it is too large for a run's
    /// effect, so its calls leave the fast path, which would only count them.
    const ALWAYS_WATCHED: u32 = 1 << 31 | Self::WATCHED;

    pub fn index(self) -> usize {
        (self.0 << 1 >> 4) as usize
    }

    /// Good for looking the function up. Its flags are lost.
    pub(crate) fn from_index(index: usize) -> Self {
        Self((index as u32) << 3)
    }

    pub(crate) fn is_stub(self) -> bool {
        self.0 & Self::STUB != 0
    }

    /// See [`Sideband::watch`](crate::Sideband::watch).
    #[inline(always)]
    pub fn is_watched(self) -> bool {
        self.0 & Self::WATCHED != 0
    }

    pub(crate) fn is_named(self) -> bool {
        self.0 & Self::NAMED != 0
    }
}

/// A function's image and the offset of its entry; with no image, its address.
pub(crate) type Entry = (Option<ImageId>, u64);

/// Numbers the functions that any thread meets.
#[derive(Default)]
pub(crate) struct Functions(Mutex<(FxHashMap<Entry, Function>, Vec<Entry>)>);

impl Functions {
    pub fn number(
        &self,
        entry: Entry,
        extent: Option<&Extent>,
        watched_from: impl FnOnce() -> Option<u64>,
    ) -> Function {
        let flags = extent.map_or(0, |it| {
            (u32::from(it.is_stub) * Function::STUB) | (u32::from(it.is_named) * Function::NAMED)
        });
        let (numbers, entries) = &mut *lock(&self.0);
        *numbers.entry(entry).or_insert_with(|| {
            entries.push(entry);
            let watch = match watched_from() {
                None => 0,
                Some(0) => Function::ALWAYS_WATCHED,
                Some(_) => Function::WATCHED,
            };
            Function((entries.len() as u32) << 3 | flags | watch)
        })
    }

    pub fn entry(&self, function: Function) -> Option<Entry> {
        let (_, entries) = &*lock(&self.0);
        entries.get(function.index().checked_sub(1)?).copied()
    }
}
