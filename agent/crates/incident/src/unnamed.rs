//! Keeps where an incident's functions without a name are, and names them later.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use runlag_symbols::{Frame, Location, Runtime};

use crate::{Blocker, Incident, Stack};

impl Blocker {
    /// `frames` are those that its functions and stacks were made of.
    pub fn locate_unnamed<'a>(&mut self, frames: impl Iterator<Item = &'a Frame>) {
        let mut by_label = BTreeMap::<String, BTreeSet<Location>>::new();
        for frame in frames {
            if let Some(location) = frame.location() {
                by_label.entry(frame.to_string()).or_default().insert(location);
            }
        }
        // Two builds of a file can give one label to different functions.
        by_label.retain(|_, locations| locations.len() == 1);
        let only = |(label, mut locations): (_, BTreeSet<_>)| Some((label, locations.pop_first()?));
        self.unnamed_functions = by_label.into_iter().filter_map(only).collect();
        self.drop_unused_locations();
    }

    pub(crate) fn drop_unused_locations(&mut self) {
        let mut all = std::mem::take(&mut self.unnamed_functions);
        self.unnamed_functions = self.labels().filter_map(|it| all.remove_entry(it)).collect();
    }

    fn labels(&mut self) -> impl Iterator<Item = &mut String> {
        let frames = self.stacks.iter_mut().flat_map(|stack| &mut stack.frames);
        let common = self.common_function.iter_mut().map(|common| &mut common.name);
        self.functions.iter_mut().chain(frames).chain(common)
    }
}

impl Incident {
    /// Which threads of Java or Node ran, if that wrote no map, and how to get its functions' names.
    pub(crate) fn runtime_notes(&self) -> Vec<String> {
        let mut stacks = Vec::new();
        for blocker in self.summed_blockers() {
            let kept: f64 = blocker.stacks.iter().map(|stack| stack.share).sum();
            let time = |stack: &Stack| blocker.run_ns as f64 * stack.share / kept;
            stacks.extend(blocker.stacks.iter().map(|stack| (&stack.frames[..], time(stack))));
        }
        Runtime::notes(&stacks)
    }

    pub fn unnamed_functions(&self) -> impl Iterator<Item = &Location> {
        self.blockers
            .iter()
            .chain(&self.blocker_groups)
            .flat_map(|it| it.unnamed_functions.values())
    }

    pub fn name_functions(&mut self, names: &BTreeMap<Location, Arc<str>>) {
        for blocker in self.blockers.iter_mut().chain(&mut self.blocker_groups) {
            let locations = blocker.unnamed_functions.clone();
            for label in blocker.labels() {
                if let Some(name) = locations.get(label).and_then(|location| names.get(location)) {
                    *label = name.to_string();
                }
            }
            blocker.drop_unused_locations();
        }
    }
}

#[cfg(test)]
mod tests {
    use runlag_symbols::FunctionStart;

    use super::*;

    #[test]
    fn a_stored_function_is_named_later_unless_its_label_stands_for_two() {
        let frame = |build: u8, offset| Frame {
            file: Some("/bin/app".into()),
            build_id: Some(vec![build]),
            function: Some(FunctionStart { offset, address: offset, segment_address: 0 }),
            ..Frame::default()
        };
        let frames = [frame(1, 0x10), frame(1, 0x20), frame(2, 0x20), frame(1, 0x30)];
        let functions = frames[..2].iter().map(Frame::to_string).collect();
        let mut blocker = Blocker { functions, ..Blocker::default() };
        blocker.locate_unnamed(frames.iter());
        let stored =
            serde_json::to_string(&Incident { blockers: vec![blocker], ..Incident::default() });
        let mut incident: Incident = serde_json::from_str(&stored.unwrap()).unwrap();
        assert_eq!(incident.unnamed_functions().count(), 1);
        incident.name_functions(&frames.map(|it| (it.location().unwrap(), "work".into())).into());
        assert_eq!(incident.blockers[0].functions, ["work", "[app+0x20]"]);
        assert_eq!(incident.unnamed_functions().count(), 0);
    }
}
