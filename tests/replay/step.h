/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* How a workload tells the replay PMU which code it has just run. */
#pragma once

#define REPLAY_DEVICE "/dev/replay_pmu"
#define REPLAY_STEP 0x5250
#define MOST_TURNS 2048

/* The one branch, if any, between the last report and this one. */
enum branch {
	BEGIN, /* The first report, which has no code before it. */
	STRAIGHT,
	DIRECT,
	INDIRECT,
	TAKEN,
	NOT_TAKEN,
	/* `turns` times: a call of an empty function, its return to `to`, and a conditional branch. */
	LOOP,
};

struct step {
	unsigned long branch;
	/* Where the code began. The module sets it for the next step. */
	unsigned long from;
	unsigned long to;
	unsigned long turns;
	/* The code ended in a trap at `to`, not in a system call. */
	unsigned long is_trap;
	/* What the thread does in the kernel afterwards. */
	unsigned long spin_ns;
	unsigned long sleep_ns;
};
