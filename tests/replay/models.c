// SPDX-License-Identifier: MIT OR Apache-2.0
/* What each model of hardware shows in sysfs, and which attributes its driver takes. */

#include <linux/device.h>
#include <linux/module.h>
#include <linux/slab.h>

#include "replay.h"

static char *name = "pt";
module_param_named(model, name, charp, 0444);
/* PT: the masks of valid periods. A Broadwell has none, and an Atom few. */
static uint mtc_periods = 0x249, psb_periods = 0x3f;
module_param(mtc_periods, uint, 0444);
module_param(psb_periods, uint, 0444);
/* CoreSight: whether `timestamp` has four bits, as on newer kernels. */
static bool wide;
module_param(wide, bool, 0444);
/* CoreSight: whether the kernel is at EL2, where it keeps the pid in the VMID. */
bool el2;
module_param(el2, bool, 0444);

#define ETR_ID 0x6a1b2c3d
#define TRBE_ID 0x7b000000

enum model model;

struct text {
	struct kobj_attribute attribute;
	char value[32];
};

static struct kobject *folders[64];
static int folder_count;

static ssize_t show(struct kobject *folder, struct kobj_attribute *attribute, char *page)
{
	int cpu;

	/* The ETMv4 driver asks the CPU for its registers, and does not notice if that fails. */
	if (model != ETM3 && sscanf(kobject_name(folder->parent), "cpu%d", &cpu) == 1 &&
	    !cpu_online(cpu))
		return sysfs_emit(page, "0x0\n");
	return sysfs_emit(page, "%s\n", container_of(attribute, struct text, attribute)->value);
}

static ssize_t show_top(struct device *device, struct device_attribute *attribute, char *page)
{
	return sysfs_emit(page, "%s\n", attribute->attr.name[0] == 't' ? "200:2" : "24");
}

static struct device_attribute timing[] = {
	__ATTR(tsc_art_ratio, 0444, show_top, NULL),
	__ATTR(max_nonturbo_ratio, 0444, show_top, NULL),
};

static struct kobject *add_folder(struct kobject *parent, const char *name)
{
	return folders[folder_count++] = kobject_create_and_add(name, parent);
}

/* Adds a file for each NAME=VALUE, which spaces divide. Their memory is never freed. */
static __printf(2, 3) void add_files(struct kobject *folder, const char *format, ...)
{
	char *list, *value;
	va_list arguments;

	va_start(arguments, format);
	list = kvasprintf(GFP_KERNEL, format, arguments);
	va_end(arguments);
	while ((value = strsep(&list, " "))) {
		struct text *text = kzalloc(sizeof(*text), GFP_KERNEL | __GFP_NOFAIL);

		text->attribute.attr = (struct attribute){ .name = strsep(&value, "="), .mode = 0444 };
		text->attribute.show = show;
		strscpy(text->value, value);
		WARN_ON(sysfs_create_file(folder, &text->attribute.attr));
	}
}

static void describe_pt(struct device *pmu)
{
	add_files(add_folder(&pmu->kobj, "format"),
		  "pt=config:0 cyc=config:1 pwr_evt=config:4 fup_on_ptw=config:5 mtc=config:9 "
		  "tsc=config:10 noretcomp=config:11 ptw=config:12 branch=config:13 "
		  "mtc_period=config:14-17 cyc_thresh=config:19-22 psb_period=config:24-27 "
		  "event=config:31 notnt=config:55");
	add_files(add_folder(&pmu->kobj, "caps"),
		  "mtc=%d mtc_periods=%x psb_cyc=%d psb_periods=%x cycle_thresholds=%x "
		  "ip_filtering=1 num_address_ranges=2 cr3_filtering=1 max_subleaf=1 ptwrite=0 "
		  "power_event_trace=0 event_trace=0 tnt_disable=0 topa_output=1 payloads_lip=0 "
		  "topa_multiple_entries=1 single_range_output=1 output_subsys=0",
		  !!mtc_periods, mtc_periods, !!psb_periods, psb_periods, psb_periods ? 0x3fff : 0);
	WARN_ON(device_create_file(pmu, &timing[0]) || device_create_file(pmu, &timing[1]));
}

static void describe_coresight(struct kobject *pmu)
{
	struct kobject *sinks = add_folder(pmu, "sinks");
	int cpu;

	add_files(add_folder(pmu, "format"),
		  "preset=config:0-3 branch_broadcast=config:8 cycacc=config:12 contextid=config:%d "
		  "contextid1=config:14 contextid2=config:15 timestamp=config:%s retstack=config:29 "
		  "sinkid=config2:0-31 configid=config2:32-63 cc_threshold=config3:0-11",
		  el2 ? 15 : 14, wide ? "4-7" : "28");
	if (model != ETE)
		add_files(sinks, "tmc_etr0=%#x", ETR_ID);
	for_each_present_cpu(cpu) {
		struct kobject *unit, *mgmt;
		char name[16];

		snprintf(name, sizeof(name), "cpu%d", cpu);
		unit = add_folder(pmu, name);
		mgmt = add_folder(unit, "mgmt");
		if (model == ETM3) {
			add_files(mgmt, "etmccer=0x344008f2 etmidr=0x410cf250");
			continue;
		}
		add_files(unit, "ts_source=1");
		add_files(mgmt, "trcauthstatus=0xcc trcdevarch=%#x",
			  model == ETE ? 0x47705a13 : 0x47734a13);
		add_files(add_folder(unit, "trcidr"),
			  "trcidr0=0x28000ea1 trcidr1=%#x trcidr2=%#x trcidr8=0x0",
			  model == ETE ? 0x4100fff0 : 0x4100f433, model == ETE ? 0xc0001088 : 0x488);
		if (model == ETE)
			add_files(sinks, "trbe%d=%#x", cpu, model_sink_id(cpu));
	}
}

int models_register(struct pmu *pmu)
{
	static const char *const names[] = { "pt", "ete", "etm4", "etm3" };
	int found = match_string(names, ARRAY_SIZE(names), name), error;

	if (found < 0 || num_present_cpus() > 16)
		return -EINVAL;
	model = found;
	error = perf_pmu_register(pmu, model == PT ? "intel_pt" : "cs_etm", -1);
	if (!error && model == PT)
		describe_pt(pmu->dev);
	else if (!error)
		describe_coresight(&pmu->dev->kobj);
	return error;
}

void models_unregister(struct pmu *pmu)
{
	while (folder_count)
		kobject_put(folders[--folder_count]);
	perf_pmu_unregister(pmu);
}

/* PT finds fault as an event is opened. */
bool model_opens(const struct perf_event_attr *attr)
{
	u64 config = attr->config, mtc = BIT(9) | GENMASK(17, 14);
	u64 psb_cyc = BIT(1) | GENMASK(22, 19) | GENMASK(27, 24);
	u64 known = BIT(0) | BIT(10) | BIT(11) | BIT(13) | mtc | (psb_periods ? psb_cyc : 0);

	if (model != PT)
		return true;
	if (config & ~known || (config & BIT(13) && !(config & BIT(0))))
		return false;
	if (config & mtc && !(mtc_periods & BIT(config >> 14 & 15)))
		return false;
	return (psb_periods | 1) & BIT(config >> 24 & 15) && (config >> 19 & 15) < 14;
}

/* CoreSight finds fault only as tracing starts. */
bool model_starts(const struct perf_event_attr *attr)
{
	if (model == ETM3)
		return !(attr->config & ~(BIT(12) | BIT(29) | BIT(wide ? 4 : 28)));
	return model == PT || el2 || !(attr->config & BIT(15));
}

u32 model_sink_id(int cpu)
{
	return model == ETE ? TRBE_ID + cpu : ETR_ID;
}

bool model_has_sink(u32 id)
{
	return model == PT || !id || id == model_sink_id(0);
}
