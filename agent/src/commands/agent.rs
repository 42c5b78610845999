//! `runlag agent`.

use crate::daemon;
use crate::settings::Layered;

pub fn run(settings: &Layered) -> anyhow::Result<()> {
    let settings = settings.resolve()?;
    log::set_max_level(settings.log_level);
    daemon::run(&settings)
}
