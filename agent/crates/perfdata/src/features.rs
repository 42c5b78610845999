//! The feature sections that runlag reads or writes. A damaged one reads as far as it is sound.

use std::iter;

use runlag_text::until_nul;

use crate::bytes::Put;
use crate::constants::{PERF_RECORD_MISC_BUILD_ID_SIZE, PERF_RECORD_MISC_CPUMODE_MASK};
use crate::{Feature, Header};

/// The build id that a file had when it was recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BuildId<'a> {
    pub path: &'a [u8],
    /// Before Linux 5.11, perf filled shorter ids with zeros to 20 bytes.
    pub id: &'a [u8],
    /// `PERF_RECORD_MISC_KERNEL`, `PERF_RECORD_MISC_USER`, or one of the guest modes.
    pub cpu_mode: u16,
}

impl Header {
    pub fn feature(&self, feature: Feature) -> Option<&[u8]> {
        self.features.get(&feature).map(Vec::as_slice)
    }

    pub fn set_feature(&mut self, feature: Feature, section: Vec<u8>) {
        self.features.insert(feature, section);
    }

    /// The value of `HOSTNAME`, `OSRELEASE`, `VERSION`, `ARCH`, `CPUDESC` or `CPUID`.
    pub fn string(&self, feature: Feature) -> Option<&[u8]> {
        self.cursor(self.feature(feature)?).sized_string()
    }

    pub fn set_string(&mut self, feature: Feature, text: &[u8]) {
        let mut section = Vec::new();
        section.sized_string(text);
        self.set_feature(feature, section);
    }

    /// The words of the command that made the recording.
    pub fn command_line(&self) -> impl Iterator<Item = &[u8]> {
        let mut section = self.cursor(self.feature(Feature::CMDLINE).unwrap_or_default());
        let count = section.u32().unwrap_or(0);
        iter::from_fn(move || section.sized_string()).take(count as usize)
    }

    /// The number of CPUs: available, and online.
    pub fn cpus(&self) -> Option<(u32, u32)> {
        let mut section = self.cursor(self.feature(Feature::NRCPUS)?);
        Some((section.u32()?, section.u32()?))
    }

    pub fn set_cpus(&mut self, available: u32, online: u32) {
        self.set_feature(Feature::NRCPUS, [available, online].map(u32::to_le_bytes).concat());
    }

    /// The times of the first and the last sample.
    pub fn sample_times(&self) -> Option<(u64, u64)> {
        let mut section = self.cursor(self.feature(Feature::SAMPLE_TIME)?);
        Some((section.u64()?, section.u64()?))
    }

    pub fn set_sample_times(&mut self, first: u64, last: u64) {
        self.set_feature(Feature::SAMPLE_TIME, [first, last].map(u64::to_le_bytes).concat());
    }

    /// Each PMU's number and name.
    pub fn pmus(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let mut section = self.cursor(self.feature(Feature::PMU_MAPPINGS).unwrap_or_default());
        let count = section.u32().unwrap_or(0);
        iter::from_fn(move || Some((section.u32()?, section.sized_string()?))).take(count as usize)
    }

    pub fn set_pmus(&mut self, pmus: &[(u32, &str)]) {
        let mut section = Vec::new();
        section.u32(pmus.len() as u32);
        for (number, name) in pmus {
            section.u32(*number).sized_string(name.as_bytes());
        }
        self.set_feature(Feature::PMU_MAPPINGS, section);
    }

    pub fn build_ids(&self) -> impl Iterator<Item = BuildId<'_>> {
        let mut section = self.cursor(self.feature(Feature::BUILD_ID).unwrap_or_default());
        iter::from_fn(move || {
            let (_kind, misc, size) = (section.u32()?, section.u16()?, section.u16()?);
            let (_pid, id) = (section.u32()?, section.take(24)?);
            let length = if misc & PERF_RECORD_MISC_BUILD_ID_SIZE == 0 { 20 } else { id[20] };
            Some(BuildId {
                path: until_nul(section.take(size.checked_sub(36)?.into())?),
                id: &id[..length.min(20).into()],
                cpu_mode: misc & PERF_RECORD_MISC_CPUMODE_MASK,
            })
        })
    }

    pub fn add_build_id(&mut self, BuildId { path, id, cpu_mode }: BuildId) {
        let padded = (path.len() + 1).next_multiple_of(64);
        let section = self.features.entry(Feature::BUILD_ID).or_default();
        section.u32(0).u16(cpu_mode | PERF_RECORD_MISC_BUILD_ID_SIZE).u16(36 + padded as u16);
        section.u32(u32::MAX).fixed(id, 20).u32(id.len().min(20) as u32).fixed(path, padded);
    }
}
