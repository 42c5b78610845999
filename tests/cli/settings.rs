//! A bad setting is refused before anything needs privileges.

use std::process::Command;

fn refusal(arguments: &[&str]) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_runlag")).args(arguments).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_bad_flag_is_a_usage_error_that_shows_the_right_form() {
    for (arguments, hint) in [
        (["agent", "--listen", "17865"], "HOST:PORT"),
        (["agent", "--buckets", "5"], "such as 500us"),
        (["agent", "--incident-threshold", "0s"], "such as 50ms"),
        (["tail", "--cpu", "3-1"], "0,4-7"),
    ] {
        let (status, message) = refusal(&arguments);
        assert!(status == Some(2) && message.contains(hint), "{message}");
    }
}

#[test]
fn a_bad_file_is_a_failure_that_names_the_file_and_the_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "# mine\nlisen = ':1'\n").unwrap();
    let path = file.path().to_str().unwrap();
    let expected =
        format!("runlag: {path}: line 2: lisen: no such setting; did you mean listen?\n");
    assert_eq!(refusal(&["agent", "--config", path]), (Some(1), expected));
    let (status, message) = refusal(&["agent", "--config", "/nonexistent.toml"]);
    assert!(status == Some(1) && message.contains("/nonexistent.toml"), "{message}");
}

#[test]
fn a_folder_that_is_no_state_directory_is_not_taken_for_an_empty_one() {
    let folder = tempfile::tempdir().unwrap();
    let (status, message) = refusal(&["incidents", "--state-dir", folder.path().to_str().unwrap()]);
    assert!(status == Some(1) && message.contains("has no incidents folder"), "{message}");
}

#[test]
fn an_api_that_would_be_open_or_unencrypted_is_refused() {
    for (flags, expected) in [
        ("--api-listen=127.0.0.1:0", "needs api-token-file or api-client-ca"),
        ("--api-listen=:0 --api-token-file=none", "so it needs TLS"),
        ("--api-listen=127.0.0.1:0 --api-client-ca=none", "api-client-ca needs TLS"),
        ("--api-listen=:0 --api-token-file=none --api-tls-key=a", "both api-tls-cert and"),
        ("--api-listen=127.0.0.1:0 --api-token-file=none", "api-token-file: cannot read none"),
        ("--api-listen=127.0.0.1:0 --api-token-file=/", "is not a regular file"),
        ("--api-token-file=none", "need api-listen"),
    ] {
        let (status, message) = refusal(&Vec::from_iter(format!("agent {flags}").split(' ')));
        assert!(status == Some(1) && message.contains(expected), "{flags}: {message}");
    }
}
