//! Any bytes as Intel PT packets, which must be the same one by one and in bulk.

#![no_main]

use runlag_decode::pt::Parser;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut parser, mut at) = (Parser::default(), 0);
    let used = Parser::default().for_each(bytes, |packet| {
        let (same, len) = parser.parse(&bytes[at..]).unwrap();
        assert_eq!(packet, same);
        at += len;
    });
    assert!(used == at && parser.parse(&bytes[at..]).is_err());
});
