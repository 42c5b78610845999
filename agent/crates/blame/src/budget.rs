//! How many of the flight recorder's records are read.

/// Past this, only the latest part of the busiest CPUs' records is read.
pub const RECORDS_PER_SECOND: u64 = 120_000;

/// The most records to read of any CPU, so that all together stay within `budget` and quiet CPUs are
/// read in full.
pub fn limit_per_cpu(backlogs: &[u64], mut budget: u64) -> u64 {
    let mut backlogs = backlogs.to_vec();
    backlogs.sort_unstable();
    for (index, &backlog) in backlogs.iter().enumerate() {
        let even_share = budget / (backlogs.len() - index) as u64;
        if backlog > even_share {
            return even_share;
        }
        budget -= backlog;
    }
    u64::MAX
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_cpus_share_what_the_quiet_ones_leave() {
        assert_eq!(limit_per_cpu(&[5000, 10, 0, 900], 1010), 500);
        assert_eq!(limit_per_cpu(&[500, 10, 0, 500], 1010), u64::MAX);
    }
}
