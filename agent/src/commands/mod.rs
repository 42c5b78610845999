//! One module per subcommand.

mod latency;
mod timehist;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each stay on a CPU with the wait before it, as `perf sched timehist` does
    Timehist(timehist::Args),
    /// Show each task's scheduling delays, as `perf sched latency` does, with percentiles
    Latency(latency::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Timehist(args) => timehist::run(args),
            Self::Latency(args) => latency::run(args),
        }
    }
}
