/* The GPU kernel: copy boxes of strided memory, and digest the bytes while they are in registers.
 *
 * One warp does one task for a few block pairs at a time. A task adds to one digest part, so its sums stay in registers
 * and are written once: there are no atomics, which mapped host memory lacks, and nothing to allocate on the GPU. */
#include "digest.h"

enum { WARP = 32, THREADS = 512, AXES = 4, COPY = 1, DIGEST = 2 };

/* A read over PCIe takes microseconds, so each thread keeps this many in flight: 64 KiB for each SM. */
enum { UNROLL = 8 };

/* backends/cuda/tasks.py fills in these two, and backends/cuda/launch.py the third. */
struct Axis {
    int64_t count, inverse, src, dst, pos;
};

struct Task {
    int64_t src, dst, src_step, dst_step, pos, bytes, run, run_inverse;
    int64_t offsets; /* Every offset and position inside the task is a multiple of this one's lowest bit. */
    int64_t depth, unused[2];
    Axis axes[AXES]; /* The first `depth` are used, innermost first. */
};
static_assert(sizeof(Task) == WARP * sizeof(int64_t), "a warp fetches a task in one read");

struct Call {
    const int64_t *tasks, *src_ids, *dst_ids;
    uint64_t *sums; /* [pair][task][2] */
    const volatile int64_t *stop;
    int64_t num_tasks, num_pairs, src_base, dst_base;
    int64_t group; /* The pairs that a warp takes at a time: 1 to WARP. */
    int64_t mode;
};

struct alignas(16) Keys {
    uint32_t lanes[2][ROW_WORDS];
};

struct Place {
    int64_t src, dst, pos;
};

/* Exact while both the value and the divisor are at most 2^20, which bounds a task's bytes. */
static __forceinline__ uint32_t divide(uint32_t value, int64_t inverse) {
    return (uint32_t)(value * (uint64_t)inverse >> 40);
}

/* Where the task's bytes first, first + step, ... are. Places past its end are nonsense, and are not used. */
static __forceinline__ void locate(const Task &task, uint32_t first, uint32_t step, Place *places) {
    uint32_t rest[UNROLL];
#pragma unroll
    for (int n = 0; n < UNROLL; n++) {
        rest[n] = divide(first + n * step, task.run_inverse);
        const int64_t within = first + n * step - rest[n] * (uint32_t)task.run;
        places[n] = {within, within, task.pos + within};
    }
#pragma unroll 1
    for (int depth = 0; depth < (int)task.depth; depth++) {
        const Axis axis = task.axes[depth];
#pragma unroll
        for (int n = 0; n < UNROLL; n++) {
            const uint32_t outer = divide(rest[n], axis.inverse), index = rest[n] - outer * (uint32_t)axis.count;
            places[n].src += index * axis.src, places[n].dst += index * axis.dst, places[n].pos += index * axis.pos;
            rest[n] = outer;
        }
    }
}

/* The sum of word × key for a value at byte `at` of its row. It is aligned, so it never straddles words or rows. */
static __forceinline__ uint64_t weigh(uint4 value, const uint32_t *keys, uint32_t at) {
    const uint4 key = *(const uint4 *)(keys + at / 4);
    return (uint64_t)value.x * key.x + (uint64_t)value.y * key.y + (uint64_t)value.z * key.z +
           (uint64_t)value.w * key.w;
}

static __forceinline__ uint64_t weigh(uint2 value, const uint32_t *keys, uint32_t at) {
    return (uint64_t)value.x * keys[at / 4] + (uint64_t)value.y * keys[at / 4 + 1];
}

static __forceinline__ uint64_t weigh(uint32_t value, const uint32_t *keys, uint32_t at) {
    return (uint64_t)(value << 8 * (at % 4)) * keys[at / 4];
}

/* Loads and stores are marked as streaming, so that they do not push the model's data out of the L2 cache. */
template <typename T>
static __forceinline__ void move(const Task &task, int64_t src, int64_t dst, int mode, const Keys &keys,
                                 uint64_t *sums) {
    const uint32_t bytes = (uint32_t)task.bytes, step = WARP * sizeof(T);
    for (uint32_t first = threadIdx.x % WARP * sizeof(T); first < bytes; first += UNROLL * step) {
        T values[UNROLL];
        Place places[UNROLL];
        locate(task, first, step, places);
#pragma unroll
        for (int n = 0; n < UNROLL; n++)
            values[n] = first + n * step < bytes ? __ldcs((const T *)(src + places[n].src)) : T();
#pragma unroll
        for (int n = 0; n < UNROLL; n++)
            if (first + n * step < bytes) {
                if (mode & COPY) __stcs((T *)(dst + places[n].dst), values[n]);
                if (mode & DIGEST) {
                    const uint64_t pos = places[n].pos;
#pragma unroll
                    for (int lane = 0; lane < 2; lane++)
                        sums[lane] += weigh(values[n], keys.lanes[lane], pos % ROW_BYTES) *
                                      row_multiplier(lane, pos / ROW_BYTES);
                }
            }
    }
}

static __forceinline__ uint64_t warp_sum(uint64_t value) {
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) copy_blocks(const Call call) {
    __shared__ Keys keys;
    __shared__ Task fetched[THREADS / WARP];
    const int mode = (int)call.mode, me = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = THREADS / WARP;
    const Task &task = fetched[warp];
    if (mode & DIGEST)
        for (int n = threadIdx.x; n < 2 * ROW_WORDS; n += THREADS) keys.lanes[n % 2][n / 2] = word_key(n % 2, n / 2);
    __syncthreads();

    /* Neighbouring warps take neighbouring tasks, which are the heads of one layer and so lie side by side. */
    const int64_t units = (call.num_pairs + call.group - 1) / call.group * call.num_tasks;
    for (int64_t unit = blockIdx.x * warps + warp; unit < units; unit += gridDim.x * warps) {
        const int64_t index = unit % call.num_tasks, first = unit / call.num_tasks * call.group;
        const int pairs = (int)(call.num_pairs - first < call.group ? call.num_pairs - first : call.group);
        /* All of this is in host memory. The reads go out together, and thread n keeps what belongs to pair n. */
        const int64_t word = call.tasks[index * WARP + me], stop = me ? 0 : *call.stop;
        const int64_t src_id = me < pairs ? call.src_ids[first + me] : 0;
        const int64_t dst_id = me < pairs ? call.dst_ids[first + me] : 0;
        __syncwarp();
        ((int64_t *)&fetched[warp])[me] = word;
        __syncwarp();
        if (__shfl_sync(~0u, stop, 0)) return;

        uint64_t mine[2] = {0, 0};
        for (int pair = 0; pair < pairs; pair++) {
            const int64_t src = call.src_base + task.src + __shfl_sync(~0u, src_id, pair) * task.src_step;
            const int64_t dst = call.dst_base + task.dst + __shfl_sync(~0u, dst_id, pair) * task.dst_step;
            const int64_t alignment = task.offsets | src | (mode & COPY ? dst : 0);
            uint64_t sums[2] = {0, 0};
            if (alignment & 1)
                move<uint8_t>(task, src, dst, mode, keys, sums);
            else if (alignment & 2)
                move<uint16_t>(task, src, dst, mode, keys, sums);
            else if (alignment & 4)
                move<uint32_t>(task, src, dst, mode, keys, sums);
            else if (alignment & 8)
                move<uint2>(task, src, dst, mode, keys, sums);
            else
                move<uint4>(task, src, dst, mode, keys, sums);
            if (mode & DIGEST) {
                const uint64_t total0 = warp_sum(sums[0]), total1 = warp_sum(sums[1]);
                if (me == pair) mine[0] = total0, mine[1] = total1;
            }
        }
        if ((mode & DIGEST) && me < pairs) {
            uint64_t *out = call.sums + 2 * ((first + me) * call.num_tasks + index);
            out[0] = mine[0], out[1] = mine[1];
        }
    }
}
