//! `runlag agent`.

use runlag_host::tier::Tier;

use crate::daemon;
use crate::daemon::settings::Layered;

pub fn run(settings: &Layered) -> anyhow::Result<()> {
    let mut settings = settings.resolve()?;
    if settings.tier == Some(Tier::Metrics) {
        settings.incidents.sample_rate = 0;
    }
    log::set_max_level(settings.log_level);
    daemon::run(&settings)
}
