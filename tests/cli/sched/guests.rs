//! Recordings that perf makes in guests. They are cached until their script changes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use runlag_testkit::guest::{Guest, Kernel};
use runlag_testkit::tools;
use xshell::cmd;

/// Starts tasks that sleep, spin and wake each other, and never exit.
const BACKGROUND: &str = include_str!("background.sh");

/// `steady NAME ARGS` records while no task starts or ends.
const ALL_KINDS: &str = r#"
steady steady sched record
churn="perf bench sched messaging -t -g 1 -l 4; chrt -f 50 usleep 3000; nice -n 3 ls /"
perf sched record -o churn.data -- sh -c "$churn; renice 7 $spinner; usleep 100000"
steady stacks sched record -g
perf sched timehist -i stacks.data >stacks.txt
grep -i ' t ' /proc/kallsyms | grep -v __pfx_ >kallsyms
steady zstd sched record -z
steady threads sched record --threads
steady wakeup record -a -e sched:sched_switch,sched:sched_wakeup,sched:sched_wakeup_new
steady mixed record -a -e cpu-clock -e sched:sched_switch,sched:sched_wakeup,sched:sched_waking
steady switches record -a -e sched:sched_switch
perf record -e cpu-clock -o profile.data -- true
perf sched record -o - -- usleep 300000 >pipe.data
unshare -pf --mount-proc perf sched record -o namespace.data -- sh -c "$churn"

# With one page for a ring, a recorder that is held up loses events.
start lossy sched record -m 1
kill -STOP $recorder; pause 0.5; kill -CONT $recorder; pause 0.5
stop INT
start killed sched record -m 2
pause 1
stop KILL
"#;

pub fn all_kinds(name: &str) -> PathBuf {
    record(Kernel::V6_12, ALL_KINDS).join(name)
}

pub fn steady(kernel: Kernel) -> PathBuf {
    record(kernel, "steady steady sched record").join("steady.data")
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
