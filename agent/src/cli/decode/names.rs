//! Addresses and functions as text. Each is worked out once.

use std::rc::Rc;

use runlag_decode::{Function, ImageId, Place, Sideband, Space};
use runlag_sched::print::Put;
use runlag_symbols::UNKNOWN;
use rustc_hash::FxHashMap;

use super::labels::PutTrace;

const MAX_LOCATIONS: usize = 1 << 18;
const RECENT_BITS: u32 = 14;
/// Fewer take less time than starting a thread.
const NAMES_PER_THREAD: usize = 256;

/// An address in a space, and its text.
type Recent = (Option<(u64, Space)>, Rc<[u8]>);

#[derive(Clone)]
pub struct FunctionName<'a> {
    /// Its symbol, or else its file and offset.
    pub name: String,
    pub image: Option<&'a str>,
    /// `,"function":…,"dso":…`
    pub json: String,
}

pub struct Names<'a> {
    sideband: &'a Sideband,
    is_json: bool,
    functions: Vec<Option<FunctionName<'a>>>,
    symbols: FxHashMap<(ImageId, u64), Option<String>>,
    locations: FxHashMap<(u64, Option<Place>), Rc<[u8]>>,
    recent: Vec<Recent>,
}

impl<'a> Names<'a> {
    pub fn new(sideband: &'a Sideband, is_json: bool) -> Self {
        let (symbols, locations) = Default::default();
        Self { sideband, is_json, functions: Vec::new(), symbols, locations, recent: Vec::new() }
    }

    #[inline]
    pub fn function(&mut self, function: Function) -> &FunctionName<'a> {
        if self.functions.len() <= function.index() {
            self.functions.resize(function.index() + 1, None);
        }
        self.functions[function.index()]
            .get_or_insert_with(|| name_function(self.sideband, function))
    }

    /// Demangling a large program's names is worth sharing out.
    pub fn all_functions(&self, functions: &[Function], threads: usize) -> Vec<FunctionName<'a>> {
        let sideband = self.sideband;
        let name = move |part: &[Function]| {
            Vec::from_iter(part.iter().map(|function| name_function(sideband, *function)))
        };
        let mut parts = functions.chunks(functions.len().div_ceil(threads).max(NAMES_PER_THREAD));
        let first = parts.next().unwrap_or_default();
        std::thread::scope(|scope| {
            let workers = Vec::from_iter(parts.map(|part| scope.spawn(move || name(part))));
            let others = workers.into_iter().flat_map(|worker| {
                worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            name(first).into_iter().chain(others).collect()
        })
    }

    /// `ADDRESS SYMBOL+OFFSET (FILE)` as in perf, or a JSON object.
    #[inline]
    pub fn location(&mut self, space: Space, address: u64) -> &[u8] {
        let slot = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS)) as usize;
        if self.recent.is_empty() {
            self.recent = vec![Recent::default(); 1 << RECENT_BITS];
        }
        if self.recent[slot].0 != Some((address, space)) {
            self.recent[slot] = (Some((address, space)), self.look_up(space, address));
        }
        &self.recent[slot].1
    }

    #[inline(never)]
    fn look_up(&mut self, space: Space, address: u64) -> Rc<[u8]> {
        if self.locations.len() >= MAX_LOCATIONS {
            self.locations.clear();
        }
        let place = self.sideband.place(space, address).filter(|_| address != 0);
        let text = self.locations.entry((address, place)).or_insert_with(|| {
            let image = place.map(|place| self.sideband.image(place.image));
            let symbol = place.zip(image.and_then(|image| image.contents())).and_then(
                |(place, contents)| {
                    let start = contents.extent(place.offset)?.start;
                    let name = self
                        .symbols
                        .entry((place.image, start))
                        .or_insert_with(|| contents.name(start));
                    Some((name.as_deref()?, place.offset.wrapping_sub(start)))
                },
            );
            describe(address, symbol, image.map(|image| image.name()), self.is_json).into()
        });
        text.clone()
    }
}

fn describe(
    address: u64,
    symbol: Option<(&str, u64)>,
    image: Option<&str>,
    is_json: bool,
) -> Vec<u8> {
    let mut text = Vec::new();
    if is_json {
        text.text("{\"address\":").json_address(address);
        text.text(",\"symbol\":").json(&symbol.map(|(name, _)| name));
        text.text(",\"offset\":").json_number(symbol.map(|(_, offset)| offset));
        text.text(",\"dso\":").json(&image).text("}");
    } else {
        match (text.hex(address, 16).text(" "), symbol) {
            (text, Some((name, offset))) => text.text(name).text("+0x").hex(offset, 0),
            (text, None) => text.text(UNKNOWN),
        };
        text.text(" (").text(image.unwrap_or(UNKNOWN)).text(")");
    }
    text
}

#[cold]
fn name_function(sideband: &Sideband, function: Function) -> FunctionName<'_> {
    let entry = sideband.entry(function);
    let image = entry.and_then(|(image, _)| Some(sideband.image(image?)));
    let name = match (image, entry) {
        (Some(image), Some((_, offset))) => {
            image.contents().and_then(|it| it.name(offset)).unwrap_or_else(|| {
                format!("{}+{offset:#x}", image.name().rsplit('/').next().unwrap_or_default())
            })
        }
        (None, Some((_, address))) => format!("{address:#x}"),
        _ => UNKNOWN.into(),
    };
    let image = image.map(|image| image.name());
    let json =
        format!(",\"function\":{},\"dso\":{}", serde_json::json!(name), serde_json::json!(image));
    FunctionName { name, image, json }
}
