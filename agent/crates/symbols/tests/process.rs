//! The mappings and files of a running process.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{fs, io};

use runlag_symbols::Process;

/// Its main thread exits. The other says so, and lives until its input is closed.
const SURVIVOR: &str = r#"
#include <pthread.h>
#include <unistd.h>
static pthread_t first;
static void *survive(void *byte) {
    pthread_join(first, 0);
    char link[1];
    while (readlink("/proc/self/cwd", link, 1) > 0) usleep(1000);
    return (void *)(write(1, "\n", 1) + read(0, &byte, 1));
}
int main(void) {
    pthread_t other;
    first = pthread_self();
    pthread_create(&other, 0, survive, 0);
    pthread_exit(0);
}"#;

fn start_survivor(program: &Path) -> Child {
    let source = program.with_extension("c");
    fs::write(&source, SURVIVOR).unwrap();
    let built = Command::new("cc").arg(source).args(["-pthread", "-o"]).arg(program).status();
    assert!(built.unwrap().success());
    let child = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

#[test]
fn a_process_is_read_without_its_main_thread_and_a_namesake_of_its_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("survivor");
    let mut child = start_survivor(&program);
    assert_eq!(fs::read(format!("/proc/{}/maps", child.id())).unwrap(), b"");

    let process = Process::read(child.id()).unwrap();
    let mapping = process.files().find(|it| it.path.ends_with(b"/survivor")).unwrap();
    let mut bytes = Vec::new();
    io::copy(&mut process.open(mapping).unwrap(), &mut bytes).unwrap();
    assert!(bytes == fs::read(&program).unwrap());
    assert!(process.root().join("proc").exists());

    child.wait().unwrap();
    fs::rename(program.with_extension("c"), &program).unwrap();
    assert!(process.open(mapping).is_none());
}
