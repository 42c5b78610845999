//! Runs the reference perf so that its output does not depend on what else the machine has.

use std::process::Command;

use anyhow::Result;
use xshell::cmd;

use crate::tools;

/// libtraceevent has no switch for its plugins, which trace-cmd installs and which change how
/// `perf script` prints a tracepoint. So the function that loads them is replaced.
const NO_PLUGINS: &str = "void *tep_load_plugins(void *tep) { return 0; }\n";

/// perf with no plugins, settings, build-id cache, locale or debuginfod servers.
pub fn command() -> Result<Command> {
    let folder = tools::cached("perf-no-plugins", |sh| {
        let compile = cmd!(sh, "cc -shared -fPIC -o no-plugins.so -x c -");
        Ok(compile.stdin(NO_PLUGINS).quiet().run()?)
    })?;
    let mut command = Command::new(tools::perf()?);
    command
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .env("LD_PRELOAD", folder.join("no-plugins.so"));
    // Not even root can make a cache under this home.
    command.env("HOME", "/dev/null").env("PERF_CONFIG", "/dev/null");
    Ok(command)
}
