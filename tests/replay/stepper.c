// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Preloaded into any x86-64 program, this single-steps a thread from its first read of standard
 * input on, and reports each branch to the replay PMU.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include "step.h"

static struct step step;
static int device;
/* The instruction that has just run. */
static const unsigned char *last;

/* STRAIGHT if it is no branch. */
static enum branch classify(const unsigned char *code, const unsigned char *next)
{
	while ((*code & 0xf0) == 0x40 || memchr("\x2e\x3e\x66\x67\xf2\xf3", *code, 6))
		code++;
	if ((code[0] & 0xf0) == 0x70)
		return next == code + 2 ? NOT_TAKEN : TAKEN;
	if (code[0] == 0x0f && (code[1] & 0xf0) == 0x80)
		return next == code + 6 ? NOT_TAKEN : TAKEN;
	if (code[0] == 0xe8 || code[0] == 0xe9 || code[0] == 0xeb)
		return DIRECT;
	if (code[0] == 0xc3 || (code[0] == 0xff && ((code[1] & 0x38) == 0x10 || (code[1] & 0x38) == 0x20)))
		return INDIRECT;
	return STRAIGHT;
}

static void on_trap(int signal, siginfo_t *info, void *context)
{
	const unsigned char *next = (void *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];

	if (!last) {
		step.from = (unsigned long)(last = next);
		return;
	}
	if (last[0] == 0x0f && last[1] == 0x05) {
		step = (struct step){ .branch = STRAIGHT, .from = step.from };
		ioctl(device, REPLAY_STEP, &step);
		/* The trap may come only after the instruction that follows a system call. */
		step.from = (unsigned long)(last += 2);
		if (next == last)
			return;
	}
	step.branch = classify(last, next);
	step.to = (unsigned long)(last = next);
	step.is_trap = 1;
	if (step.branch != STRAIGHT)
		ioctl(device, REPLAY_STEP, &step);
}

ssize_t read(int fd, void *bytes, size_t len)
{
	ssize_t result = syscall(SYS_read, fd, bytes, len);

	if (fd == 0 && !device) {
		device = open(REPLAY_DEVICE, O_RDONLY);
		sigaction(SIGTRAP, &(struct sigaction){ .sa_sigaction = on_trap, .sa_flags = SA_SIGINFO }, NULL);
		asm volatile("pushf; orl $0x100, (%rsp); popf");
	}
	return result;
}

/* The vDSO's would never get through its loop between two ticks. */
int clock_gettime(clockid_t clock, struct timespec *time)
{
	return syscall(SYS_clock_gettime, clock, time);
}
