//! Which CPU `sample` traces next.

use rustc_hash::FxHashMap;

/// One window in so many goes round the CPUs, so that those where nothing waits are seen too.
const ROTATION_PERIOD: usize = 4;

#[derive(Default)]
pub struct Turns {
    windows: usize,
    /// Each CPU's total delay at the end of its last window.
    seen: FxHashMap<u32, u64>,
}

impl Turns {
    /// The one of `cpus` with the most delay since its last window. `delays` has each CPU's total.
    pub fn next(&self, cpus: &[u32], delays: &[u64]) -> Option<u32> {
        let since_last = |cpu: &&u32| {
            let total = delays.get(**cpu as usize).copied().unwrap_or(0);
            total.wrapping_sub(self.seen.get(cpu).copied().unwrap_or(0))
        };
        if self.windows.is_multiple_of(ROTATION_PERIOD) {
            return cpus.get(self.windows / ROTATION_PERIOD % cpus.len().max(1)).copied();
        }
        cpus.iter().max_by_key(since_last).copied()
    }

    pub fn end_window(&mut self, cpus: &[u32], delays: &[u64]) {
        self.windows += 1;
        self.seen.extend(cpus.iter().filter_map(|cpu| Some((*cpu, *delays.get(*cpu as usize)?))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_go_where_tasks_wait_and_every_cpu_gets_some() {
        let (cpus, mut turns, mut windows) = (Vec::from_iter(0..16), Turns::default(), [0; 16]);
        let mut delays = [0; 16];
        for _ in 0..640 {
            delays[3] += 9000;
            delays[7] += 1000;
            let cpu = turns.next(&cpus, &delays).unwrap();
            windows[cpu as usize] += 1;
            turns.end_window(&[cpu], &delays);
        }
        assert!(windows[3] > 400 && windows[7] > 40, "{windows:?}");
        assert_eq!(windows.iter().filter(|count| **count == 10).count(), 14, "{windows:?}");
    }
}
