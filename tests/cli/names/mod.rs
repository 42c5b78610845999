//! The names of functions in stripped programs, against those in the programs before stripping.

mod generated;
mod later;
mod stripped;

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use runlag_symbols::{Address, Binary, Frame, Mapping, Symbolizer, VersionedFile};
use runlag_testkit::tools;
use xshell::{Shell, TempDir, cmd};

const SOURCE: &str = "
asm(\".text; .skip 20000\");
static __attribute__((noipa)) int hidden(int n) { return n * n + 7; }
__attribute__((noipa)) int exported(int n) { return hidden(n) + 1; }
int main(int count, char **words) { return exported(count) + 1; }
";

/// A folder with `whole`, its debug file `app.dbg`, and the stripped `app`.
fn build(flags: &[&str]) -> Result<(Shell, TempDir)> {
    tools::apt_install(&["gcc", "libc6-dev", "binutils", "xz-utils"])?;
    let sh = Shell::new()?;
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    sh.write_file("app.c", SOURCE)?;
    cmd!(sh, "gcc -g -O1 -rdynamic {flags...} app.c -o whole").run()?;
    cmd!(sh, "objcopy --only-keep-debug whole app.dbg").run()?;
    cmd!(sh, "strip whole -o app").run()?;
    Ok((sh, folder))
}

fn offset_of(program: &Path, function: &str) -> Result<u64> {
    let binary = Binary::open(program)?;
    Ok(binary.offset_of(binary.symbols().address_of(function.as_bytes()).unwrap()).unwrap())
}

/// As the agent would name them.
fn frames(symbolizer: &mut Symbolizer, program: &Path, offsets: &[u64]) -> Result<Vec<Frame>> {
    let file = VersionedFile::new(File::open(program)?);
    let path = program.as_os_str().as_encoded_bytes().into();
    let mapping = &Mapping { span: 0..u64::MAX, path, ..Mapping::default() };
    let address = |&address: &u64| Address::Mapped { address, mapping, file: file.as_ref() };
    Ok(symbolizer.symbolize(&Vec::from_iter(offsets.iter().map(address))))
}
