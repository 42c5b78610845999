//! Makes room for the agent's file descriptors before it needs them.

use runlag_pmu::raise_descriptor_limit;

/// The kernel's table takes 8 bytes for each.
const RESERVED: u64 = 16_384;

/// Call this before any thread starts. Once threads share the kernel's table, growing it waits for
/// an RCU grace period, and a real-time task that starves a CPU can hold that up for good.
pub fn reserve() {
    let highest = raise_descriptor_limit().unwrap_or(RESERVED).min(RESERVED).saturating_sub(1);
    // If it fails, the table grows on demand.
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), highest as i32);
}
