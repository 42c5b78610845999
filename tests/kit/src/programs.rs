//! Programs that others wrote, each kept busy by a shell script.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::tools;

pub struct Program {
    /// The start of its threads' names.
    pub comm: &'static str,
    pub packages: &'static [&'static str],
    /// Both run in an empty folder. `work` lasts until it is killed.
    pub setup: &'static str,
    pub work: &'static str,
}

const TEXT: &str = "cat /usr/include/*.h /usr/include/linux/*.h > text";

pub const XZ: Program = Program {
    comm: "xz",
    packages: &["xz-utils", "libc6-dev"],
    setup: TEXT,
    work: "while :; do xz -T1 < text > /dev/null; done",
};

pub const GZIP: Program =
    Program { comm: "gzip", work: "while :; do gzip -9 < text > /dev/null; done", ..XZ };

pub const CC1: Program = Program {
    comm: "cc1",
    packages: &["gcc", "libc6-dev", "make"],
    setup: r#"
        for n in $(seq 12); do
            echo "int f$n(int *a, int n) { int s = 0; for (int i = 0; i < n; i++) s += a[i] * $n / (i + 1); return s; }"
        done > a.c
        printf 'all: 1 2 3 4 5 6 7 8\n1 2 3 4 5 6 7 8:\n\t@cc -O2 -include stdio.h -S a.c -o /dev/null\n' > Makefile"#,
    work: "while :; do make -j4; done",
};

pub const PYTHON: Program = Program {
    comm: "python3",
    packages: &["python3"],
    setup: "",
    work: r#"exec /usr/bin/python3 -c '
import json, re
while True:
    text = json.dumps([{"key": str(n), "list": list(range(n % 50))} for n in range(2000)])
    sorted(json.loads(text), key=lambda row: re.sub("1", "2", row["key"]))'"#,
};

pub const REDIS: Program = Program {
    comm: "redis-server",
    packages: &["redis-server"],
    setup: "",
    work: "redis-server --port 0 --unixsocket socket --save '' &
        while :; do redis-benchmark -s socket -P 32 -t set,lpush,lrange_100,zadd -r 9999 -n 20000; done",
};

pub const POSTGRES: Program = Program {
    comm: "postgres",
    packages: &["postgresql-15"],
    setup: "chmod 777 .; setpriv --reuid nobody /usr/lib/postgresql/15/bin/initdb --no-sync data",
    work: "yes 'select md5(n::text), count(*) from generate_series(1, 50000) n group by 1 order by 1 limit 1' |
        setpriv --reuid nobody /usr/lib/postgresql/15/bin/postgres --single -D $PWD/data postgres",
};

/// `unstripped` has the same code, and the DWARF that perf needs.
pub const GO: Program = Program {
    comm: "goburn",
    packages: &["golang-go"],
    setup: r#"cat > main.go <<END
package main
import ("sort"; "strconv")
//go:noinline
func inner(n int) int { return n * n % 7919 }
//go:noinline
func middle(list []int) { for n := range list { list[n] = inner(n) }; sort.Ints(list) }
func main() { list := make([]int, 5000); for { middle(list); strconv.Itoa(list[99]) } }
END
        export GOCACHE=$PWD/cache
        mkdir unstripped
        go build -ldflags=-compressdwarf=false -o unstripped/goburn main.go
        go build -ldflags='-s -w' -o goburn main.go"#,
    work: "exec ./$UNSTRIPPED/goburn",
};

pub const NODE: Program = Program {
    comm: "node",
    packages: &[],
    setup: r#"cat > main.js <<END
function inner(n) { let s = 0; for (let i = 0; i < 50; i++) s += (n * i) % 7; return s + String(n).length; }
function middle(n) { let s = 0; for (let i = 0; i < 100; i++) s += inner(n + i); return s; }
function outer() { for (let n = 0; ; n++) middle(n % 99999); }
outer();
END"#,
    work: "exec node --perf-basic-prof --no-turbo-inlining main.js",
};

pub const JAVA: Program = Program {
    comm: "java",
    packages: &["default-jdk-headless"],
    setup: r#"cat > Main.java <<END
class Main {
    static long inner(long n) { long s = 0; for (int i = 0; i < 50; i++) s += n * i % 7; return s; }
    static long middle(long n) { long s = 0; for (int i = 0; i < 100; i++) s += inner(n + i); return s; }
    static void outer() { for (long n = 0; ; ) n += middle(n) + 1; }
    public static void main(String[] words) { outer(); }
}
END
        javac Main.java"#,
    work: "exec java -XX:+PreserveFramePointer -XX:-Inline Main",
};

/// Its processes are killed when it is dropped.
pub struct Started(Child);

impl Drop for Started {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        let _ = self.0.wait();
    }
}

impl Program {
    pub fn prepare(&self) -> Result<tempfile::TempDir> {
        tools::apt_install(self.packages)?;
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("work"), self.work)?;
        let setup = Command::new("sh").args(["-ec", self.setup]).current_dir(&folder).output()?;
        ensure!(setup.status.success(), "cannot prepare {}: {setup:?}", self.comm);
        Ok(folder)
    }

    /// `folder` is from [`Self::prepare`].
    pub fn start(folder: &Path, cpu: usize) -> Result<Started> {
        let mut command = Command::new("taskset");
        command.args(["-c", &cpu.to_string(), "sh", "work"]).current_dir(folder);
        Ok(Started(command.stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()?))
    }
}
