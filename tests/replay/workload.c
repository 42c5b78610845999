// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * workload SPIN_US SLEEP_US TURNS [SECONDS]
 *
 * A thread named "worker" calls serve() for ever. That calls compute(), which stays on a CPU,
 * doze(), which sleeps, and churn(), which calls leaf() so many times. Prints its pid and tid.
 * With WORKLOAD_FIRST set, the worker is the first thread.
 *
 * Every branch is reported to the replay PMU, so there must be none but those in the source: no
 * conditions, and no optimisation.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "step.h"

#ifdef __x86_64__
#define IOCTL() do { \
	long number = SYS_ioctl; \
	asm volatile("syscall" : "+a"(number) : "D"(device), "S"(REPLAY_STEP), "d"(&step) \
		     : "rcx", "r11", "memory"); \
} while (0)
#define CALL_LEAF(left, back) \
	asm volatile("lea 2f(%%rip), %1; 1: call leaf; 2: dec %0; jnz 1b" : "+r"(left), "=r"(back))
#else
#define IOCTL() \
	asm volatile("mov x0, %0; mov x1, %1; mov x2, %2; mov x8, %3; svc 0" \
		     : : "r"(device), "i"(REPLAY_STEP), "r"(&step), "i"(SYS_ioctl) \
		     : "x0", "x1", "x2", "x8", "memory")
#define CALL_LEAF(left, back) \
	asm volatile("adr %1, 2f; 1: bl leaf; 2: subs %0, %0, 1; b.ne 1b" \
		     : "+r"(left), "=r"(back) : : "x30", "cc")
#endif

#define REPORT(spin, sleep) do { step.spin_ns = spin; step.sleep_ns = sleep; IOCTL(); } while (0)
#define BRANCH(kind, target) (step.branch = kind, step.to = (unsigned long)(target))
#define CALL(function) do { BRANCH(DIRECT, function); function(); REPORT(0, 0); } while (0)
#define RETURN() BRANCH(INDIRECT, __builtin_return_address(0))

asm(".text; .type leaf, %function; leaf: ret; .size leaf, . - leaf");

static struct step step;
static unsigned long device, spin_ns, sleep_ns;

void compute(void)
{
	REPORT(spin_ns, 0);
	RETURN();
}

void doze(void)
{
	REPORT(0, sleep_ns);
	RETURN();
}

void churn(void)
{
	unsigned long left = step.turns, back;

	REPORT(0, 0);
	CALL_LEAF(left, back);
	BRANCH(LOOP, back);
	REPORT(0, 0);
	RETURN();
}

void serve(void)
{
	REPORT(0, 0);
	CALL(compute);
	CALL(doze);
	CALL(churn);
	RETURN();
}

static void *work(void *unused)
{
	pthread_setname_np(pthread_self(), "worker");
	printf("%d %d\n", getpid(), gettid());
	fflush(stdout);
again:
	REPORT(0, 0);
	CALL(serve);
	BRANCH(DIRECT, &&again);
	goto again;
	return NULL;
}

static void *expire(void *seconds)
{
	usleep(seconds ? atof(seconds) * 1e6 : 3600e6);
	_exit(0);
}

int main(int count, char **words)
{
	void *(*const jobs[])(void *) = { work, expire };
	int is_first = !!getenv("WORKLOAD_FIRST");
	pthread_t other;

	device = open(REPLAY_DEVICE, O_RDONLY);
	if (count < 4 || (long)device < 0 || atol(words[3]) < 1 || atol(words[3]) > MOST_TURNS)
		return 2;
	spin_ns = 1000 * atol(words[1]);
	sleep_ns = 1000 * atol(words[2]);
	step.turns = atol(words[3]);
	pthread_create(&other, NULL, jobs[is_first], words[4]);
	jobs[!is_first](words[4]);
}
