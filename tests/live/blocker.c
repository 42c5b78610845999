// Keeps its CPU for 400 ms in the function SPIN, and then lives until its input is closed.
//
//   blocker            does only that
//   blocker exec NEXT  calls exec instead of waiting
//   blocker orphan     does it on a second thread, once the first has exited
//   blocker wait       only waits
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static long milliseconds(void) {
    struct timespec now;
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// Some of the time goes to the kernel, whose functions always have names.
void SPIN(void) {
    for (long start = milliseconds(); milliseconds() - start < 400;)
        for (volatile int round = 0; round < 20000; round++) {}
}

static void wait_for_the_end(void) {
    char byte;
    _exit(read(0, &byte, 1));
}

static void *orphan(void *first) {
    pthread_join((pthread_t)first, 0);
    // The first thread has yet to let go of its memory.
    while (access("/proc/self/cwd", F_OK) == 0) usleep(1000);
    SPIN();
    wait_for_the_end();
    return 0;
}

int main(int count, char **words) {
    const char *mode = count > 1 ? words[1] : "";
    if (!strcmp(mode, "orphan")) {
        pthread_t second;
        pthread_create(&second, 0, orphan, (void *)pthread_self());
        pthread_exit(0);
    }
    if (strcmp(mode, "wait")) SPIN();
    // Its arguments are as long as ours, so that without randomisation its stack starts where ours did.
    if (!strcmp(mode, "exec")) execl(words[2], words[2], "wait", words[2], (char *)0);
    wait_for_the_end();
}
