//! A blocker and its stacks in plain words.

use std::fmt::{self, Display, Formatter};

use crate::{Blocker, CommonFunction, FunctionSource, Stack};

/// How many of the innermost frames are shown: the kernel's where the program's follow, and others.
const KERNEL_FRAMES: usize = 3;
const FRAMES: usize = 6;

/// Such as `xz[51] in /batch`, or `cc1 ×12 in /build`.
impl Display for Blocker {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let Some(tasks @ 2..) = self.tasks else {
            return out.write_str(&self.task.with_location());
        };
        write!(out, "{} ×{tasks}", self.task.comm.as_deref().unwrap_or("?"))?;
        self.task.location().map_or(Ok(()), |location| write!(out, " in {location}"))
    }
}

impl Blocker {
    /// The end of a verdict. A function that a minority of samples have is never named.
    pub(super) fn activity(&self, source: Option<FunctionSource>) -> Option<String> {
        if let (Some(CommonFunction { name, samples }), Some(all)) =
            (&self.common_function, self.samples)
        {
            return Some(format!(
                ", which was running {name} ({samples} of {})",
                super::samples(all)
            ));
        }
        // Hardware trace has no samples, and older incidents did not count theirs.
        let busiest = self.stacks.first()?;
        let name = busiest.frames.first().filter(|name| *name != runlag_symbols::UNKNOWN)?;
        if busiest.share > 0.5 {
            Some(format!(", which was running {name}"))
        } else if source == Some(FunctionSource::HardwareTrace) {
            Some(format!(", whose busiest function was {name} ({:.0}%)", busiest.share * 100.0))
        } else {
            None
        }
    }
}

/// However deep it is in the kernel, the program's own frames are shown.
impl Display for Stack {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let parts = self.kernel_frames.and_then(|count| self.frames.split_at_checked(count));
        let shown = match parts {
            None => innermost(&self.frames, usize::MAX),
            Some((only, []) | ([], only)) => innermost(only, FRAMES),
            Some((kernel, user)) => {
                [innermost(kernel, KERNEL_FRAMES), innermost(user, FRAMES)].concat()
            }
        };
        out.write_str(&shown.join(" < "))
    }
}

fn innermost(frames: &[String], count: usize) -> Vec<&str> {
    let mut shown = Vec::from_iter(frames.iter().take(count).map(String::as_str));
    if frames.len() > count {
        shown.push("…");
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stack(frames: &str, kernel_frames: Option<usize>) -> Stack {
        Stack { share: 0.2, frames: frames.split(' ').map(String::from).collect(), kernel_frames }
    }

    #[test]
    fn a_stack_that_is_deep_in_the_kernel_still_shows_the_program() {
        let frames = "a b c d e f g write main";
        assert_eq!(stack(frames, Some(7)).to_string(), "a < b < c < … < write < main");
        assert_eq!(stack(frames, Some(9)).to_string(), "a < b < c < d < e < f < …");
        assert!(stack(frames, None).to_string().ends_with("g < write < main"));
    }

    #[test]
    fn one_sample_in_five_is_not_what_a_blocker_was_running() {
        let blocker = Blocker { stacks: vec![stack("hash", None)], ..Blocker::default() };
        assert_eq!(blocker.activity(Some(FunctionSource::StackSamples)), None);
    }
}
