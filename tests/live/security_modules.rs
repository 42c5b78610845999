//! What runlag says when SELinux or lockdown stops it. Neither can be undone, so they get a guest.

use std::fs;

use anyhow::Result;
use runlag_testkit::guest::{Guest, Kernel};
use runlag_testkit::tools;
use xshell::{Shell, cmd};

use crate::scene::{RUNLAG, alone};

/// One domain, which may do all but use perf events, and eBPF only once a boolean is set.
const POLICY: &str = "
class process
class bpf
class perf_event
sid kernel
sid security
sid unlabeled
class process { transition dyntransition }
class bpf { map_create map_read map_write prog_load prog_run }
class perf_event { open cpu kernel tracepoint read write }
type only_t;
bool allow_bpf false;
allow only_t self:process *;
if (allow_bpf) { allow only_t self:bpf *; }
role only_r;
role only_r types only_t;
user only_u roles only_r;
sid kernel only_u:only_r:only_t
sid security only_u:only_r:only_t
sid unlabeled only_u:only_r:only_t
genfscon selinuxfs / only_u:only_r:only_t
";

const SCRIPT: &str = r#"
try() { name=$1; shift; runlag "$@" >$name 2>&1 && echo "exit 0" >>$name || echo "exit $?" >>$name; }
mount -t securityfs none /sys/kernel/security
mount -t selinuxfs none /sys/fs/selinux
dd if=$policy of=/sys/fs/selinux/load bs=1M
echo 1 >/sys/fs/selinux/enforce
try denied tail --duration 100ms

echo 1 >/sys/fs/selinux/booleans/allow_bpf
echo 1 >/sys/fs/selinux/commit_pending_bools
echo integrity >/sys/kernel/security/lockdown
try integrity doctor

echo confidentiality >/sys/kernel/security/lockdown
umount /sys/kernel/security
try confidentiality agent
"#;

#[test]
#[ignore = "needs QEMU: cargo xtask test"]
fn host_only_selinux_and_lockdown_are_named_with_the_cure() -> Result<()> {
    tools::apt_install(&["checkpolicy"])?;
    let (sh, folder) = (Shell::new()?, tempfile::tempdir()?);
    sh.change_dir(&folder);
    sh.write_file("policy.conf", POLICY)?;
    cmd!(sh, "checkpolicy -U allow -o policy policy.conf").quiet().run()?;
    let policy = folder.path().join("policy");

    let guest = Guest::new(Kernel::V6_12).cpus(1).kernel_options("security=selinux");
    let guest = guest.program(RUNLAG.path()).program(&policy);
    let _alone = alone();
    let finished = guest.run(&format!("policy={}\n{SCRIPT}", policy.display()))?;
    for (name, phrases) in [
        ("denied", ["SELinux", "spc_t", "exit 1"]),
        ("integrity", ["ok    ebpf", "allow the class perf_event", "exit 0"]),
        ("confidentiality", ["lockdown=confidentiality", "lockdown=integrity", "exit 1"]),
    ] {
        let output = fs::read_to_string(finished.out.path().join(name))?;
        println!("{name}: {output}");
        assert!(phrases.iter().all(|phrase| output.contains(phrase)), "{name}");
    }
    Ok(())
}
