//! The stack sampler leaves isolated CPUs alone.

use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;
use runlag_testkit::guest::{Guest, Kernel};

use crate::scene::{RUNLAG, alone};

const SCRIPT: &str = "
mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup
echo +cpuset >cgroup.subtree_control; mkdir apart
echo 3 >apart/cpuset.cpus; echo isolated >apart/cpuset.cpus.partition; cd /out
runlag* agent --listen 127.0.0.1:0 --socket /tmp/socket --state-dir /tmp/state 2>log &
until grep -q 'metrics on' log; do kill -0 $!; sleep 0.2; done
# A timer is off the list while it fires.
for look in 1 2 3 4 5; do cat /proc/timer_list; done >timers";

#[test]
#[ignore = "boots a guest: cargo xtask test"]
fn host_only_the_sampler_does_not_tick_on_isolated_cpus() -> Result<()> {
    let _alone = alone();
    let guest = Guest::new(Kernel::V6_12).cpus(4).kernel_options("isolcpus=1 nohz_full=2");
    let script = SCRIPT.replace("runlag*", &RUNLAG.to_string());
    let finished = guest.program(RUNLAG.path()).run(&script)?;
    let timers = fs::read_to_string(finished.out.path().join("timers"))?;
    let sampled = timers.split("\ncpu: ").filter(|cpu| cpu.contains("perf_swevent_hrtimer"));
    assert_eq!(BTreeSet::from_iter(sampled.filter_map(|cpu| cpu.lines().next())), ["0"].into());
    Ok(())
}
