/* Enough of CUDA C++ to run the kernels' own source on a CPU. Each thread of a block is a fiber, and the threads of a
 * warp take turns between its synchronising calls. */
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>
#include <ucontext.h>

#include <vector>

#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

namespace shim {
enum { LANES = 32, STACK_BYTES = 32 << 10 };

struct Fiber {
    jmp_buf resume;
    enum { NEW, RUNNABLE, AT_BARRIER, DONE } state;
    unsigned exchanges;
};

struct Block {
    void (*kernel)(void *);
    void *argument;
    std::vector<Fiber> fibers;
    jmp_buf scheduler;
    uint64_t offered[2][LANES];
};

struct Index {
    unsigned x;
};
static thread_local Block *block;
}  // namespace shim

static thread_local shim::Index threadIdx, blockIdx, gridDim;

static void __syncwarp() {
    if (!_setjmp(shim::block->fibers[threadIdx.x].resume)) _longjmp(shim::block->scheduler, 1);
}

static void __syncthreads() {
    shim::block->fibers[threadIdx.x].state = shim::Fiber::AT_BARRIER;
    __syncwarp();
}

template <typename T> static T __shfl_sync(unsigned, T value, int lane) {
    uint64_t *offered = shim::block->offered[shim::block->fibers[threadIdx.x].exchanges++ % 2];
    offered[threadIdx.x % shim::LANES] = value;
    __syncwarp();
    return offered[lane];
}

template <typename T> static T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return __shfl_sync(mask, value, (threadIdx.x % shim::LANES) ^ distance);
}

/* A GPU faults on these. */
static thread_local bool misaligned;

template <typename T> static T __ldcs(const T *from) {
    misaligned |= (uintptr_t)from % sizeof(T) != 0;
    return misaligned ? T() : *from;
}

template <typename T> static void __stcs(T *to, T value) {
    misaligned |= (uintptr_t)to % sizeof(T) != 0;
    if (!misaligned) *to = value;
}

/* Tests set the wall clock forward or back, and change the SM clock. */
extern "C" {
volatile int64_t wall_offset = 0, sm_megahertz = 1000;
}

static uint64_t now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static int64_t clock64() {
    static thread_local uint64_t last, cycles;
    const uint64_t time = now();
    cycles += last ? (time - last) * sm_megahertz / 1000 : 0;
    last = time;
    return cycles;
}

static uint64_t wall_nanoseconds() {
    const timespec pause = {0, 50000}; /* A spin must not take a core from the test. */
    nanosleep(&pause, nullptr);
    return now() + wall_offset;
}

#include "copy.cu"
#include "sleep.cu"

namespace shim {
static void enter() {
    block->kernel(block->argument);
    block->fibers[threadIdx.x].state = Fiber::DONE;
    _longjmp(block->scheduler, 1);
}

static void take_turn(Fiber &fiber, char *stack) {
    if (_setjmp(block->scheduler)) return;
    if (fiber.state == Fiber::RUNNABLE) _longjmp(fiber.resume, 1);
    fiber.state = Fiber::RUNNABLE;
    static thread_local ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, STACK_BYTES};
    makecontext(&context, enter, 0);
    setcontext(&context);
}

/* Each warp runs as far as it can before the next one starts. */
static void run_block(unsigned threads, char *stacks) {
    block->fibers.assign(threads, Fiber{});
    for (bool waiting = true; waiting;) {
        for (unsigned first = 0; first < threads; first += LANES)
            for (bool moved = true; moved;) {
                moved = false;
                for (unsigned thread = first; thread < threads && thread < first + LANES; thread++)
                    if (block->fibers[thread].state <= Fiber::RUNNABLE) {
                        threadIdx.x = thread, moved = true;
                        take_turn(block->fibers[thread], stacks + thread * STACK_BYTES);
                    }
            }
        waiting = false;
        for (Fiber &fiber : block->fibers)
            if (fiber.state == Fiber::AT_BARRIER) fiber.state = Fiber::RUNNABLE, waiting = true;
    }
}

/* Returns whether every access was aligned. */
static bool run(void (*kernel)(void *), void *argument, unsigned blocks, unsigned threads) {
    Block state = {kernel, argument};
    char *stacks = (char *)malloc(threads * STACK_BYTES);
    block = &state, gridDim.x = blocks, misaligned = false;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block(threads, stacks);
    free(stacks);
    return !misaligned;
}
}  // namespace shim

#define EXPORT(kernel, Argument)                                                                     \
    extern "C" bool run_##kernel(void *argument, unsigned blocks, unsigned threads) {                \
        return shim::run([](void *argument) { kernel(*(Argument *)argument); }, argument, blocks, threads); \
    }                                                                                                \
    extern "C" const int64_t bytes_##kernel = sizeof(Argument);

EXPORT(copy_blocks, Call)
EXPORT(spin, Spin)
EXPORT(measure_ticks, Ticks)
