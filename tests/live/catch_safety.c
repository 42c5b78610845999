// Programs that a careless probe would change or mistime. The argument names one. It prints "ready",
// waits for a byte, runs, prints its result, and exits when standard input is closed.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#define APART __attribute__((noipa))
#define REPEAT(count) for (int turn = 0; turn < (count); turn++)

static char **arguments;

static void wait_for_start(void) {
    puts("ready");
    getchar();
}

static void wait_for_end(void) {
    while (getchar() != EOF) {}
    exit(0);
}

// Two coroutines are suspended within the same function, which ends in a tail call.
static ucontext_t scheduler, coroutines[2];
APART int suspend(int id) { return swapcontext(&coroutines[id], &scheduler) + id; }
APART int yield(int id) { return suspend(id); }
APART void first(void) { for (;;) printf("a%d ", yield(0)); }
APART void second(void) { for (;;) printf("b%d ", yield(1)); }

static void prepare_coroutines(void) {
    static char stacks[2][1 << 16];
    REPEAT(2) {
        getcontext(&coroutines[turn]);
        coroutines[turn].uc_stack = (stack_t){stacks[turn], 0, sizeof stacks[turn]};
        makecontext(&coroutines[turn], turn ? second : first, 0);
    }
}

static void two_coroutines(void) {
    prepare_coroutines();
    REPEAT(6) swapcontext(&scheduler, &coroutines[turn % 2]);
}

static void *resume_first(void *unused) {
    swapcontext(&scheduler, &coroutines[0]);
    return unused;
}

static void migration(void) {
    pthread_t thread;
    prepare_coroutines();
    resume_first(NULL);
    usleep(300000);
    pthread_create(&thread, NULL, resume_first, NULL);
    pthread_join(thread, NULL);
}

// A C++ library that is loaded late throws through a function that ends in a tail call.
APART int call_back(int (*callback)(void)) { return callback() + 1; }
APART int forward(int (*callback)(void)) { return call_back(callback); }

static void plugin(void) {
    int (*run)(void *) = dlsym(dlopen("./plugin.so", RTLD_NOW), "throw_through");
    printf("caught %d", run(forward));
}

APART void *own_return_address(void) { return __builtin_return_address(0); }
APART void *caller_address(void) { return own_return_address(); }

static void return_address(void) {
    Dl_info found;
    printf("%s", dladdr(caller_address(), &found) ? "in the program" : "elsewhere");
}

// Calls are left by longjmp, and much later the same place calls what they had jumped to.
static jmp_buf escape;
APART int work(int fails) {
    if (fails) longjmp(escape, 1);
    return 0;
}
APART int wrapper(int fails) { return work(fails); }
APART int dispatch(int (*function)(int), int fails) { return setjmp(escape) ? 1 : function(fails) + 2; }

static void abandoned(void) {
    dispatch(wrapper, 0);
    dispatch(wrapper, 1);
    usleep(300000);
    printf("%d", dispatch(work, 0));
}

// The call is left deep in the stack, which nothing writes over afterwards.
APART int deep(void) {
    volatile char padding[1 << 16];
    padding[0] = wrapper(1);
    return padding[0];
}

static void abandoned_deep(void) {
    if (!setjmp(escape)) deep();
    puts("spinning");
    for (;;) {}
}

APART int block(void) { return printf("blocked\n") + pause(); }
static void blocked(void) { block(); }

APART int spin(void) {
    static volatile int is_done;
    puts("spinning");
    while (!is_done) {}
    return 1;
}
static void spinning(void) { spin(); }

APART int nap(int milliseconds) { return usleep(milliseconds * 1000) + 1; }
APART int relay(int milliseconds) { return nap(milliseconds); }
APART int chain(int milliseconds) { return relay(milliseconds); }
static void chained(void) { chain(300); }

// Nothing has called nanosleep yet, so its PLT entry leads to the dynamic linker.
APART int lazy_nap(struct timespec *time) { return nanosleep(time, NULL); }
static void unbound(void) { lazy_nap(&(struct timespec){0, 300000000}); }

// The first call shows where the pointer leads. The second comes once that has a probe.
static void through_pointer(void) {
    volatile char *code = (char *)call_back, before = *code;
    APART int apply(int (*)(int (*)(void)), int (*)(void));
    int quick(void), slow(void);
    apply(call_back, quick);
    while (*code == before) usleep(1000);
    for (;;) apply(call_back, slow);
}
APART int apply(int (*function)(int (*)(void)), int (*callback)(void)) { return function(callback); }
int quick(void) { return 0; }
int slow(void) { return usleep(300000); }

APART int tiny(int value) { return value + 1; }

// Runs for as long as it finds itself probed.
static void hot(void) {
    int calls = 0;
    for (char probed = *(char *)tiny; *(volatile char *)tiny == probed;) calls = tiny(calls);
    printf("released");
}

static void copies(void) {
    static char from[64], to[64];
    volatile size_t size = sizeof to;
    REPEAT(100) {
        memcpy(to, from, size);
        __asm__ volatile("" : : "r"(to), "r"(from) : "memory");
    }
}

static void *nap_after_main(void *main_thread) {
    pthread_join(*(pthread_t *)main_thread, NULL);
    if (!strcmp(arguments[1], "main_exited")) wait_for_start();
    for (;;) nap(300);
}

static void exit_main(void) {
    static pthread_t main_thread, other;
    main_thread = pthread_self();
    pthread_create(&other, NULL, nap_after_main, &main_thread);
    pthread_exit(NULL);
}

static void run_again(void) { execl(arguments[0], arguments[0], "idle", NULL); }
static void idle(void) {}

#ifdef __x86_64__
// `lookup` holds a table whose bytes read as return instructions. `table` is a bare label on data.
// `either` starts with an AVX instruction that has the opcode of a jump.
__asm__(".text\n"
        ".type lookup, @function\n"
        "lookup: lea 1f(%rip), %rax; mov (%rax), %eax; ret; 1: .byte 0xc3, 0xc3, 0xc3, 0xc3\n"
        ".size lookup, . - lookup\n"
        ".type either, @function\n"
        "either: vpor %xmm1, %xmm0, %xmm0; vmovq %xmm0, %rax; ret\n"
        ".size either, . - either\n"
        "table: .byte 0x90, 0xc3, 0xc3, 0xc3\n");
unsigned lookup(void);
long either(double, double);
static void data_in_code(void) { printf("%x", lookup()); }
static void vector(void) { printf("%lx", either(0x1p-1074, 0x1p-1073)); }

// Makes `tiny` return 7, as a live patch would.
static void patch(void) {
    char *page = (char *)((long)tiny & -4096);
    mprotect(page, 8192, PROT_READ | PROT_WRITE | PROT_EXEC);
    memcpy(tiny, "\x6a\x07\x58\xc3", 4);
    mprotect(page, 8192, PROT_READ | PROT_EXEC);
}
#endif

static void make_writable(void) {
    mprotect((char *)((long)tiny & -4096), 8192, PROT_READ | PROT_WRITE | PROT_EXEC);
}

int main(int count, char **given) {
    (void)count, arguments = given;
    setbuf(stdout, NULL);
#define IS(name) !strcmp(arguments[1], #name)
#define CASE(name) if (IS(name)) name()
    if (IS(main_exited)) exit_main();
    CASE(make_writable);
#ifdef __x86_64__
    CASE(patch);
#endif
    wait_for_start();
    CASE(two_coroutines); CASE(migration); CASE(plugin); CASE(return_address); CASE(abandoned);
    CASE(abandoned_deep); CASE(blocked); CASE(spinning); CASE(chained); CASE(unbound);
    CASE(through_pointer); CASE(hot); CASE(copies); CASE(exit_main); CASE(run_again); CASE(idle);
#ifdef __x86_64__
    CASE(data_in_code); CASE(vector);
#endif
    puts("");
    wait_for_end();
}
