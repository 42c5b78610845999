//! The sizes of the flight recorder and of the kernel side's tables, and its optional hooks.

use clap::value_parser;

use crate::support::values;

#[derive(clap::Args, Debug)]
pub struct RecorderSettings {
    /// Memory for all the flight recorder's rings [default: 4MiB per CPU, at most 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    pub recorder_memory: Option<u64>,

    /// Threads to make room for [default: 4096 per CPU, from 32768 to 262144]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(16..=1 << 22))]
    pub max_tasks: Option<u32>,

    /// Cgroups with running tasks to make room for [default: 4095]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub max_cgroups: Option<u32>,

    /// Time softirqs for the cause `interrupt`, if the kernel does not time interrupts itself
    #[arg(long, value_name = "on|off", default_value = "on", hide_possible_values = true)]
    #[arg(action = clap::ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    pub softirq_hooks: bool,
}
