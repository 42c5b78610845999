/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The replay PMU: a stand-in for Intel PT and CoreSight, for tests in emulated guests.
 *
 * It has the real drivers' sysfs files, checks attributes as they do, and writes through the
 * kernel's own AUX ring. Its trace is what the hardware would make of the user code that a
 * workload reports, at the time and on the CPU of each report.
 */
#pragma once

#include <linux/perf_event.h>

#include "step.h"

enum model { PT, ETE, ETM4, ETM3 };

/* One CPU's trace unit. All of it is used with interrupts off. */
struct unit {
	struct perf_output_handle handle;
	/* NULL while the unit is not tracing. */
	struct perf_event *event;
	/* Since the handle was opened, and since the last sync point. */
	unsigned long written;
	unsigned long since_sync;
	/* TRBE: how much it may write before it stops. */
	unsigned long room;
	/* CoreSight: whether the driver has left thread ids on. */
	bool has_ids;
	/* PT: the time that the packets have reached, or 0 if a TSC is due; and the steps so far. */
	u64 told;
	unsigned long steps;
	unsigned long len;
	u8 packets[48 * MOST_TURNS];
};

#define SYNC_IS_DUE (1UL << 40)

struct ring {
	u8 *bytes;
	unsigned long size;
	bool overwrites;
	cpumask_t announced;
	/* Of a shared sink's trace ids. */
	int ids;
};

/* A call that the module itself has made: from the start of `outer` to its return. */
struct kernel_call {
	unsigned long outer, back_in_outer, after_outer;
};

extern enum model model;
extern bool el2, vmx;

int models_register(struct pmu *pmu);
void models_unregister(struct pmu *pmu);
bool model_opens(const struct perf_event_attr *attr);
bool model_starts(const struct perf_event_attr *attr);
bool model_has_sink(u32 id);
u32 model_sink_id(int cpu);

void packets_encode(struct unit *unit, const struct step *step, unsigned long returns_to);
void packets_encode_kernel(struct unit *unit, const struct kernel_call *call);

bool output_start(struct unit *unit, struct perf_event *event);
void output_packets(struct unit *unit);
void output_stop(struct unit *unit);
