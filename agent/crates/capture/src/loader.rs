//! Configures, loads and attaches the eBPF programs.

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use aya::maps::{Map, MapError};
use aya::programs::{BtfTracePoint, Iter, Program, ProgramError};
use aya::{Btf, Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use runlag_layout::{Bounds, Config, Control};

use crate::btf::KernelTypes;
use crate::cgroups::Cgroups;
use crate::error::During;
use crate::mapped::Mapped;
use crate::offsets::Offsets;
use crate::pending::AtStart;
use crate::relocate::relocate;
use crate::ring::Rings;
use crate::settings::Sizes;
use crate::{Capture, Error, Settings, census, host};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../bpf/runlag.o");

/// Shorter delays are everyday scheduling, and are left to the histograms.
const NOTABLE_NS: u64 = 1_000_000;

/// In the order of attachment. Removals come before the switch hook gives out cgroup slots, and
/// wakeups after it: a wakeup whose switch was missed would look like a wait without end.
const HOOKS: [&str; 8] = [
    "cgroup_attach_task",
    "cgroup_rmdir",
    "cgroup_rename",
    "sched_process_exec",
    "sched_switch",
    "sched_waking",
    "sched_wakeup_new",
    "sched_migrate_task",
];

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Global(Config);

// SAFETY: the configuration is integers, without padding between them.
unsafe impl aya::Pod for Global {}

impl Capture {
    /// Starts tracing the scheduler.
    pub fn attach(settings: &Settings) -> Result<Self, Error> {
        host::check_privileges()?;
        host::check_btf()?;
        let sizes = settings.sizes(host::Cpus::read()?)?;
        let mut programs = load(settings, sizes)?;
        // Parsing BTF took tens of megabytes, which the allocator would keep.
        host::release_free_memory();

        let warnings = EbpfLogger::init(&mut programs).during("open the eBPF log")?;
        let cgroups = Cgroups::new(&mut programs, settings.group_of.clone())?;
        let rings = Rings::new(
            Mapped::new(&programs, "CPUS")?,
            Mapped::new(&programs, "RINGS")?,
            sizes.ring_records,
        );
        let tasks = Mapped::new(&programs, "TASKS")?;
        let samples = Mapped::new(&programs, "SAMPLES")?;
        let delay_notices = Mutex::new(take_map(&mut programs, "DELAY_NOTICES")?);
        let control = Mapped::<Control>::new(&programs, "CONTROL")?;

        for hook in HOOKS {
            program::<BtfTracePoint>(&mut programs, hook)?
                .attach()
                .during(&format!("attach to {hook}"))?;
        }
        let clock = host::Clock::new();
        let armed_at = clock.now();
        control.word(0, 0).store(armed_at, Ordering::Relaxed);

        Ok(Self {
            at_start: AtStart::new(&census::take(&mut programs)?, clock.now()),
            map_bytes: rings.bytes() + tasks.bytes() + cgroups.bytes() + samples.bytes(),
            programs: Mutex::new(programs),
            warnings: Mutex::new(warnings),
            cgroups: Mutex::new(cgroups),
            totals: Mutex::default(),
            timers: Mutex::default(),
            delay_notices,
            samples,
            clock,
            rings,
            tasks,
            armed_at,
        })
    }
}

/// The object and its configuration, both fitted to this kernel.
fn fit(settings: &Settings, sizes: Sizes) -> Result<(Vec<u8>, Config), Error> {
    let types = KernelTypes::read()?;
    let hierarchy = host::cpu_hierarchy()?;
    let offsets = Offsets::find(&types, hierarchy != 0)?;
    let config = Config {
        bounds: Bounds::new(&settings.bounds),
        cgroup_bounds: Bounds::new(&settings.cgroup_bounds),
        notable_ns: settings.incident_ns.map_or(u64::MAX, |incident| incident.min(NOTABLE_NS)),
        incident_ns: settings.incident_ns.unwrap_or(u64::MAX),
        task_mask: sizes.task_slots - 1,
        ring_mask: sizes.ring_records - 1,
        cgroup_slots: sizes.cgroup_slots,
        hierarchy,
        has_prev_state: types.switch_has_prev_state()?.into(),
        throttle_clock: offsets.throttle_clock as u32,
        has_idle_groups: offsets.has_idle_groups.into(),
        probed: offsets.probed,
        program: crate::offsets::of_program(&types)?,
    };
    Ok((relocate(OBJECT, &offsets.fields)?, config))
}

fn load(settings: &Settings, sizes: Sizes) -> Result<Ebpf, Error> {
    let (object, config) = fit(settings, sizes)?;
    let recorded = sizes.cpus.recorded();
    let mut programs = EbpfLoader::new()
        .btf(None)
        .override_global("CONFIG", &Global(config), true)
        .map_max_entries("CPUS", sizes.cpus.possible)
        .map_max_entries("TASKS", sizes.task_slots)
        .map_max_entries("RINGS", recorded * sizes.ring_records)
        .map_max_entries("CGROUP_COUNTERS", recorded * sizes.cgroup_slots)
        .map_max_entries("CGROUP_SLOTS", sizes.cgroup_slots)
        .map_max_entries("CGROUP_FREE", sizes.cgroup_slots)
        .map_max_entries("SAMPLES", recorded * runlag_layout::SAMPLES_PER_CPU)
        .map_max_entries("CGROUP_STATES", sizes.cgroup_slots)
        .load(&object)
        .during("create the eBPF maps")?;
    let btf = Btf::from_sys_fs().map_err(|error| Error::NoBtf(error.to_string()))?;
    for hook in HOOKS {
        program::<BtfTracePoint>(&mut programs, hook)?
            .load(hook, &btf)
            .map_err(shortened)
            .during(&format!("load the {hook} program"))?;
    }
    program::<Iter>(&mut programs, "census")?
        .load("task", &btf)
        .map_err(shortened)
        .during("load the census")?;
    Ok(programs)
}

/// Replaces the verifier's log by what it means.
pub(crate) fn shortened(error: ProgramError) -> Box<dyn std::error::Error + Send + Sync> {
    match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            log::debug!("{log}");
            crate::error::load_failure(io_error, &log)
        }
        other => other.into(),
    }
}

pub(crate) fn take_map<M>(programs: &mut Ebpf, name: &str) -> Result<M, Error>
where
    M: TryFrom<Map, Error = MapError>,
{
    let action = format!("open the map {name}");
    let map = programs.take_map(name).ok_or("the eBPF object has no such map").during(&action)?;
    map.try_into().during(&action)
}

pub(crate) fn program<'a, P>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut P, Error>
where
    &'a mut P: TryFrom<&'a mut Program>,
{
    let found = programs.program_mut(name).and_then(|program| program.try_into().ok());
    found.ok_or("the eBPF object has no such program").during(&format!("find {name}"))
}
