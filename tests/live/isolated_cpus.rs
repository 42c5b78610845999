//! The stack sampler leaves isolated CPUs alone.

use std::fs;

use anyhow::Result;
use runlag_testkit::guest::{Guest, Kernel};

use crate::scene::{RUNLAG, alone};

const SCRIPT: &str = "
mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup
echo +cpuset >cgroup.subtree_control; mkdir apart
echo 3 >apart/cpuset.cpus; echo isolated >apart/cpuset.cpus.partition; cd /out
runlag* agent --sample-rate 500 --listen 127.0.0.1:0 --socket /tmp/socket --state-dir /tmp/state 2>log &
until grep -q 'metrics on' log; do kill -0 $!; sleep 0.2; done
grep LOC: /proc/interrupts >ticks; sleep 2; grep LOC: /proc/interrupts >>ticks";

#[test]
#[ignore = "boots a guest: cargo xtask test"]
fn host_only_the_sampler_does_not_tick_on_isolated_cpus() -> Result<()> {
    let _alone = alone();
    let guest = Guest::new(Kernel::V6_12).cpus(4).kernel_options("isolcpus=1 nohz_full=2");
    let script = SCRIPT.replace("runlag*", &RUNLAG.to_string());
    let finished = guest.program(RUNLAG.path()).run(&script)?;
    let ticks = fs::read_to_string(finished.out.path().join("ticks"))?;
    let counts: Vec<u64> = ticks.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let timer_interrupts = [0, 1, 2, 3].map(|cpu| counts[4 + cpu] - counts[cpu]);
    // The sampler would make 1,000.
    assert_eq!(timer_interrupts.map(|it| it > 100), [true, false, false, false], "{ticks}");
    Ok(())
}
