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

static void pt_tsc(struct unit *unit)
{
	u64 now = get_cycles();

	if (unit->event->attr.config & BIT(10))
		put_number(unit, 0x19, now, 7);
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
		return pt_tsc(unit);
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

static void encode_pt(struct unit *unit, const struct step *step)
{
	bool has_target = step->branch != STRAIGHT && step->branch != LOOP;
	bool starts_inside = is_traced(unit->event, step->from);
	bool ends_inside = has_target ? is_traced(unit->event, step->to) : starts_inside;

	if (!starts_inside && !ends_inside)
		return;
	if (unit->since_sync >= 2048UL << (unit->event->attr.config >> 24 & 15)) {
		for (int i = 0; i < 8; i++)
			PUT(unit, 0x02, 0x82);
		pt_tsc(unit);
		/* CBR and PSBEND. */
		PUT(unit, 0x02, 0x03, 24, 0, 0x02, 0x23);
		unit->since_sync = 0;
	}
	if (overflow_period && ++unit->steps % overflow_period == 0) {
		unit->told = 0;
		return PUT(unit, 0x02, 0xf3);
	}
	pt_time(unit);
	/* MODE.Exec: 64 bits. */
	PUT(unit, 0x99, 0x01);
	put_number(unit, TIP_PGE, starts_inside ? step->from : step->to, 6);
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

static void encode_etm4(struct unit *unit, const struct step *step, unsigned long returns_to)
{
	if (unit->since_sync >= 4096) {
		/* A-sync and Trace Info. */
		PUT(unit, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80, 0x01, 0x01, 0x00);
		unit->since_sync = 0;
	}
	/* Trace On, then an address with its context: A64 at non-secure EL0. */
	PUT(unit, 0x04);
	etm_address(unit, 0x85, step->from);
	if (unit->event->attr.config & BIT(14))
		put_number(unit, 0xb0, current->pid, 4);
	else
		PUT(unit, 0x30);
	etm_time(unit);
	if (step->branch == DIRECT || step->branch == INDIRECT)
		PUT(unit, ATOM_E);
	if (step->branch == INDIRECT)
		etm_address(unit, 0x9d, step->to);
	for (unsigned long turn = 1; step->branch == LOOP && turn <= step->turns; turn++) {
		PUT(unit, ATOMS_EE);
		if (turn == 1)
			etm_address(unit, 0x9d, step->to);
		else
			PUT(unit, LAST_ADDRESS);
		PUT(unit, turn < step->turns ? ATOM_E : ATOM_N);
	}
	/* The system call's exception. */
	PUT(unit, 0x06, 0x05);
	etm_address(unit, 0x9d, returns_to);
}

void packets_encode(struct unit *unit, const struct step *step, unsigned long returns_to)
{
	unit->len = 0;
	if (model == PT) {
		encode_pt(unit, step);
	} else if (model == ETM3) {
		/* No guest runs 32-bit code, so this is only an A-sync and the time. */
		PUT(unit, 0, 0, 0, 0, 0, 0x80);
		etm_time(unit);
	} else {
		encode_etm4(unit, step, returns_to);
	}
	unit->since_sync += unit->len;
}
