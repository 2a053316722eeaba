/* One thread that spins on the GPU's wall clock, whose rate does not follow the SM clock's. */
#include <stdint.h>

#ifdef __CUDA_ARCH__
static __forceinline__ uint64_t wall_nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
#endif

struct Spin {
    int64_t nanoseconds, tick;
};

struct Ticks {
    int64_t *steps, count;
};

/* No SM runs slower than 100 MHz. */
enum { SLOWEST_CYCLE_NANOSECONDS = 10 };

/* The wall clock can be set. A step back counts for nothing, nor does one that is longer than the cycles allow. */
extern "C" __global__ void spin(const Spin call) {
    uint64_t cycles = clock64(), last = wall_nanoseconds();
    for (int64_t left = call.nanoseconds; left > 0;) {
        const uint64_t now = wall_nanoseconds();
        if (now == last) continue;
        const uint64_t cycles_now = clock64();
        const int64_t step = now - last, spent = cycles_now - cycles;
        const int64_t possible = 2 * call.tick + (spent > 0 ? spent : 0) * SLOWEST_CYCLE_NANOSECONDS;
        if (step > 0 && step <= possible) left -= step;
        last = now, cycles = cycles_now;
    }
}

/* The steps in which the wall clock advances. */
extern "C" __global__ void measure_ticks(const Ticks call) {
    for (int64_t n = 0; n < call.count; n++) {
        const uint64_t last = wall_nanoseconds();
        uint64_t now;
        while ((now = wall_nanoseconds()) == last) continue;
        call.steps[n] = now - last;
    }
}
