// SPDX-License-Identifier: MIT OR Apache-2.0
/* The packets for one step of a workload, from its return to user space until it leaves again. */

#include <linux/module.h>
#include <linux/timex.h>

#include "replay.h"

/* PT: whether time passes in MTC and CYC packets, instead of a TSC for each step. */
static bool ticks;
module_param(ticks, bool, 0444);
/* PT: each so many steps are lost to an overflow. */
static uint overflow_period;
module_param(overflow_period, uint, 0444);
/* PT: whether a direct branch out of a filter gets no address, as with the erratum SKL014. */
static bool skl014;
module_param(skl014, bool, 0444);
/* PT: a process that stands for a virtual machine, and what that adds to the TSC. */
static int guest_pid;
module_param(guest_pid, int, 0644);
static long guest_offset;
module_param(guest_offset, long, 0644);

/* As in tsc_art_ratio. A cycle is one tick of the TSC. */
#define TSC_PER_CRYSTAL 100
/* Hardware may skip MTCs, but fewer than would wrap their eight bits. */
#define MTC_STRIDE 200
#define MOST_MTCS 1024

#define PUT(unit, ...) put(unit, (u8[]){ __VA_ARGS__ }, sizeof((u8[]){ __VA_ARGS__ }))

static void put(struct unit *unit, const void *bytes, int len)
{
	memcpy(&unit->packets[unit->len], bytes, len);
	unit->len += len;
}

/* A header, and the low bytes of a number. */
static void put_number(struct unit *unit, u8 header, u64 number, int len)
{
	PUT(unit, header);
	put(unit, &number, len);
}

static bool is_traced(struct perf_event *event, unsigned long address)
{
	for (int i = 0; i < event->pmu->nr_addr_filters; i++)
		if (address - event->addr_filter_ranges[i].start < event->addr_filter_ranges[i].size)
			return true;
	return list_empty(&perf_event_addr_filters(event)->list);
}

/* PT's packets with a six-byte address. */
enum { TIP = 0x6d, TIP_PGE = 0x71, TIP_PGD = 0x61, FUP = 0x7d };

static void pt_tsc(struct unit *unit, long offset)
{
	u64 now = get_cycles();

	if (unit->event->attr.config & BIT(10))
		put_number(unit, 0x19, now + offset, 7);
	if (ticks && unit->event->attr.config & BIT(9)) {
		/* TMA. */
		PUT(unit, 0x02);
		put_number(unit, 0x73, (u16)(now / TSC_PER_CRYSTAL) | now % TSC_PER_CRYSTAL << 24, 5);
		unit->told = now;
	}
}

static void pt_cyc(struct unit *unit, u64 until)
{
	u64 cycles = until - unit->told;

	unit->told = until;
	if (!(unit->event->attr.config & BIT(1)))
		return;
	PUT(unit, cycles << 3 | (cycles >= 32) << 2 | 3);
	for (cycles >>= 5; cycles; cycles >>= 7)
		PUT(unit, cycles << 1 | (cycles >= 128));
}

static void pt_time(struct unit *unit)
{
	u64 period = TSC_PER_CRYSTAL << (unit->event->attr.config >> 14 & 15);
	u64 now = get_cycles(), mtc = unit->told / period, last = now / period;

	if (!unit->told || last - mtc > MOST_MTCS * MTC_STRIDE)
		return pt_tsc(unit, 0);
	while (mtc < last) {
		mtc = min(mtc + MTC_STRIDE, last);
		pt_cyc(unit, mtc * period);
		PUT(unit, 0x59, mtc);
	}
	pt_cyc(unit, now);
}

static void pt_loop(struct unit *unit, const struct step *step)
{
	bool compresses = !(unit->event->attr.config & BIT(11));
	u8 bits = 1;

	for (unsigned long left = step->turns; left--;) {
		if (compresses)
			bits = bits << 1 | 1;
		else
			put_number(unit, TIP, step->to, 6);
		bits = bits << 1 | (left > 0);
		if (bits >= 64 || !compresses || !left) {
			PUT(unit, bits << 1);
			bits = 1;
		}
	}
}

static void pt_sync_if_due(struct unit *unit)
{
	bool is_guest = current->tgid == guest_pid;

	if (unit->since_sync < 2048UL << (unit->event->attr.config >> 24 & 15))
		return;
	/* MTCs are the host's, and go on. With only user code traced, no PIP tells of the guest. */
	if (is_guest)
		pt_time(unit);
	for (int i = 0; i < 8; i++)
		PUT(unit, 0x02, 0x82);
	pt_tsc(unit, is_guest ? guest_offset : 0);
	/* CBR and PSBEND. */
	PUT(unit, 0x02, 0x03, 24, 0, 0x02, 0x23);
	unit->since_sync = 0;
}

static void encode_pt(struct unit *unit, const struct step *step, bool starts_inside,
		      bool ends_inside)
{
	pt_sync_if_due(unit);
	if (overflow_period && ++unit->steps % overflow_period == 0) {
		unit->told = 0;
		return PUT(unit, 0x02, 0xf3);
	}
	pt_time(unit);
	/* MODE.Exec: 64 bits. */
	PUT(unit, 0x99, 0x01);
	put_number(unit, TIP_PGE, starts_inside ? step->from : step->to, 6);
	if (!ends_inside && skl014 && step->branch == DIRECT)
		return PUT(unit, 0x01);
	if (!ends_inside)
		return put_number(unit, TIP_PGD, step->to, 6);
	if (starts_inside && step->branch == INDIRECT)
		put_number(unit, TIP, step->to, 6);
	if (starts_inside && (step->branch == TAKEN || step->branch == NOT_TAKEN))
		PUT(unit, step->branch == TAKEN ? 0x06 : 0x04);
	if (step->branch == LOOP)
		pt_loop(unit, step);
	if (step->is_trap)
		put_number(unit, FUP, step->to, 6);
	/* TIP.PGD with no address. */
	PUT(unit, 0x01);
}

enum { ATOM_N = 0xf6, ATOM_E = 0xf7, ATOMS_EE = 0xdb, LAST_ADDRESS = 0x90 };

static void etm_address(struct unit *unit, u8 header, u64 address)
{
	PUT(unit, header, address >> 2 & 0x7f);
	put_number(unit, address >> 9 & 0x7f, address >> 16, 6);
}

static void etm_time(struct unit *unit)
{
	u64 ticks = get_cycles();

	if (!(unit->event->attr.config & (BIT(28) | GENMASK(7, 4))))
		return;
	PUT(unit, model == ETM3 ? 0x42 : 0x02);
	for (int i = 0; i < 8; i++, ticks >>= 7)
		PUT(unit, (u8)ticks | 0x80);
	PUT(unit, ticks);
}

/* Tracing comes on at `address`, in A64 code at the non-secure exception level `level`. */
static void etm_enter(struct unit *unit, unsigned long address, u8 level)
{
	bool has_context_id = unit->has_ids && unit->event->attr.config & BIT(14);
	bool has_vmid = unit->has_ids && unit->event->attr.config & BIT(15);

	if (unit->since_sync >= 4096) {
		/* A-sync and Trace Info. */
		PUT(unit, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80, 0x01, 0x01, 0x00);
		unit->since_sync = 0;
	}
	/* Trace On, then an address with its context. */
	PUT(unit, 0x04);
	etm_address(unit, 0x85, address);
	PUT(unit, has_context_id << 7 | has_vmid << 6 | 0x30 | level);
	for (int i = 0; i < has_vmid + has_context_id; i++)
		put(unit, &current->pid, 4);
	etm_time(unit);
}

static void encode_etm4(struct unit *unit, const struct step *step, unsigned long returns_to,
			bool starts_inside, bool ends_inside)
{
	etm_enter(unit, starts_inside ? step->from : step->to, 0);
	if (starts_inside && (step->branch == DIRECT || step->branch == INDIRECT))
		PUT(unit, ATOM_E);
	if (starts_inside && step->branch == INDIRECT)
		etm_address(unit, 0x9d, step->to);
	for (unsigned long turn = 1; step->branch == LOOP && turn <= step->turns; turn++) {
		PUT(unit, ATOMS_EE);
		if (turn == 1)
			etm_address(unit, 0x9d, step->to);
		else
			PUT(unit, LAST_ADDRESS);
		PUT(unit, turn < step->turns ? ATOM_E : ATOM_N);
	}
	if (!ends_inside)
		return;
	/* The system call's exception. */
	PUT(unit, 0x06, 0x05);
	etm_address(unit, 0x9d, returns_to);
}

void packets_encode(struct unit *unit, const struct step *step, unsigned long returns_to)
{
	bool has_target = step->branch != STRAIGHT && step->branch != LOOP;
	bool starts_inside = is_traced(unit->event, step->from);
	bool ends_inside = has_target ? is_traced(unit->event, step->to) : starts_inside;

	unit->len = 0;
	if (!starts_inside && !ends_inside)
		return;
	if (model == PT) {
		encode_pt(unit, step, starts_inside, ends_inside);
	} else if (model == ETM3) {
		/* No guest runs 32-bit code, so this is only an A-sync and the time. */
		PUT(unit, 0, 0, 0, 0, 0, 0x80);
		etm_time(unit);
	} else {
		encode_etm4(unit, step, returns_to, starts_inside, ends_inside);
	}
	unit->since_sync += unit->len;
}

void packets_encode_kernel(struct unit *unit, const struct kernel_call *call)
{
	unit->len = 0;
	if (model == PT) {
		pt_sync_if_due(unit);
		pt_time(unit);
		PUT(unit, 0x99, 0x01);
		put_number(unit, TIP_PGE, call->outer, 6);
		put_number(unit, TIP, call->back_in_outer, 6);
		put_number(unit, TIP_PGD, call->after_outer, 6);
	} else if (model != ETM3) {
		etm_enter(unit, call->outer, el2 ? 2 : 1);
		PUT(unit, ATOMS_EE);
		etm_address(unit, 0x9d, call->back_in_outer);
		PUT(unit, ATOM_E);
		etm_address(unit, 0x9d, call->after_outer);
	}
	unit->since_sync += unit->len;
}
