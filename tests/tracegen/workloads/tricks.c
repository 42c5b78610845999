// Control flow that upsets call stacks: tail calls, PLT stubs, retpolines (with the right flags),
// longjmp, signals, recursion deeper than a return stack, threads, fork and exec.
//
// usage: tricks ROUNDS THREADS [PROGRAM ARGUMENT...]
//
// Each call of checkpoint() writes "PROGRAM ADDRESS..." to standard output: the return
// addresses that the unwinder finds, innermost first. That is the true call stack.
#define _GNU_SOURCE
#include <errno.h>
#include <execinfo.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef NO_UNWINDER
#define backtrace(frames, size) 0
#endif

// The plugin answers this unused number with SIGALRM, a fixed number of blocks later.
#define ALARM_SYSCALL 2000
#define KEEP __attribute__((noipa))

static int rounds, finished[2];
static __thread volatile unsigned sink = 1;
static __thread jmp_buf landing;
static __thread sigjmp_buf signal_landing;
static volatile sig_atomic_t alarms;

KEEP void checkpoint(void) {
	void *frames[128];
	char line[2400];
	int count = backtrace(frames, 128), len = sprintf(line, "%s", program_invocation_short_name);
	for (int i = 1; i < count; i++)
		len += sprintf(line + len, " %lx", (unsigned long)frames[i]);
	line[len++] = '\n';
	if (write(1, line, len) != len)
		abort();
}

KEEP unsigned next_random(void) { return (sink = sink * 1103515245 + 12345) >> 16; }

KEEP int tail_end(int n) { checkpoint(); return n + sink; }
KEEP int tail_middle(int n) { return tail_end(n + 1); }
KEEP int tail_start(int n) { return tail_middle(n * 2); }

KEEP int add(int n) { return n + 3; }
KEEP int twice(int n) { return n * 2; }
KEEP int negate(int n) { return -n; }
static int (*volatile operations[])(int) = {add, twice, negate, tail_start};
KEEP int dispatch(unsigned which, int n) { return operations[which](n); }
KEEP void indirect_calls(void) {
	for (int i = 0; i < 100; i++)
		sink += operations[next_random() % 3](i) + dispatch(next_random() % 3, i);
	sink += operations[3](1) + dispatch(3, 2);
}

KEEP int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }
KEEP void library_calls(void) {
	int values[64];
	char text[64];
	for (int i = 0; i < 64; i++)
		values[i] = next_random();
	qsort(values, 64, sizeof(int), compare);
	snprintf(text, sizeof text, "%d %g", values[0], values[1] / 7.0);
	sink += strlen(text) + atoi(text);
}

KEEP void recurse(int depth, void (*bottom)(void)) {
	if (depth)
		recurse(depth - 1, bottom);
	else
		bottom();
	sink++;
}

KEEP void jump_out(void) { longjmp(landing, 1); }
KEEP void long_jump(void) {
	if (!setjmp(landing))
		recurse(5, jump_out);
	checkpoint();
	sink++;
}

KEEP void on_signal_return(int number) { sink += add(number); }
KEEP void on_signal_jump(int number) { siglongjmp(signal_landing, number); }
KEEP void on_signal_alarm(int number) { alarms += add(number) > 0; }
KEEP void raise_jump(void) { raise(SIGUSR2); sink++; }
KEEP void signals(void) {
	raise(SIGUSR1);
	checkpoint();
	if (!sigsetjmp(signal_landing, 1))
		recurse(3, raise_jump);
	checkpoint();
	sink++;
}

// A signal that arrives between two instructions, and not at the end of a system call.
KEEP void await_alarm(void) {
	syscall(ALARM_SYSCALL);
	while (!alarms)
		next_random();
	checkpoint();
	sink++;
}

#ifdef __aarch64__
// QEMU's own way back from a handler lies in memory that no file backs.
void restore(void);
__asm__(".text\n.type restore, %function\nrestore: mov x8, #139\nsvc #0\n.size restore, 8");
static void handle(int number, void (*handler)(int)) {
	unsigned long action[4] = {(unsigned long)handler, 0x04000000, (unsigned long)restore};
	syscall(SYS_rt_sigaction, number, action, NULL, 8);
	__asm__ volatile("isb");
}
#else
#define handle signal
#endif

KEEP void work(void) {
	for (int i = 0; i < rounds; i++) {
		indirect_calls();
		recurse(80, library_calls);
		recurse(4, checkpoint);
		long_jump();
		signals();
	}
}

KEEP void *thread_main(void *unused) {
	work();
	return (void *)(long)write(finished[1], "", 1);
}

// Threads and processes run one after another, so that every run executes the same instructions.
// The generator's scheduler overlaps them.
int main(int argc, char **argv) {
	int count = atoi(argv[2]), status = 0;
	rounds = atoi(argv[1]);
	handle(SIGUSR1, on_signal_return);
	handle(SIGUSR2, on_signal_jump);
	handle(SIGALRM, on_signal_alarm);
	checkpoint();
	await_alarm();
	if (argc > 3 && fork() == 0) {
		work();
		execv(argv[3], argv + 3);
		abort();
	}
	wait(&status);
	status |= pipe(finished);
	for (int i = 1; i < count; i++) {
		pthread_t thread;
		char byte;
		status |= pthread_create(&thread, NULL, thread_main, NULL);
		status |= read(finished[0], &byte, 1) != 1;
		usleep(20000);
		status |= pthread_join(thread, NULL);
	}
	work();
	return status != 0;
}
