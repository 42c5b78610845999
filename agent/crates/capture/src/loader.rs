//! Configures, loads and attaches the eBPF programs.

use std::os::fd::AsFd;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use aya::programs::tp_btf::BtfTracePointLinkId;
use aya::programs::{BtfTracePoint, Iter, RawTracePoint};
use aya::{Btf, Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use runlag_layout::{Bounds, Config, Control};
use runlag_sync::lock;
use rustc_hash::FxHashMap;

use crate::btf::KernelTypes;
use crate::cgroups::Cgroups;
use crate::error::During;
use crate::inspector::Inspector;
use crate::mapped::Mapped;
use crate::offsets::Offsets;
use crate::pending::AtStart;
use crate::programs::{program, shortened, take_map};
use crate::relocate::relocate;
use crate::ring::Rings;
use crate::settings::Sizes;
use crate::{Capture, Error, Settings, host};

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

/// Only for kernels that do not time interrupts. The end comes first, so that every start has one.
const SOFTIRQ_HOOKS: [&str; 2] = ["softirq_exit", "softirq_entry"];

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
        let copies: aya::maps::RingBuf<_> = take_map(&mut programs, "COPIES")?;
        let control = Mapped::<Control>::new(&programs, "CONTROL")?;

        let watched = Mapped::new(&programs, "WATCHED")?;
        let inspection = Mapped::new(&programs, "INSPECTION")?;

        let mut links = FxHashMap::default();
        for hook in HOOKS {
            links.insert(hook, attach(&mut programs, hook)?);
        }
        let clock = host::Clock::new();
        let armed_at = clock.now();
        control.word(0, 0).store(armed_at, Ordering::Relaxed);

        let mut inspector = Inspector::new(&mut programs, &inspection);
        // A task that is running now may never switch. A CPU that is offline has none.
        (0..sizes.cpus.present).for_each(|cpu| inspector.resync(cpu));
        let at_start = AtStart::new(inspector.waiting_tasks()?, clock.now());
        if !settings.skips_softirqs && !rings.kernel_times_interrupts() {
            for hook in SOFTIRQ_HOOKS {
                links.insert(hook, attach(&mut programs, hook)?);
            }
        }

        Ok(Self {
            at_start,
            links: Mutex::new(links),
            recent_quotas: Mutex::default(),
            new_cgroups: cgroups.notices_fd().during("watch for new cgroups")?,
            watched,
            inspection,
            map_bytes: rings.bytes()
                + tasks.bytes()
                + cgroups.bytes()
                + samples.bytes()
                + u64::from(sizes.copy_bytes),
            copies_fd: copies.as_fd().try_clone_to_owned().during("watch for stack samples")?,
            copies: Mutex::new(copies),
            python_frames: Mutex::default(),
            sizes,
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

    /// Does `work` with one hook detached, as if the kernel skipped it. For testing what follows.
    pub fn without_hook<T>(
        &self,
        hook: &'static str,
        work: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        let action = format!("detach from {hook}");
        let link = lock(&self.links).remove(hook).ok_or("it is not attached").during(&action)?;
        program::<BtfTracePoint>(&mut lock(&self.programs), hook)?.detach(link).during(&action)?;
        let outcome = work();
        let link = attach(&mut lock(&self.programs), hook)?;
        lock(&self.links).insert(hook, link);
        Ok(outcome)
    }
}

fn attach(programs: &mut Ebpf, hook: &str) -> Result<BtfTracePointLinkId, Error> {
    program::<BtfTracePoint>(programs, hook)?.attach().during(&format!("attach to {hook}"))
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
        has_run_queue: offsets.has_run_queue.into(),
        has_sched_info: offsets.has_sched_info.into(),
        has_interrupt_clock: offsets.has_interrupt_clock.into(),
        has_steal_clock: offsets.has_steal_clock.into(),
        offsets: offsets.by_field(),
        probed: offsets.probed,
        program: crate::offsets::of_program(&types)?,
        stack: crate::offsets::of_stack(&types, !settings.skips_stack_copies)?,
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
        .map_max_entries("CGROUP_INTERRUPTIONS", recorded * sizes.cgroup_slots)
        .map_max_entries("CGROUP_SLOTS", sizes.cgroup_slots)
        .map_max_entries("CGROUP_FREE", sizes.cgroup_slots)
        .map_max_entries("SAMPLES", recorded * runlag_layout::SAMPLES_PER_CPU)
        .map_max_entries("COPIES", sizes.copy_bytes)
        .map_max_entries("CGROUP_STATES", sizes.cgroup_slots)
        .load(&object)
        .during("create the eBPF maps")?;
    let btf = Btf::from_sys_fs().map_err(|error| Error::NoBtf(error.to_string()))?;
    for hook in HOOKS.into_iter().chain(SOFTIRQ_HOOKS) {
        program::<BtfTracePoint>(&mut programs, hook)?
            .load(hook, &btf)
            .map_err(shortened)
            .during(&format!("load the {hook} program"))?;
    }
    for name in ["inspect_task", "resync_cpu"] {
        program::<RawTracePoint>(&mut programs, name)?
            .load()
            .map_err(shortened)
            .during(&format!("load the {name} program"))?;
    }
    program::<Iter>(&mut programs, "list_ids")?
        .load("task", &btf)
        .map_err(shortened)
        .during("load the task iterator")?;
    Ok(programs)
}
