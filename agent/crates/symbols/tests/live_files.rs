//! Names from the files of running processes, which are scanned and never loaded.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, thread, time};

use runlag_symbols::{Address, Binary, Frame, Mapping, Process, Symbolizer, VersionedFile};

fn frames(symbolizer: &mut Symbolizer, file: &VersionedFile, offsets: &[u64]) -> Vec<Frame> {
    let mapping = &Mapping { span: 0..u64::MAX, path: b"/lib/it".into(), ..Mapping::default() };
    let address = |&address: &u64| Address::Mapped { address, mapping, file: Some(file) };
    symbolizer.symbolize(&offsets.iter().map(address).collect::<Vec<_>>())
}

fn open(path: &Path) -> VersionedFile {
    VersionedFile::new(File::open(path).unwrap()).unwrap()
}

#[test]
fn a_scan_gives_the_names_of_the_whole_table() {
    let process = Process::read(std::process::id()).unwrap();
    let paths = process.files().map(|it| String::from_utf8(it.path.clone()).unwrap());
    for path in paths.chain(["/bin/sh".into()]) {
        // With the debug file, if one is installed.
        let binary = runlag_symbols::Finder::new(None).open(path.as_bytes(), None).unwrap();
        let (file, len) = (open(path.as_ref()), binary.bytes().len() as u64);
        let mut named = 0;
        // Dense and sparse, as the scan keeps only the last symbols between two addresses.
        // The later rounds also use the index of a large table, and what is cached of each function.
        let mut symbolizer = Symbolizer::live();
        for count in [40, 41, 43, 47, 59, 61, 700, 5000] {
            let offsets: Vec<_> = (0..len).step_by((len / count) as usize | 1).collect();
            for frame in frames(&mut symbolizer, &file, &offsets) {
                let expected = binary.name_at_offset(frame.offset).map(|name| match name.len() {
                    ..=1024 => name,
                    _ => format!("{}...", &name[..1024]),
                });
                assert_eq!(frame.name.as_deref(), expected.as_deref(), "{path} {frame:x?}");
                assert_eq!(frame.build_id.as_deref(), binary.build_id());
                named += usize::from(frame.name.is_some());
            }
        }
        assert!(named > 0, "{path}");
    }
}

#[test]
fn a_file_that_is_overwritten_while_it_is_open_gives_no_names_and_a_deleted_one_does() {
    let (folder, ours) = (tempfile::tempdir().unwrap(), env::current_exe().unwrap());
    let binary = Binary::open(&ours).unwrap();
    let main = binary.offset_of(binary.symbols().address_of(b"main").unwrap()).unwrap();
    let label = |file| frames(&mut Symbolizer::live(), file, &[main])[0].to_string();
    let path = folder.path().join("it");

    fs::copy(&ours, &path).unwrap();
    let overwritten = open(&path);
    thread::sleep(time::Duration::from_millis(20));
    fs::write(&path, binary.bytes()).unwrap();
    let deleted = open(&path);
    fs::remove_file(&path).unwrap();
    assert_eq!([label(&overwritten), label(&deleted)], ["[it]", "main"]);
}

#[test]
fn a_file_that_is_overwritten_after_its_process_has_exited_is_not_opened() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cat");
    // Another thread's child could inherit a descriptor of ours that writes, and keep the file busy.
    let copy =
        |from: &str| assert!(Command::new("cp").arg(from).arg(&path).status().unwrap().success());
    copy("/bin/cat");
    thread::sleep(time::Duration::from_millis(20));
    let cat = Command::new(&path).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut cat = cat.unwrap();
    cat.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    std::io::Read::read_exact(cat.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let process = Process::read(cat.id()).unwrap();
    cat.wait().unwrap();

    let mapping = process.files().find(|it| it.path.ends_with(b"/cat")).unwrap();
    assert!(process.open(mapping).is_some());
    copy("/bin/sh");
    assert!(process.open(mapping).is_none());
}

#[test]
fn a_name_that_demangles_to_gigabytes_stays_mangled() {
    let doublings =
        "0123456789ABCDEFGHIJKLMNOPQRSTU".chars().map(|it| format!("S0_IS{it}_S{it}_E"));
    let name = format!("_Z1fI1aI1bE{}Evv", doublings.skip(1).collect::<String>());
    let symbols = runlag_symbols::Symbols::from_kallsyms(format!("10 T {name}\n").as_bytes());
    assert_eq!(symbols.at(0x10).unwrap().name(), Some(name));
}
