//! Recordings that perf makes in guests. They are cached until their script changes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use runlag_testkit::guest::{Guest, Kernel};
use runlag_testkit::tools;
use xshell::cmd;

/// Starts tasks that sleep, spin and wake each other, and never exit.
const BACKGROUND: &str = include_str!("background.sh");

/// `steady NAME ARGS` records while no task starts or ends. `-B` and `-N` spare perf the
/// collecting and the caching of build ids.
const ALL_KINDS: &str = r#"
steady steady sched record -N
churn="perf bench sched messaging -t -g 1 -l 4; chrt -f 50 usleep 3000; nice -n 3 ls /"
perf sched record -B -o churn.data -- sh -c "$churn; renice 7 $spinner; usleep 100000"
steady stacks sched record -N -g
grep -i ' t ' /proc/kallsyms | grep -v __pfx_ >kallsyms
steady zstd sched record -B -z
steady threads sched record -B --threads
steady wakeup record -B -a -e sched:sched_switch,sched:sched_wakeup,sched:sched_wakeup_new
steady mixed record -B -a -e cpu-clock -e sched:sched_switch,sched:sched_wakeup,sched:sched_waking
steady switches record -B -a -e sched:sched_switch
perf record -B -e cpu-clock -o profile.data -- true
perf sched record -B -o - -- usleep 300000 >pipe.data
unshare -pf --mount-proc perf sched record -B -o namespace.data -- sh -c "$churn"

# Recordings of less than every switch. The job runs and sleeps in turns.
job='printf job >/proc/self/comm; for n in 1 2 3 4 5 6 7 8 9 10 11 12; do read -t 0.01 _ <&3 || true; done'
switches="record -B -e sched:sched_switch"
steady frequency $switches -a -F 99
steady period record -B -a -e sched:sched_switch --count 10 --no-period
steady every $switches -a -c 10 -P
steady one-cpu $switches -C 1
steady filtered $switches --filter 'prev_pid != 0' -a
steady attached $switches,sched:sched_waking --switch-events -p $spinner
perf $switches -o command-bare.data -- sh -c "$job"
unshare -pf --mount-proc perf $switches --switch-events -o command-namespace.data -- sh -c "$job"
start around sched record -B -k mono
perf $switches,sched:sched_waking --switch-events --sample-cpu -k mono -o command.data -- sh -c "$job"
stop INT

# With one page for a ring, a recorder that is held up loses events.
start lossy sched record -B -m 1
kill -STOP $recorder; pause 40; kill -CONT $recorder; pause 40
stop INT
start killed sched record -B -m 8
pause 90
stop KILL
"#;

pub fn all_kinds(name: &str) -> PathBuf {
    record(Kernel::V6_12, ALL_KINDS).join(name)
}

pub fn steady(kernel: Kernel) -> PathBuf {
    record(kernel, "steady steady sched record -B").join("steady.data")
}

fn record(kernel: Kernel, script: &str) -> PathBuf {
    let script = format!("{BACKGROUND}\n{script}");
    let mut hasher = DefaultHasher::new();
    script.hash(&mut hasher);
    let name = format!("sched-{}-{:x}", kernel.name, hasher.finish());
    let make = |sh: &xshell::Shell| {
        let guest = Guest::new(kernel).program(tools::perf()?);
        let finished = guest.program("/usr/bin/chrt").program("/usr/bin/nice").run(&script)?;
        let files = finished.out.path();
        Ok(cmd!(sh, "cp -r {files}/. .").quiet().run()?)
    };
    tools::cached(&name, make).unwrap()
}
