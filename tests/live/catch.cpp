// Compiled as C++, and with -xc as C. Each mode runs quick calls until `catch` has had time to
// start, which the test signals by closing standard input.
#include <poll.h>
#include <unistd.h>

#define APART __attribute__((noinline))

#ifdef LIBRARY
// Optimised, this ends in a jump.
int library_nap(int milliseconds) { return usleep(milliseconds * 1000); }
#else

static int is_time(void) {
    struct pollfd input = {0, POLLIN, 0};
    return poll(&input, 1, 1) > 0;
}

#ifdef __cplusplus
extern "C" int library_nap(int);
namespace shop {
struct Cart {
    APART int total(int milliseconds) {
        usleep(milliseconds * 1000);
        if (milliseconds == 0) throw 1;
        return milliseconds;
    }
};
APART int count(int items) { return usleep(items) + 1; }
}
namespace depot {
APART int count(int items) { return usleep(items) + 2; }
}

int main(int count, char **) {
    for (shop::Cart cart;;) {
        try {
            cart.total(is_time() ? 300 : 0);
        } catch (int) {
        }
        library_nap(shop::count(count) & depot::count(count));
    }
}
#else
int library_nap(int);

#ifdef LIKE_GO
__attribute__((used, section(".go.buildinfo"))) static char build_info[] = "Go buildinf:";
#endif

int main(void) {
    while (!is_time()) library_nap(0);
    library_nap(300);
}
#endif
#endif
