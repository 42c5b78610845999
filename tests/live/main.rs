//! The real binary on a real kernel, as root.
//!
//! `cargo xtask test` runs these on the host, and `cargo xtask vm` in guests. A test's name says
//! where it belongs: `guest_only` or `host_only`. The `kernel` and `cgroups` modules run on every
//! kernel, and `cgroups` under each layout.

mod agent;
mod api;
mod blame;
mod blame_real;
mod blockers;
mod catch;
mod catch_safety;
mod causes;
mod cgroups;
mod explain;
mod function_names;
mod gaps;
mod hwtrace;
mod interruptions;
mod isolated_cpus;
mod kernel;
mod kubernetes;
mod limits;
mod many_cpus;
mod noisy_neighbour;
mod ongoing;
mod perf_sched;
mod programs;
mod prometheus;
mod quotas;
mod reports;
mod runtimes;
mod scale;
mod scene;
mod security_modules;
mod selectors;
mod series_budget;
mod soak;
mod stacks;
mod startup;
mod store;
mod tail;
mod tiers;
mod timehist;
mod tls;
mod top;
