//! workloads/tricks.c, in its several builds.

use anyhow::Result;

use super::{compile, cross_sysroot};
use crate::run::{Arch, Program};

pub const SOURCE: &str = include_str!("../../workloads/tricks.c");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    /// Position independent, with PLT stubs that are bound at their first call.
    Dynamic,
    /// At other addresses than the rest. It reports no stacks: its unwinder is slow to start.
    Static,
    /// Dynamic, with retpolines and return thunks on x86, pointer authentication on arm64, and
    /// A32 in place of T32 on 32-bit Arm.
    Special,
}

#[derive(Clone, Copy, Debug)]
pub struct Tricks {
    pub arch: Arch,
    pub build: Build,
    pub threads: u32,
    /// A forked child does a round and then executes this build. Two dynamic builds lie at the
    /// same addresses.
    pub child: Option<Build>,
}

impl Tricks {
    pub fn program(self) -> Result<Program> {
        let mut arguments = vec!["1".into(), self.threads.to_string().into()];
        if let Some(build) = self.child {
            let child = Self { build, threads: 1, child: None, ..self }.program()?;
            arguments.extend([self.arch.emulator().into(), child.path.into()]);
            arguments.extend(child.arguments);
        }
        let (name, flags): (_, &[&str]) = match (self.build, self.arch) {
            (Build::Dynamic, _) => ("tricks", &["-funwind-tables"]),
            (Build::Special, Arch::Arm32) => ("tricks-special", &["-funwind-tables", "-marm"]),
            (Build::Static, _) => ("tricks-static", &["-static", "-DNO_UNWINDER"]),
            (Build::Special, Arch::Arm64) => {
                ("tricks-special", &["-march=armv8.3-a", "-mbranch-protection=pac-ret"])
            }
            (Build::Special, _) => {
                ("tricks-special", &["-mindirect-branch=thunk", "-mfunction-return=thunk"])
            }
        };
        let path = compile(self.arch, name, &[("tricks.c", SOURCE)], flags)?;
        let sysroot = cross_sysroot(self.arch).map(Into::into);
        Ok(Program { arch: self.arch, path, arguments, sysroot, block_limit: i32::MAX })
    }
}
