//! Each place that a stripped program's names can come from.

use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use runlag_symbols::{Address, Binary, Finder, Process, Symbolizer, VersionedFile};
use runlag_testkit::tools;
use xshell::{Shell, cmd};

use super::{build, frames, offset_of};

/// The name in the agent's stacks, which must also be that in recordings and in live hardware trace.
fn name(program: &Path, offset: u64) -> Result<Option<String>> {
    let (finder, path) = (Finder::new(None), program.as_os_str().as_encoded_bytes());
    let live = frames(&mut Symbolizer::live(), program, &[offset])?.remove(0).name;
    let file = VersionedFile::new(std::fs::File::open(program)?).unwrap();
    for binary in [finder.open(path, None)?, finder.copy(&file, path, u64::MAX)?.0] {
        assert_eq!(binary.name_at_offset(offset).as_deref(), live.as_deref());
    }
    Ok(live.as_deref().map(String::from))
}

#[test]
#[ignore = "needs gcc"]
fn a_function_without_a_name_is_known_by_its_start() -> Result<()> {
    let (_, folder) = build(&["-no-pie"])?;
    let hidden = offset_of(&folder.path().join("whole"), "hidden")?;
    let found = frames(&mut Symbolizer::live(), &folder.path().join("app"), &[hidden + 3, hidden])?;
    for frame in found {
        assert_eq!(frame.to_string(), format!("[app+{hidden:#x}]"));
        assert_eq!(frame.location().unwrap().address, hidden + 0x40_0000);
    }
    Ok(())
}

#[test]
#[ignore = "needs gcc"]
fn mini_debug_info_adds_to_the_dynamic_symbols() -> Result<()> {
    let (sh, folder) = build(&[])?;
    cmd!(sh, "objcopy --strip-all --keep-symbol hidden app.dbg mini").run()?;
    cmd!(sh, "xz mini").run()?;
    cmd!(sh, "objcopy --add-section .gnu_debugdata=mini.xz app").run()?;
    for function in ["hidden", "exported"] {
        let offset = offset_of(&folder.path().join("whole"), function)? + 1;
        assert_eq!(name(&folder.path().join("app"), offset)?.as_deref(), Some(function));
    }
    Ok(())
}

#[test]
#[ignore = "needs gcc"]
fn a_debug_link_leads_only_to_the_same_build() -> Result<()> {
    for flag in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let (sh, folder) = build(&[flag])?;
        cmd!(sh, "objcopy --add-gnu-debuglink=app.dbg app").run()?;
        let app = folder.path().join("app");
        let hidden = offset_of(&folder.path().join("whole"), "hidden")?;
        assert_eq!(name(&app, hidden)?.as_deref(), Some("hidden"));
        let (_, rebuilt) = build(&[flag, "-Dexported=renamed"])?;
        sh.copy_file(rebuilt.path().join("app.dbg"), "app.dbg")?;
        assert_eq!(name(&app, hidden)?, None);
    }
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_debug_file_is_found_in_the_process_s_own_root() -> Result<()> {
    let (sh, folder) = build(&[])?;
    let waits = "#include <unistd.h>\nint main() { char c; write(1, \"x\", 1); read(0, &c, 1); }";
    sh.write_file("waits.c", waits)?;
    cmd!(sh, "gcc -static -Wl,--build-id=0xabcdef0123456789 waits.c -o whole").run()?;
    cmd!(sh, "strip whole -o app").run()?;
    cmd!(sh, "objcopy --only-keep-debug whole app.dbg").run()?;
    let ids = sh.create_dir("usr/lib/debug/.build-id/ab")?;
    std::os::unix::fs::symlink("/app.dbg", ids.join("cdef0123456789.debug"))?;
    let mut child = Command::new("chroot");
    let child = child.arg(folder.path()).arg("/app").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = child.spawn()?;
    child.stdout.as_mut().unwrap().read_exact(&mut [0])?;
    let process = Process::read(child.id())?;
    let address =
        Binary::open(&folder.path().join("whole"))?.symbols().address_of(b"main").unwrap();
    let mapping = process.mapping_at(address).unwrap();
    let file = process.open_versioned(mapping);
    let found =
        Symbolizer::live().symbolize(&[Address::Mapped { address, mapping, file: file.as_ref() }]);
    child.wait()?;
    assert_eq!(found[0].to_string(), "main");
    Ok(())
}

#[test]
#[ignore = "needs Go"]
fn a_stripped_go_program_has_the_names_of_its_symbol_table() -> Result<()> {
    tools::apt_install(&["golang-go", "gcc", "libc6-dev", "binutils"])?;
    let sh = Shell::new()?;
    let folder = sh.create_temp_dir()?;
    sh.change_dir(folder.path());
    sh.write_file("main.go", "package main\nfunc main() { println(1) }\n")?;
    let (whole, app) = (folder.path().join("whole"), folder.path().join("app"));
    // Go's own linker and the C linker each put the table elsewhere in a position-independent program.
    for (mode, linker) in [("exe", "internal"), ("pie", "internal"), ("pie", "external")] {
        cmd!(sh, "go build -buildmode={mode} -ldflags=-linkmode={linker} -o whole main.go")
            .run()?;
        cmd!(sh, "strip whole -o app").run()?;
        let main = offset_of(&whole, "main.main")?;
        assert_eq!(name(&app, main + 5)?.as_deref(), Some("main.main"), "{mode} {linker}");

        let (reference, mut compared) = (Binary::open(&whole)?, 0);
        let offsets = Vec::from_iter((0..main).step_by(97));
        for frame in frames(&mut Symbolizer::live(), &app, &offsets)? {
            let expected = reference.name_at_offset(frame.offset);
            if let Some(expected) = expected.filter(|it| it.starts_with("runtime.")) {
                // The symbol table marks assembly's calling convention, and spells some signs otherwise.
                let plain = |name: &str| name.trim_end_matches(".abi0").replace('·', ".");
                assert_eq!(plain(&frame.to_string()), plain(&expected), "{mode} {linker}");
                compared += 1;
            }
        }
        assert!(compared > 1000);
    }
    Ok(())
}
