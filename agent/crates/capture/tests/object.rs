#[test]
fn the_committed_object_is_as_new_as_its_source() {
    assert_eq!(
        runlag_testkit::ebpf_sources::digest().unwrap(),
        include_str!("../bpf/sources.sha256"),
        "the eBPF source has changed; run `cargo xtask ebpf`"
    );
}
