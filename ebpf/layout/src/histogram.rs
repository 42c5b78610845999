//! Histograms with bounds of the user's choice.

/// Slots in a host-wide histogram; the last takes whatever exceeds every bound.
pub const BUCKETS: usize = 32;
/// Slots in a cgroup's histogram.
pub const CGROUP_BUCKETS: usize = 8;

const TABLE_MICROSECONDS: usize = 1024;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Histogram {
    /// Nanoseconds; wraps.
    pub sum: u64,
    pub counts: [u64; BUCKETS],
}

/// Inclusive upper bounds, in whole microseconds.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Bounds<const N: usize> {
    /// Ascending nanoseconds, padded with a value that is above any duration.
    bounds: [u64; N],
    /// The bucket of each short duration: only those come often enough for their cost to matter.
    by_microsecond: [u8; TABLE_MICROSECONDS],
}

impl<const N: usize> Bounds<N> {
    pub fn new(given: &[u64]) -> Self {
        let given = &given[..given.len().min(N - 1)];
        let bucket = |micros: usize| given.partition_point(|&bound| bound < micros as u64 * 1000);
        Self {
            bounds: core::array::from_fn(|at| given.get(at).copied().unwrap_or(i64::MAX as u64)),
            by_microsecond: core::array::from_fn(|micros| bucket(micros) as u8),
        }
    }

    #[inline(always)]
    pub fn bucket(&self, nanoseconds: u64) -> usize {
        if nanoseconds <= (TABLE_MICROSECONDS as u64 - 1) * 1000 {
            // Divides by 1000 and rounds up, exactly in this range.
            let micros = (((nanoseconds + 999) * 4_294_968) >> 32) as usize;
            return usize::from(self.by_microsecond[masked(micros, TABLE_MICROSECONDS)]) % N;
        }
        masked(self.search(nanoseconds), N)
    }

    #[cold]
    #[inline(never)]
    fn search(&self, nanoseconds: u64) -> usize {
        let (mut bucket, mut step) = (0, N / 2);
        while step > 0 {
            let is_above =
                self.bounds[masked(bucket + step - 1, N)].wrapping_sub(nanoseconds) >> 63;
            bucket += is_above as usize * step;
            step /= 2;
        }
        bucket
    }
}

/// The compiler can prove these masks needless and would drop them, but verifiers cannot.
#[inline(always)]
fn masked(index: usize, length: usize) -> usize {
    core::hint::black_box(index) % length
}
