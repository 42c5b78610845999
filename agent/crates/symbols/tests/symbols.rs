//! Symbols and the search for files, mostly on this test's own program.

use std::path::Path;
use std::{env, fs};

use runlag_symbols::{Binary, Error, Finder, KernelHints, Symbols};

fn own_program() -> Binary {
    Binary::open(&env::current_exe().unwrap()).unwrap()
}

fn name(symbols: &Symbols, address: u64) -> Option<String> {
    symbols.at(address)?.name()
}

#[test]
fn a_function_is_found_by_its_offset_in_the_file() {
    let address = own_program as *const () as u64;
    let offset = fs::read_to_string("/proc/self/maps").unwrap().lines().find_map(|line| {
        let fields: Vec<_> =
            line.split([' ', '-']).filter_map(|it| u64::from_str_radix(it, 16).ok()).collect();
        (fields[0]..fields[1]).contains(&address).then(|| address - fields[0] + fields[2])
    });
    let binary = own_program();
    let start = binary.address_of(offset.unwrap()).unwrap();
    let symbol = binary.symbols().at(start + 1).unwrap();
    assert_eq!((symbol.entry, symbol.name().unwrap().as_str()), (start, "symbols::own_program"));
}

#[test]
fn a_stripped_program_still_has_functions_and_named_stubs() {
    let binary = Binary::open("/bin/sh".as_ref()).unwrap();
    let addresses =
        (0..binary.bytes().len() as u64).step_by(8).filter_map(|it| binary.address_of(it));
    let symbols: Vec<_> = addresses.filter_map(|address| binary.symbols().at(address)).collect();
    assert!(symbols.iter().any(|it| it.is_stub && it.name().as_deref() == Some("execve@plt")));
    assert!(symbols.iter().filter(|it| !it.is_stub).count() > 1000);
}

#[test]
fn names_are_demangled_and_escaped() {
    let symbols = Symbols::from_kallsyms(
        b"10 T _ZN2ns3Map4findEi\n20 t a\x1bb\t[module]\n30 D data\n".as_slice(),
    );
    let names = [0x0f, 0x1f, 0x38].map(|address| name(&symbols, address));
    assert_eq!(names, [None, Some("ns::Map::find".into()), Some(r"a\x1bb".into())]);
}

#[test]
fn a_cold_part_belongs_to_its_function_and_a_thunk_to_none() {
    let symbols =
        Symbols::from_kallsyms(b"10 t f\n20 T __x86_return_thunk\n30 t f.cold.2\n".as_slice());
    let found =
        [0x11, 0x21, 0x31].map(|it| symbols.at(it).map(|it| (it.entry, it.is_stub)).unwrap());
    assert_eq!(found, [(0x10, false), (0x20, true), (0x10, false)]);
}

fn place(root: &Path, path: &str, bytes: &[u8]) {
    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
    fs::write(root.join(path), bytes).unwrap();
}

#[test]
fn only_the_recorded_build_will_do() {
    let (root, vdso) = (tempfile::tempdir().unwrap(), Finder::own_vdso().unwrap());
    let (finder, id) = (Finder::new(Some(root.path())), vdso.build_id().unwrap());
    assert!(matches!(finder.open(b"/opt/lib.so", Some(id)), Err(Error::NotFound(_))));
    place(root.path(), "opt/lib.so", b"another build");
    assert!(matches!(finder.open(b"/opt/lib.so", Some(id)), Err(Error::WrongBuild { .. })));
    assert_eq!(finder.open(b"/opt/lib.so (deleted)", None).unwrap().bytes(), b"another build");
    let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
    place(root.path(), &format!(".debug/.build-id/{}/{}/elf", &hex[..2], &hex[2..]), vdso.bytes());
    assert_eq!(finder.open(b"/opt/lib.so", Some(id)).unwrap().bytes(), vdso.bytes());
    assert!(matches!(finder.open(b"/opt", None), Err(Error::Unreadable(..))));
}

#[test]
fn the_running_kernel_lends_its_vdso_to_a_recording_of_the_same_build() {
    let (finder, vdso) = (Finder::new(None), Finder::own_vdso().unwrap());
    assert_eq!(finder.open(b"[vdso]", vdso.build_id()).unwrap().bytes(), vdso.bytes());
    assert!(finder.open(b"[vdso]", Some(&[9; 20])).is_err());
}

#[test]
fn a_vmlinux_is_moved_to_where_the_kernel_ran() {
    let (program, moved) = (own_program(), 0xffff_ffff_8100_0000);
    let hints = KernelHints {
        anchor: Some((b"main".to_vec(), moved)),
        vmlinux: env::current_exe().ok(),
        ..KernelHints::default()
    };
    let (kernel, main) =
        (Finder::new(None).kernel(&hints), program.symbols().address_of(b"main").unwrap());
    assert_eq!(kernel.read(moved, 8)[..], program.at_address(main)[..8]);
    assert_eq!(kernel.symbol_at(moved + 1).unwrap().name().unwrap(), "main");
}
