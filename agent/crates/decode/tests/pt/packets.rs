//! Every packet, against the bytes in Intel's manual.

use runlag_decode::pt::{Fault, Parser, find_sync};

use crate::harness::{Fixture, packets};

fn dump(text: &str) -> Vec<String> {
    let bytes = packets(text);
    let buffer = runlag_decode::pt::Buffer { len: bytes.len() as u64, ..Default::default() };
    let (mut stream, mut lines) = (Fixture::default().stream(0, &bytes, vec![buffer]), Vec::new());
    while let Some(piece) = stream.next_piece(1).unwrap() {
        piece.dump(&mut |_, line| lines.push(line.to_string()));
    }
    lines
}

const PACKETS: &[(&str, &str)] = &[
    ("00", "PAD"),
    ("06", "TNT T"),
    ("d2", "TNT TNTNNT"),
    ("02a3050100000000", "TNT NNNNNTNT"),
    ("0d", "TIP suppressed"),
    ("cd8877665544332211", "TIP 0x1122334455667788"),
    ("2dcdab", "TIP 0x112233445566abcd"),
    ("5104030201", "TIP.PGE 0x1122334401020304"),
    ("81060504030281", "TIP.PGD 0x1122810203040506"),
    ("7d060504030281", "FUP 0xffff810203040506"),
    ("9905", "MODE.Exec 64-bit if=1"),
    ("9902", "MODE.Exec 32-bit if=0"),
    ("9921", "MODE.TSX in=1"),
    ("9922", "MODE.TSX abort"),
    ("0243010100000000", "PIP 0x1000 guest=1"),
    ("02c80100000080", "VMCS 0x8000000001000"),
    ("02f3", "OVF"),
    ("0283", "TraceStop"),
    ("1901020304050607", "TSC 0x7060504030201"),
    ("0273341200ff01", "TMA ctc=0x1234 fc=0x1ff"),
    ("59fe", "MTC 0xfe"),
    ("fb", "CYC 0x1f"),
    ("0f0304", "CYC 0x2021"),
    ("02032400", "CBR 0x24"),
    ("02c3880100000000000080", "MNT 0x8000000000000001"),
    ("021201020304", "PTW 0x4030201 ip=0"),
    ("02b20102030405060708", "PTW 0x807060504030201 ip=1"),
    ("02e2", "EXSTOP ip=1"),
    ("02c22000000001000000", "MWAIT hints=0x20 ext=0x1"),
    ("02228021", "PWRE 0x2180"),
    ("02a26101000000", "PWRX 0x161"),
    ("02138120", "CFE type=0x1 vector=0x20 ip=1"),
    ("0253000102030405060708", "EVD type=0x0 0x807060504030201"),
    ("d9c0010500", "TRIG 0x1 ip=1"),
    ("026381", "BBP type=0x1 size=4"),
    ("0c01020304", "BIP id=0x1 0x4030201"),
    ("5901", "MTC 0x1"),
    ("1405000000", "BIP id=0x2 0x5"),
    ("0233", "BEP ip=0"),
    ("0c", "TNT TN"),
    ("0223", "PSBEND"),
];

#[test]
fn every_packet_is_read() {
    let (bytes, lines): (String, Vec<_>) = PACKETS.iter().copied().unzip();
    assert_eq!(dump(&format!("psb raw:{bytes}"))[1..], lines);
}

#[test]
fn a_packet_that_is_cut_asks_for_more() {
    let mut parser = Parser::default();
    for bytes in
        PACKETS.iter().map(|(hex, _)| packets(&format!("raw:{hex}"))).chain([packets("psb")])
    {
        for len in 0..bytes.len() {
            assert_eq!(parser.parse(&bytes[..len]), Err(Fault::Incomplete), "{bytes:x?} at {len}");
        }
        assert_eq!(parser.parse(&bytes).map(|(_, len)| len), Ok(bytes.len()));
    }
}

#[test]
fn reserved_encodings_are_invalid() {
    for hex in
        ["05", "ad", "ed", "9903", "9940", "0252", "02c300", "02820283", "07ffffffffffffffffff"]
    {
        let bytes = [packets(&format!("raw:{hex}")), vec![0; 16]].concat();
        assert_eq!(Parser::default().parse(&bytes), Err(Fault::Invalid), "{hex}");
    }
}

#[test]
fn a_dump_starts_at_a_sync_point_and_skips_to_the_next_after_a_bad_packet() {
    let lines = dump("T T psb T raw:05 T psb N raw:19");
    assert_eq!(
        lines,
        ["PSB", "TNT T", "BAD 0x05, 2 bytes skipped", "PSB", "TNT N", "CUT 0x19, 1 bytes skipped"]
    );
}

#[test]
fn an_address_that_looks_like_a_sync_point_does_not_shift_it() {
    assert_eq!(find_sync(&packets("raw:2d0282 psb psbend")), Some(3));
}
