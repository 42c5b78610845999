//! What the trace leaves out: which code was at each address, and which thread ran it.
//!
//! Facts are added in time order, and can then be asked for at any time, from any thread.

mod layout;
mod live;
mod tasks;
mod text_pokes;

use std::borrow::Cow;

use rustc_hash::FxHashMap;

pub use self::layout::ImageSpan;
use self::layout::Layout;
pub(crate) use self::tasks::Switch;
use self::tasks::Tasks;
pub use self::tasks::Thread;
use self::text_pokes::TextPokes;
use crate::image::Functions;
use crate::{Function, Image, ImageId, Range, isa};

#[derive(Default)]
pub struct Sideband {
    images: Vec<Image>,
    pub(crate) functions: Functions,
    /// What every process sees: the kernel, or the images of a bare buffer.
    shared: Layout,
    text_pokes: TextPokes,
    /// One for each fork and exec.
    layouts: Vec<Layout>,
    processes: FxHashMap<u32, Vec<(u64, u32)>>,
    tasks: Tasks,
    pub(crate) has_every_switch: bool,
    switch_address: Option<u64>,
    watch: Option<live::Watch>,
    pub(crate) shortest_watched: u64,
}

/// The memory that a thread sees, for as long as no code in it is replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Space {
    /// One more than the layout's index, or 0.
    pub(crate) program: u32,
    version: u32,
    shared_version: u32,
    text_pokes: u32,
}

/// Addresses that hold the same code in every space where they have the same `Region`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Region {
    pub start: u64,
    pub end: u64,
    pub image: ImageId,
    pub bias: u64,
    /// The state of the shared layout, for a region of it.
    pub shared: Option<(u32, u32)>,
}

/// An address as a position in an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub image: ImageId,
    pub offset: u64,
}

/// The value that was set last by `time` or else the first, and when the next is set.
fn in_force<T>(history: &[(u64, T)], time: u64) -> Option<(&T, u64)> {
    let next = history.partition_point(|(since, _)| *since <= time).max(1);
    Some((&history.get(next - 1)?.1, history.get(next).map_or(u64::MAX, |(since, _)| *since)))
}

impl Sideband {
    pub fn add_image(&mut self, image: Image) -> ImageId {
        self.images.push(image);
        ImageId(self.images.len() as u32 - 1)
    }

    pub fn image(&self, id: ImageId) -> &Image {
        &self.images[id.0 as usize]
    }

    /// Maps code into the process `pid`, or into every address space.
    pub fn map(&mut self, pid: Option<u32>, time: u64, mapping: ImageSpan) {
        let Some(pid) = pid else { return self.shared.map(time, mapping) };
        let index = self.latest_layout(pid).unwrap_or_else(|| self.start(pid, time, None));
        self.layouts[index].map(time, mapping);
    }

    /// Maps code into every address space, wherever nothing of the kind has been mapped.
    pub fn fill(&mut self, mapping: ImageSpan) {
        self.shared.fill(mapping);
    }

    pub fn fork(&mut self, parent: Thread, child: Thread, time: u64) {
        self.inherit_name(parent, child, time);
        if child.pid != parent.pid {
            self.start(child.pid, time, self.latest_layout(parent.pid));
        }
    }

    pub fn exec(&mut self, pid: u32, time: u64) {
        self.start(pid, time, None);
    }

    /// The kernel replaced the bytes `old` at `address` with `new`.
    pub fn text_poke(&mut self, time: u64, address: u64, old: &[u8], new: &[u8]) {
        self.text_pokes.add(time, address, old, new);
    }

    /// Where the kernel's `__switch_to` starts: a branch there is the exact place of a switch.
    pub fn set_switch_address(&mut self, address: u64) {
        self.switch_address = Some(address);
    }

    /// Branches can be paired with switch records only if no switch goes unrecorded.
    pub(crate) fn switch_address(&self) -> Option<u64> {
        self.switch_address.filter(|_| self.has_every_switch)
    }

    fn latest_layout(&self, pid: u32) -> Option<usize> {
        Some(self.processes.get(&pid)?.last()?.1 as usize)
    }

    fn start(&mut self, pid: u32, time: u64, parent: Option<usize>) -> usize {
        let index = self.layouts.len();
        self.layouts.push(parent.map(|parent| self.layouts[parent].clone()).unwrap_or_default());
        self.processes.entry(pid).or_default().push((time, index as u32));
        index
    }

    /// What the process `pid` sees at `time`, and when that next changes.
    pub fn space(&self, pid: Option<u32>, time: u64) -> (Space, u64) {
        let (shared_version, shared_until) = self.shared.version(time);
        let (text_pokes, text_until) = self.text_pokes.done(time);
        let space = Space { program: 0, version: 0, shared_version, text_pokes };
        let until = shared_until.min(text_until);
        match pid.and_then(|pid| in_force(self.processes.get(&pid)?, time)) {
            Some((&index, next_exec)) => {
                let (version, next_map) = self.layouts[index as usize].version(time);
                (Space { program: index + 1, version, ..space }, until.min(next_exec).min(next_map))
            }
            None => (space, until),
        }
    }

    pub(crate) fn region(&self, space: Space, address: u64) -> Option<Region> {
        let own = space.program.checked_sub(1).and_then(|index| self.layouts.get(index as usize));
        let ((range, (image, bias)), shared) =
            match own.and_then(|layout| layout.find(space.version, address)) {
                Some(found) => (found, None),
                None => (
                    self.shared.find(space.shared_version, address)?,
                    Some((space.shared_version, space.text_pokes)),
                ),
            };
        Some(Region { start: range.start, end: range.end, image, bias, shared })
    }

    pub fn place(&self, space: Space, address: u64) -> Option<Place> {
        let region = self.region(space, address)?;
        Some(Place { image: region.image, offset: address.wrapping_sub(region.bias) })
    }

    /// Where a function starts: in an image, or else at a bare address.
    pub fn entry(&self, function: Function) -> Option<(Option<ImageId>, u64)> {
        self.functions.entry(function)
    }

    /// Up to `limit` bytes of `region` from `address` on.
    pub(crate) fn code(&self, region: &Region, address: u64, limit: usize) -> Cow<'_, [u8]> {
        let limit = (region.end - address).min(limit as u64) as usize;
        let contents = self.image(region.image).contents();
        let offset = address.wrapping_sub(region.bias);
        let mut code = contents.map(|contents| contents.read(offset, limit)).unwrap_or_default();
        if let Some((_, done)) = region.shared
            && self.text_pokes.near(address, limit).next().is_some()
        {
            self.text_pokes.apply(done, address, code.to_mut(), limit);
        }
        code
    }

    /// Up to `limit` bytes from `address` on, across neighbouring mappings.
    pub fn read(&self, space: Space, address: u64, limit: usize) -> Cow<'_, [u8]> {
        let mut code = Cow::Borrowed(&[][..]);
        while code.len() < limit {
            let next = address.wrapping_add(code.len() as u64);
            let Some(region) = self.region(space, next) else { break };
            match self.code(&region, next, limit - code.len()) {
                more if more.is_empty() => break,
                more if code.is_empty() => code = more,
                more => code.to_mut().extend_from_slice(&more),
            }
        }
        code
    }

    /// Calls `visit` with the address and bytes of each instruction of `range`, while it says yes.
    pub fn instructions(
        &self,
        space: Space,
        range: &Range,
        mut visit: impl FnMut(u64, &[u8]) -> bool,
    ) {
        let code = self.read(space, range.start, range.len.into());
        let mut done = 0;
        isa::scan(range.mode, range.start, &code, |instruction| {
            let start = done;
            done += usize::from(instruction.len);
            visit(range.start.wrapping_add(start as u64), &code[start..done])
        });
    }
}
