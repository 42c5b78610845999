//! The encodings are LLVM's.

use super::*;

const AT: u64 = 0x1000_0000;

/// A branch as its kind, then `?` if conditional, then its target's distance from [`AT`].
fn describe(isa: Isa, options: u8, code: &[u8]) -> String {
    let instruction = classify(Mode { isa, options }, AT, code).unwrap();
    assert_eq!(usize::from(instruction.len), code.len());
    let Some(branch) = instruction.branch else { return String::new() };
    let is_shown = branch.is_conditional && branch.kind != BranchKind::Waypoint;
    let mut text = format!("{:?}{}", branch.kind, if is_shown { "?" } else { "" });
    if let Some((target, target_isa)) = branch.target {
        text += &format!(" {}", target.wrapping_sub(AT) as i64);
        if target_isa != isa {
            text += &format!(" {target_isa:?}");
        }
    }
    text
}

fn check(isa: Isa, options: u8, cases: &[(&str, u32, &str)]) {
    for &(assembly, word, expected) in cases {
        let code = match (isa, u16::try_from(word)) {
            (Isa::T32, Ok(half)) => half.to_le_bytes().to_vec(),
            (Isa::T32, _) => word.rotate_left(16).to_le_bytes().to_vec(),
            _ => word.to_le_bytes().to_vec(),
        };
        assert_eq!(describe(isa, options, &code), expected, "{assembly}");
    }
}

#[test]
fn a64() {
    let cases = [
        ("b", 0x17ff_fffe, "Jump -8"),
        ("bl", 0x95ff_ffff, "Call 134217724"),
        ("b.ne", 0x5480_0001, "Jump? -1048576"),
        ("bc.eq", 0x5400_0050, "Jump? 8"),
        ("cbz", 0xb400_0081, "Jump? 16"),
        ("tbnz", 0x371c_0000, "Jump? -32768"),
        ("cbgt x1, x2", 0xf402_2001, "Jump? -1024"),
        ("cbbeq", 0x74c2_8061, "Jump? 12"),
        ("cbeq w1, #5", 0x75c2_9fe1, "Jump? 1020"),
        ("br", 0xd61f_0060, "Jump"),
        ("braa", 0xd71f_0822, "Jump"),
        ("brabz", 0xd61f_0c3f, "Jump"),
        ("blr", 0xd63f_03c0, "Call"),
        ("blraa", 0xd73f_083f, "Call"),
        ("blrabz", 0xd63f_0c9f, "Call"),
        ("ret", 0xd65f_03c0, "Return"),
        ("retaa", 0xd65f_0bff, "Return"),
        ("retaasppc", 0x5500_005f, "Return"),
        ("retabsppcr", 0xd65f_0fe3, "Return"),
        ("eret", 0xd69f_03e0, "FarReturn"),
        ("eretab", 0xd69f_0fff, "FarReturn"),
        ("texit", 0xd6ff_03e0, "FarReturn"),
        ("isb", 0xd503_3fdf, "Waypoint"),
        ("sb", 0xd503_30ff, ""),
        ("dsb", 0xd503_3f9f, ""),
        ("svc", 0xd400_0001, ""),
        ("paciasp", 0xd503_233f, ""),
        ("bti c", 0xd503_245f, ""),
    ];
    check(Isa::A64, 0, &cases);
}

#[test]
fn a32() {
    let cases = [
        ("b", 0xeaff_fffe, "Jump 0"),
        ("blne", 0x1b00_0040, "Call? 264"),
        ("blx", 0xfb00_0040, "Call 266 T32"),
        ("bx lr", 0xe12f_ff1e, "Return"),
        ("bxeq r3", 0x012f_ff13, "Jump?"),
        ("blx r2", 0xe12f_ff32, "Call"),
        ("pop {r4, pc}", 0xe8bd_8010, "Return"),
        ("pop {pc}", 0xe49d_f004, "Return"),
        ("ldrls pc, [pc, r3, lsl #2]", 0x979f_f103, "Jump?"),
        ("ldr pc, [ip, #8]!", 0xe5bc_f008, "Jump"),
        ("ldm r0, {r1, pc}", 0xe890_8002, "Jump"),
        ("ldm sp, {r0-pc}^", 0xe8dd_ffff, "FarReturn"),
        ("mov pc, lr", 0xe1a0_f00e, "Return"),
        ("movs pc, lr", 0xe1b0_f00e, "FarReturn"),
        ("subs pc, lr, #4", 0xe25e_f004, "FarReturn"),
        ("addls pc, pc, r0, lsl #2", 0x908f_f100, "Jump?"),
        ("rfeia sp!", 0xf8bd_0a00, "FarReturn"),
        ("eret", 0xe160_006e, "FarReturn"),
        ("isb", 0xf57f_f06f, "Waypoint"),
        ("mcr p15, 0, r0, c7, c5, 4", 0xee07_0f95, "Waypoint"),
        // These have 15 where others have their destination.
        ("msr cpsr_c, #19", 0xe321_f013, ""),
        ("msr cpsr_c, r0", 0xe121_f000, ""),
        ("pld", 0xf5d0_f000, ""),
        ("sdiv", 0xe710_f211, ""),
        ("nop", 0xe320_f000, ""),
        ("push {r4, pc}", 0xe92d_8010, ""),
        ("svc", 0xef00_0000, ""),
    ];
    check(Isa::A32, 0, &cases);
}

#[test]
fn t32() {
    let cases = [
        ("b", 0xe7fe, "Jump 0"),
        ("beq", 0xd080, "Jump? -252"),
        ("cbnz", 0xbbf8, "Jump? 130"),
        ("bx lr", 0x4770, "Return"),
        ("bx r1", 0x4708, "Jump"),
        ("blx r3", 0x4798, "Call"),
        ("pop {r4, pc}", 0xbd10, "Return"),
        ("mov pc, r2", 0x4697, "Jump"),
        ("add pc, r1", 0x448f, "Jump"),
        ("b.w", 0xf400_9000, "Jump -16777212"),
        ("bl", 0xf3ff_d7ff, "Call 16777218"),
        ("bl", 0xf000_f000, "Call 4194308"),
        ("blx", 0xf000_e880, "Call 260 A32"),
        ("bne.w", 0xf440_8000, "Jump? -1048572"),
        ("beq.w", 0xf000_a000, "Jump? 262148"),
        ("tbb", 0xe8df_f000, "Jump"),
        ("pop.w {r8, pc}", 0xe8bd_8100, "Return"),
        ("ldr pc, [sp], #4", 0xf85d_fb04, "Return"),
        ("ldr.w pc, [r0, #4]", 0xf8d0_f004, "Jump"),
        ("subs pc, lr, #4", 0xf3de_8f04, "FarReturn"),
        ("rfeia sp!", 0xe9bd_c000, "FarReturn"),
        ("isb", 0xf3bf_8f6f, "Waypoint"),
        ("svc", 0xdf01, ""),
        ("udf", 0xde01, ""),
        ("pld", 0xf890_f000, ""),
        ("mrs", 0xf3ef_8000, ""),
        ("mov r8, lr", 0x46f0, ""),
    ];
    check(Isa::T32, 0, &cases);
}

#[test]
fn waits_and_barriers_take_an_atom_only_where_the_unit_says() {
    let cases = [
        (Isa::A64, WAITS, "wfi", 0xd503_207f),
        (Isa::A64, WAITS, "wfe", 0xd503_205f),
        (Isa::A64, WAITS, "wfit", 0xd503_1021),
        (Isa::A32, WAITS, "wfi", 0xe320_f003),
        (Isa::A32, BARRIERS, "dmb", 0xf57f_f05b),
        (Isa::T32, WAITS, "wfi", 0xbf30),
        (Isa::T32, WAITS, "wfe.w", 0xf3af_8002),
        (Isa::T32, BARRIERS, "dsb", 0xf3bf_8f4f),
    ];
    for (isa, option, assembly, word) in cases {
        check(isa, option, &[(assembly, word, "Waypoint")]);
        check(isa, (WAITS | BARRIERS) & !option, &[(assembly, word, "")]);
    }
}

#[test]
fn a_cut_instruction_is_none() {
    assert_eq!(classify(Isa::A64.into(), AT, &[0; 3]), None);
    assert_eq!(classify(Isa::T32.into(), AT, &[0x00, 0xf0, 0x00]), None);
}
