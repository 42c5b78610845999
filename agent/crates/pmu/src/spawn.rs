//! Ways to start a program that is to be traced.

#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

/// Calls `prepare` with the new process's id, between its fork and its exec. If that fails, the
/// program never runs. The inner result is that of starting it.
pub fn spawn_paused<T, E: From<io::Error>>(
    mut command: Command,
    prepare: impl FnOnce(u32) -> Result<T, E>,
) -> Result<(T, io::Result<Child>), E> {
    let (mut ours, mut theirs) = UnixStream::pair()?;
    let inherited = ours.as_raw_fd();
    // SAFETY: the hook makes only system calls, and allocates nothing. The descriptor that it closes
    // is the child's copy of `ours`, which would keep it waiting for a parent that has died.
    unsafe {
        command.pre_exec(move || {
            libc::close(inherited);
            theirs.write_all(&std::process::id().to_ne_bytes())?;
            theirs.read_exact(&mut [0])
        })
    };
    std::thread::scope(|scope| {
        // Spawning returns only after the exec.
        let spawner = scope.spawn(move || command.spawn());
        let mut pid = [0; 4];
        let prepared = ours.read_exact(&mut pid).map(|()| prepare(u32::from_ne_bytes(pid)));
        if let Ok(Ok(_)) = prepared {
            // A child that has been killed meanwhile shows that in its status.
            let _ = ours.write_all(&[1]);
        }
        let _ = ours.shutdown(Shutdown::Write);
        let child = spawner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        match prepared {
            Ok(prepared) => Ok((prepared?, child)),
            Err(error) => Err(child.err().unwrap_or(error).into()),
        }
    })
}

/// Starts a program as the first process of a new pid namespace, as a container's is.
pub fn spawn_in_pid_namespace(command: &mut Command) -> io::Result<Child> {
    let spawn = || {
        // SAFETY: the call takes no pointer, and this flag changes only the thread's later children.
        if unsafe { libc::unshare(libc::CLONE_NEWPID) } != 0 {
            return Err(io::Error::last_os_error());
        }
        command.spawn()
    };
    let spawned = std::thread::scope(|scope| scope.spawn(spawn).join());
    spawned.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_runs_only_after_a_preparation_that_succeeds() {
        let folder = tempfile::tempdir().unwrap();
        let mark = folder.path().join("ran");
        let touch = || {
            let mut touch = Command::new("touch");
            touch.arg(&mark);
            touch
        };
        let refused = spawn_paused(touch(), |_| Err::<(), _>(io::Error::other("no")));
        assert_eq!((refused.unwrap_err().to_string(), mark.exists()), ("no".into(), false));

        let (seen, child) =
            spawn_paused(touch(), |pid| io::Result::Ok((pid, mark.exists()))).unwrap();
        let mut child = child.unwrap();
        assert_eq!(seen, (child.id(), false));
        assert!(child.wait().unwrap().success() && mark.exists());

        let (_, missing) =
            spawn_paused(Command::new(folder.path().join("x")), io::Result::Ok).unwrap();
        assert_eq!(missing.unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
