//! The CoreSight formatter: bytes of several sources in 16-byte frames.

/// What the kernel writes over the start of a buffer that has wrapped.
pub const BARRIER: [[u8; 4]; 4] = [0x7fff_ffffu32.to_le_bytes(); 4];
/// The id of padding.
const NO_SOURCE: u8 = 0;

/// Appends the frames for `data`, which is pairs of a trace id and a byte.
pub fn format(data: &[(u8, u8)], out: &mut Vec<u8>) {
    let at = |index: usize| data.get(index).copied().unwrap_or((NO_SOURCE, 0));
    let (mut next, mut current) = (0, None);
    // A frame of padding follows, without which perf drops what it has not used of the last one.
    while next < data.len() + 15 {
        let mut frame = [0; 16];
        // Each even byte is data or a change of id, and has one more bit in the frame's last byte.
        for slot in 0..8 {
            let ((id, byte), (following_id, following)) = (at(next), at(next + 1));
            let is_last = slot == 7;
            let (even, flag, odd, used) = if current != Some(id) {
                current = Some(id);
                (id << 1 | 1, 0, byte, usize::from(!is_last))
            } else if following_id != id && !is_last {
                // The flag delays the change until after the odd byte.
                current = Some(following_id);
                (following_id << 1 | 1, 1, byte, 1)
            } else {
                (byte & !1, byte & 1, following, if is_last { 1 } else { 2 })
            };
            frame[2 * slot] = even;
            frame[15] |= flag << slot;
            if !is_last {
                frame[2 * slot + 1] = odd;
            }
            next += used;
        }
        out.extend(frame);
    }
}
