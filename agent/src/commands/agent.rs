//! `runlag agent`.

use crate::daemon;
use crate::settings::Layered;
use crate::tier::Tier;

pub fn run(settings: &Layered) -> anyhow::Result<()> {
    let mut settings = settings.resolve()?;
    if settings.tier == Some(Tier::Metrics) {
        settings.sample_rate = 0;
    }
    log::set_max_level(settings.log_level);
    daemon::run(&settings)
}
