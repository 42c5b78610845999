//! Starts programs as another user, or with fewer capabilities.

use anyhow::{Result, anyhow};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// Runs `work` on a thread whose children are the user and group `id`, with exactly `capabilities`.
///
/// Root's come from the bounding set, as in a container. Any other user's are ambient, as under
/// systemd.
pub fn as_user<T: Send>(
    id: u32,
    capabilities: CapabilitySet,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let run = || {
        for (_, capability) in CapabilitySet::all().difference(capabilities).iter_names() {
            thread::remove_capability_from_bounding_set(capability)?;
        }
        if id != 0 {
            become_user(id, capabilities)?;
        }
        work()
    };
    std::thread::scope(|scope| scope.spawn(run).join()).map_err(|_| anyhow!("it panicked"))?
}

fn become_user(id: u32, held: CapabilitySet) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    let sets = CapabilitySets { effective: held, permitted: held, inheritable: held };
    thread::set_capabilities(None, sets)?;
    for (_, capability) in held.iter_names() {
        thread::configure_capability_in_ambient_set(capability, true)?;
    }
    Ok(())
}
