// SPDX-License-Identifier: MIT OR Apache-2.0
/* The three ways into the AUX ring: PT's tables, TRBE, and an ETR that all CPUs share. */

#include <linux/module.h>
#include <linux/pid_namespace.h>

#include "replay.h"

/* PT: whether VMX is on, in a CPU that cannot trace then. */
bool vmx;
module_param(vmx, bool, 0644);
/* TRBE: whether it has the erratum for which the driver starts each run on a page of its own. */
static bool fill_erratum;
module_param(fill_erratum, bool, 0444);

#define IGNORE 0x70
#define TRBE_ALIGNMENT 64
#define ERRATUM_SKIP 256
#define FRAME 16
#define FRAME_DATA 14

/* Goes round, with no interrupt, until its last user stops. */
static struct {
	raw_spinlock_t lock;
	int users;
	unsigned long written;
	u8 bytes[256 << 10];
} etr = { .lock = __RAW_SPIN_LOCK_UNLOCKED(etr.lock) };

static u8 trace_id(void)
{
	return model == ETE ? 1 : 1 + smp_processor_id();
}

static void store(struct unit *unit, u8 byte)
{
	struct ring *ring = perf_get_aux(&unit->handle);

	ring->bytes[(unit->handle.head + unit->written++) & (ring->size - 1)] = byte;
}

static void end(struct unit *unit, u64 flags)
{
	struct ring *ring = perf_get_aux(&unit->handle);

	if (ring->overwrites)
		unit->handle.head += unit->written;
	/* PT knows only where in the ring it is. */
	if (ring->overwrites && model == PT) {
		unit->handle.head &= ring->size - 1;
		unit->written = ring->size;
	}
	perf_aux_output_flag(&unit->handle, flags | (vmx ? PERF_AUX_FLAG_PARTIAL : 0));
	perf_aux_output_end(&unit->handle, unit->written);
	unit->event = NULL;
}

/* Moves the head on over Ignore packets, which no record covers. */
static void skip(struct unit *unit, unsigned long len)
{
	while (unit->written < len)
		store(unit, IGNORE);
	unit->written = 0;
	perf_aux_output_skip(&unit->handle, len);
}

/* TRBE stops at a page boundary: the last before the tail, or the first from the wakeup on. */
static unsigned long trbe_room(struct unit *unit, struct ring *ring)
{
	struct perf_output_handle *handle = &unit->handle;
	unsigned long alignment = fill_erratum ? PAGE_SIZE : TRBE_ALIGNMENT, limit;

	/* The driver aligns the head only in a ring that is not overwritten. */
	if (ring->overwrites && fill_erratum && !PAGE_ALIGNED(handle->head))
		return 0;
	if (ring->overwrites)
		return ring->size - handle->head % ring->size;
	skip(unit, min(-handle->head % alignment, handle->size));
	limit = min3(round_down(handle->head + handle->size, PAGE_SIZE),
		     round_up(handle->head + 1, ring->size), round_up(handle->wakeup, PAGE_SIZE));
	if (limit > handle->head)
		return limit - handle->head;
	skip(unit, handle->size);
	return 0;
}

static bool begin(struct unit *unit, struct perf_event *event)
{
	struct ring *ring = perf_aux_output_begin(&unit->handle, event);

	unit->written = 0;
	unit->event = ring ? event : NULL;
	if (model != PT)
		unit->since_sync = SYNC_IS_DUE;
	if (!ring || model != ETE)
		return ring;
	perf_aux_output_flag(&unit->handle, PERF_AUX_FLAG_CORESIGHT_FORMAT_RAW);
	unit->room = trbe_room(unit, ring);
	if (!unit->room) {
		end(unit, PERF_AUX_FLAG_TRUNCATED);
		return false;
	}
	while (fill_erratum && unit->written < ERRATUM_SKIP)
		store(unit, IGNORE);
	return true;
}

bool output_start(struct unit *unit, struct perf_event *event)
{
	struct ring *ring;

	if (!begin(unit, event))
		return false;
	if (!model_starts(&event->attr)) {
		end(unit, PERF_AUX_FLAG_TRUNCATED);
		return false;
	}
	unit->told = 0;
	/* That is whichever task the start has interrupted, traced or not. */
	unit->has_ids = task_active_pid_ns(current) == &init_pid_ns;
	/* Only PT tells the core that it has started, and it starts with a PSB only then. */
	if (model == PT && !event->hw.config++) {
		event->attach_state |= PERF_ATTACH_ITRACE;
		unit->since_sync = SYNC_IS_DUE;
	}
	ring = perf_get_aux(&unit->handle);
	if (model != PT && !cpumask_test_and_set_cpu(smp_processor_id(), &ring->announced))
		perf_report_aux_output_id(event, 1ULL << 56 | trace_id() |
						 (u64)model_sink_id(smp_processor_id()) << 8);
	if (model >= ETM4) {
		guard(raw_spinlock)(&etr.lock);
		etr.users++;
	}
	return true;
}

/* Each frame has the unit's id and 14 of its bytes, the last filled up with Ignore packets. */
static void output_frames(struct unit *unit)
{
	guard(raw_spinlock)(&etr.lock);
	while (unit->len % FRAME_DATA)
		unit->packets[unit->len++] = model == ETM3 ? 0x66 : 0x70;
	for (unsigned long at = 0; at < unit->len; at += FRAME_DATA, etr.written += FRAME) {
		u8 *frame = &etr.bytes[etr.written % sizeof(etr.bytes)];

		frame[0] = trace_id() << 1 | 1;
		memcpy(frame + 1, &unit->packets[at], FRAME_DATA);
		frame[15] = 0;
		for (int even = 2; even < 15; even += 2) {
			frame[15] |= (frame[even] & 1) << even / 2;
			frame[even] &= ~1;
		}
	}
}

void output_packets(struct unit *unit)
{
	struct perf_output_handle *handle = &unit->handle;
	struct ring *ring = perf_get_aux(handle);
	struct perf_event *event = unit->event;

	if (model >= ETM4)
		return output_frames(unit);
	for (unsigned long at = 0; at < unit->len; at++) {
		store(unit, unit->packets[at]);
		if (model == PT && !ring->overwrites && unit->written == handle->size)
			return end(unit, PERF_AUX_FLAG_TRUNCATED);
		if (model == PT ? ring->overwrites || handle->head + unit->written != handle->wakeup :
				  unit->written < unit->room)
			continue;
		/* PT's interrupt loses nothing. TRBE has stopped by the time its own comes. */
		end(unit, model == PT ? 0 : PERF_AUX_FLAG_COLLISION);
		if (!begin(unit, event) || model != PT)
			return;
	}
}

/* Copies the newest frames into the ring. Says whether older ones are lost. */
static bool drain_etr(struct unit *unit, struct ring *ring)
{
	unsigned long room = ring->overwrites ? ring->size : round_down(unit->handle.size, FRAME);
	unsigned long len = min3(etr.written, room, (unsigned long)sizeof(etr.bytes));
	bool has_lost = len < etr.written;

	for (unsigned long at = 0; at < len; at++) {
		u8 barrier = at % 4 == 3 ? 0x7f : 0xff;
		u8 byte = etr.bytes[(etr.written - len + at) % sizeof(etr.bytes)];

		store(unit, has_lost && at < FRAME ? barrier : byte);
	}
	etr.written = 0;
	return has_lost;
}

void output_stop(struct unit *unit)
{
	struct ring *ring = perf_get_aux(&unit->handle);
	bool has_lost = false;

	if (model >= ETM4) {
		guard(raw_spinlock)(&etr.lock);
		has_lost = !--etr.users && drain_etr(unit, ring);
	}
	end(unit, has_lost && !ring->overwrites ? PERF_AUX_FLAG_TRUNCATED : 0);
}
