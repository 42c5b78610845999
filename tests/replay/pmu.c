// SPDX-License-Identifier: MIT OR Apache-2.0
/* The PMU's operations, and the device that workloads report to. */

#include <linux/hrtimer.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "replay.h"

/* The attributes of the last event that was given a ring, for tests to read. */
static char opened[256];
module_param_string(opened, opened, sizeof(opened), 0644);

/* How many CPUs a shared sink has trace ids for. */
static int trace_ids = 111;
module_param(trace_ids, int, 0444);
static atomic_t used_ids;
/* The steps that were traced by another process's event, after the core had swapped contexts. */
static unsigned long swapped_steps;
module_param(swapped_steps, ulong, 0444);

static struct unit *units;

static int replay_init(struct perf_event *event)
{
	if (event->attr.type != event->pmu->type)
		return -ENOENT;
	return model_opens(&event->attr) ? 0 : -EINVAL;
}

static void *replay_setup_aux(struct perf_event *event, void **pages, int count, bool overwrites)
{
	const struct perf_event_attr *attr = &event->attr;
	struct page **list __free(kfree) = kcalloc(count, sizeof(*list), GFP_KERNEL);
	struct ring *ring __free(kfree) = kzalloc(sizeof(*ring), GFP_KERNEL);

	if (!list || !ring || !model_has_sink(attr->config2))
		return NULL;
	if (model == ETE && count < 2)
		return NULL;
	ring->ids = model >= ETM4 && event->cpu >= 0;
	if (atomic_read(&used_ids) + ring->ids > trace_ids)
		return NULL;
	for (int i = 0; i < count; i++)
		list[i] = virt_to_page(pages[i]);
	ring->bytes = vmap(list, count, VM_MAP, PAGE_KERNEL);
	ring->size = count * PAGE_SIZE;
	ring->overwrites = overwrites;
	snprintf(opened, sizeof(opened),
		 "config=%llx,%llx,%llx,%llx period=%llu exclude=%d%d%d%d%d watermark=%u ring=%lu",
		 attr->config, attr->config1, attr->config2, attr->config3, attr->sample_period,
		 attr->exclude_user, attr->exclude_kernel, attr->exclude_hv, attr->exclude_host,
		 attr->exclude_guest, attr->aux_watermark, ring->size);
	if (!ring->bytes)
		return NULL;
	atomic_add(ring->ids, &used_ids);
	return no_free_ptr(ring);
}

static void replay_free_aux(void *private)
{
	struct ring *ring = private;

	atomic_sub(ring->ids, &used_ids);
	vunmap(ring->bytes);
	kfree(ring);
}

static void replay_start(struct perf_event *event, int flags)
{
	event->hw.state = output_start(&units[smp_processor_id()], event) ? 0 : PERF_HES_STOPPED;
}

static void replay_stop(struct perf_event *event, int flags)
{
	if (units[smp_processor_id()].event == event)
		output_stop(&units[smp_processor_id()]);
	event->hw.state = PERF_HES_STOPPED;
}

static int replay_add(struct perf_event *event, int flags)
{
	if (units[smp_processor_id()].event)
		return -EBUSY;
	replay_start(event, flags);
	return event->hw.state ? -EINVAL : 0;
}

static void replay_nothing(struct perf_event *event)
{
}

static int replay_check_filters(struct list_head *filters)
{
	struct perf_addr_filter *filter;
	int ranges = 0, addresses = 0;

	list_for_each_entry(filter, filters, entry) {
		if (model == PT && (!filter->size || filter->action == PERF_ADDR_FILTER_ACTION_START))
			return -EOPNOTSUPP;
		if (model != PT && filter->size && filter->action != PERF_ADDR_FILTER_ACTION_FILTER)
			return -EOPNOTSUPP;
		ranges += !!filter->size;
		addresses += !filter->size;
	}
	return ranges + addresses > 2 || (ranges && addresses) ? -EOPNOTSUPP : 0;
}

static struct pmu pmu = {
	.module = THIS_MODULE,
	.capabilities = PERF_PMU_CAP_EXCLUSIVE | PERF_PMU_CAP_ITRACE,
	.task_ctx_nr = perf_sw_context,
	.event_init = replay_init,
	.add = replay_add,
	.del = replay_stop,
	.start = replay_start,
	.stop = replay_stop,
	.read = replay_nothing,
	.setup_aux = replay_setup_aux,
	.free_aux = replay_free_aux,
	.nr_addr_filters = 2,
	.addr_filters_validate = replay_check_filters,
	.addr_filters_sync = replay_nothing,
};

/* Stays on a CPU for so long, however often it is preempted. */
static void spin(unsigned long ns)
{
	unsigned long switches = READ_ONCE(current->nivcsw);
	u64 last = ktime_get_ns();

	for (u64 spent = 0; spent < ns && !signal_pending(current); cond_resched()) {
		u64 now = ktime_get_ns();

		if (switches == READ_ONCE(current->nivcsw)) {
			spent += now - last;
		} else {
			switches = READ_ONCE(current->nivcsw);
			now = ktime_get_ns();
		}
		last = now;
	}
}

/* The only kernel code that is traced. Neither may have a branch but the call and the returns. */
static __attribute__((noipa)) notrace void replay_inner(struct kernel_call *call)
{
	call->back_in_outer = _RET_IP_;
}

static __attribute__((noipa)) notrace void replay_outer(struct kernel_call *call)
{
	replay_inner(call);
	call->after_outer = _RET_IP_;
}

static void trace_step(struct unit *unit, const struct step *step, unsigned long returns_to)
{
	struct task_struct *target = unit->event->hw.target;
	struct kernel_call call = { .outer = (unsigned long)replay_outer };

	if (target && target->tgid != current->tgid)
		swapped_steps++;
	if (unit->event->attr.exclude_user) {
		replay_outer(&call);
		packets_encode_kernel(unit, &call);
	} else {
		packets_encode(unit, step, returns_to);
	}
	output_packets(unit);
}

static long take_step(struct file *file, unsigned int request, unsigned long address)
{
	unsigned long returns_to = instruction_pointer(task_pt_regs(current));
	struct step __user *report = (void __user *)address;
	struct unit *unit;
	struct step step;

	if (request != REPLAY_STEP || copy_from_user(&step, report, sizeof(step)) ||
	    step.turns > MOST_TURNS)
		return -EINVAL;
	local_irq_disable();
	unit = &units[smp_processor_id()];
	if (unit->event && !vmx && step.branch != BEGIN)
		trace_step(unit, &step, returns_to);
	local_irq_enable();
	spin(step.spin_ns);
	if (step.sleep_ns) {
		ktime_t time = step.sleep_ns;

		set_current_state(TASK_INTERRUPTIBLE);
		schedule_hrtimeout(&time, HRTIMER_MODE_REL);
	}
	return put_user(step.is_trap ? step.to : returns_to, &report->from);
}

static const struct file_operations operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = take_step,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "replay_pmu",
	.fops = &operations,
};

static int __init replay_load(void)
{
	units = vzalloc(nr_cpu_ids * sizeof(*units));
	if (!units)
		return -ENOMEM;
	return models_register(&pmu) ?: misc_register(&device);
}

static void __exit replay_unload(void)
{
	misc_deregister(&device);
	models_unregister(&pmu);
	vfree(units);
}

module_init(replay_load);
module_exit(replay_unload);
MODULE_DESCRIPTION("A stand-in for Intel PT and CoreSight, for runlag's tests");
MODULE_LICENSE("Dual MIT/GPL");
