//! The log that the plugin writes: records of little-endian `kind`, `pid`, `tid` and payload
//! length (32 bits each), then the payload. Every process of a run appends to one file.

/// A process starts a program. No payload.
pub const START: u32 = 0;
/// A translated block: id (32 bits), address and file offset (64), path length (32), the path,
/// and for each instruction a length byte and its bytes.
pub const BLOCK: u32 = 1;
/// The ids of executed blocks, 32 bits each.
pub const STEPS: u32 = 2;
/// A system call begins: its number (64 bits).
pub const SYSCALL: u32 = 3;
/// A system call ends: its number and result (64 bits each).
pub const SYSCALL_RESULT: u32 = 4;

/// The file that holds the log, in the folder that this variable names.
pub const FOLDER_VARIABLE: &str = "TRACEGEN_FOLDER";
pub const LOG: &str = "log";
/// Two 32-bit counters that all processes map: the next block id, and how many more steps to log.
pub const COUNTERS: &str = "counters";
