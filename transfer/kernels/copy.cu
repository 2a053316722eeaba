/* The GPU kernel: copy boxes of strided memory, and digest the bytes while they are in registers.
 *
 * One warp does one task for a few block pairs at a time. A task adds to one digest part, so its sums stay in registers
 * and are written once: there are no atomics, which mapped host memory lacks, and nothing to allocate on the GPU. */
#include "digest.h"

enum { WARP = 32, THREADS = 512, AXES = 4, COPY = 1, DIGEST = 2 };

/* A read over PCIe takes microseconds, so each thread keeps this many in flight: 64 KiB for each SM. Tasks that are not
 * made of whole lines need registers for each value's place, and keep half as many. */
enum { UNROLL = 8, RAGGED_UNROLL = UNROLL / 2 };

/* In one round, a warp moves as many lines as it has threads. */
enum { LINE_BYTES = UNROLL * sizeof(uint4), ROUND_BYTES = WARP * LINE_BYTES };

/* backends/cuda/tasks.py fills in these two, and backends/cuda/launch.py the third. */
struct Axis {
    int64_t count, inverse, src, dst, pos;
};

struct Task {
    int64_t src, dst, src_step, dst_step, pos, bytes, run, run_inverse;
    int64_t offsets; /* Every offset and position inside the task is a multiple of this one's lowest bit. */
    int64_t lined;   /* Its first bytes that are whole rounds of lines, none of which straddles two rows of the digest. */
    int64_t depth, unused;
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

struct Pair {
    int64_t src, dst;
    uint64_t sums[2];
};

/* What a warp works on. It lies in shared memory, so that the registers are free for values. */
struct alignas(16) Work {
    Task task;
    Pair pairs[WARP];
    /* The lines that it is moving, which are the same for each of its pairs. Were these places not volatile, they
     * would be kept in registers over all pairs, and spill. */
    volatile int64_t src[WARP], dst[WARP];
    uint64_t multipliers[WARP][2];
    uint32_t in_row[WARP];
};

/* Exact while both the value and the divisor are at most 2^20, which bounds a task's bytes. */
static __forceinline__ uint32_t divide(uint32_t value, int64_t inverse) {
    return (uint32_t)(value * (uint64_t)inverse >> 40);
}

/* Where the task's bytes first, first + step, ... are. Places past its end are nonsense, and are not used. */
template <int N> static __forceinline__ void locate(const Task &task, uint32_t first, uint32_t step, Place *places) {
    uint32_t rest[N];
#pragma unroll
    for (int n = 0; n < N; n++) {
        rest[n] = divide(first + n * step, task.run_inverse);
        const int64_t within = first + n * step - rest[n] * (uint32_t)task.run;
        places[n] = {within, within, task.pos + within};
    }
#pragma unroll 1
    for (int depth = 0; depth < (int)task.depth; depth++) {
        const Axis &axis = task.axes[depth];
#pragma unroll
        for (int n = 0; n < N; n++) {
            const uint32_t outer = divide(rest[n], axis.inverse), index = rest[n] - outer * (uint32_t)axis.count;
            places[n].src += index * axis.src, places[n].dst += index * axis.dst, places[n].pos += index * axis.pos;
            rest[n] = outer;
        }
    }
}

/* The sum of word × key for a value at byte `at` of its row. It is aligned, so it never straddles words or rows. */
static __forceinline__ uint64_t weigh(uint4 value, const uint32_t *keys, uint32_t at) {
    const uint4 key = *(const uint4 *)((const char *)keys + at);
    return (uint64_t)value.x * key.x + (uint64_t)value.y * key.y + (uint64_t)value.z * key.z +
           (uint64_t)value.w * key.w;
}

static __forceinline__ uint64_t weigh(uint2 value, const uint32_t *keys, uint32_t at) {
    return (uint64_t)value.x * keys[at / 4] + (uint64_t)value.y * keys[at / 4 + 1];
}

static __forceinline__ uint64_t weigh(uint32_t value, const uint32_t *keys, uint32_t at) {
    return (uint64_t)(value << 8 * (at % 4)) * keys[at / 4];
}

static __forceinline__ void collect(uint64_t *sums, Pair &pair) {
#pragma unroll
    for (int lane = 0; lane < 2; lane++) {
#pragma unroll
        for (int distance = WARP / 2; distance; distance /= 2) sums[lane] += __shfl_xor_sync(~0u, sums[lane], distance);
        if (threadIdx.x % WARP == 0) pair.sums[lane] += sums[lane];
    }
}

/* Each thread works out the place and the multipliers of one line, once for all of the pairs. What is left for each
 * 16 bytes is two additions and the digest's own products.
 * Loads and stores are marked as streaming, so that they do not push the model's data out of the L2 cache. */
static __forceinline__ void move_lines(Work &work, int pairs, int mode, const Keys &keys) {
    const Task &task = work.task;
    const uint32_t me = threadIdx.x % WARP, line = me / UNROLL, within = me % UNROLL * sizeof(uint4);
    constexpr int STEP = WARP / UNROLL;
    for (uint32_t first = 0; first < (uint32_t)task.lined; first += ROUND_BYTES) {
        Place place;
        locate<1>(task, first + me * LINE_BYTES, 0, &place);
        __syncwarp();
        work.src[me] = place.src;
        work.dst[me] = place.dst;
        work.in_row[me] = (uint64_t)place.pos % ROW_BYTES;
        for (int lane = 0; lane < 2; lane++)
            work.multipliers[me][lane] = row_multiplier(lane, (uint64_t)place.pos / ROW_BYTES);
        __syncwarp();
#pragma unroll 1
        for (int pair = 0; pair < pairs; pair++) {
            const int64_t src = work.pairs[pair].src + within;
            uint4 values[UNROLL];
#pragma unroll
            for (int n = 0; n < UNROLL; n++) values[n] = __ldcs((const uint4 *)(src + work.src[line + n * STEP]));
            if (mode & COPY) {
                const int64_t dst = work.pairs[pair].dst + within;
#pragma unroll
                for (int n = 0; n < UNROLL; n++) __stcs((uint4 *)(dst + work.dst[line + n * STEP]), values[n]);
            }
            if (mode & DIGEST) {
                uint64_t sums[2] = {0, 0};
#pragma unroll
                for (int n = 0; n < UNROLL; n++)
#pragma unroll
                    for (int lane = 0; lane < 2; lane++)
                        sums[lane] += weigh(values[n], keys.lanes[lane], work.in_row[line + n * STEP] + within) *
                                      work.multipliers[line + n * STEP][lane];
                collect(sums, work.pairs[pair]);
            }
        }
    }
}

/* The task's bytes from `start` on, in the widest values that their alignment allows. */
template <typename T>
static __forceinline__ void move_ragged(Work &work, uint32_t start, int pairs, int mode, const Keys &keys) {
    const Task &task = work.task;
    const uint32_t bytes = (uint32_t)task.bytes, step = WARP * sizeof(T);
    for (int pair = 0; pair < pairs && start < bytes; pair++) {
        const volatile Pair &ends = work.pairs[pair];
        uint64_t sums[2] = {0, 0};
        for (uint32_t first = start + threadIdx.x % WARP * sizeof(T); first < bytes; first += RAGGED_UNROLL * step) {
            T values[RAGGED_UNROLL];
            Place places[RAGGED_UNROLL];
            locate<RAGGED_UNROLL>(task, first, step, places);
#pragma unroll
            for (int n = 0; n < RAGGED_UNROLL; n++)
                values[n] = first + n * step < bytes ? __ldcs((const T *)(ends.src + places[n].src)) : T();
#pragma unroll
            for (int n = 0; n < RAGGED_UNROLL; n++)
                if (first + n * step < bytes) {
                    if (mode & COPY) __stcs((T *)(ends.dst + places[n].dst), values[n]);
                    if (mode & DIGEST) {
                        const uint64_t pos = places[n].pos;
#pragma unroll
                        for (int lane = 0; lane < 2; lane++)
                            sums[lane] += weigh(values[n], keys.lanes[lane], pos % ROW_BYTES) *
                                          row_multiplier(lane, pos / ROW_BYTES);
                    }
                }
        }
        if (mode & DIGEST) collect(sums, work.pairs[pair]);
    }
}

/* Two blocks to an SM caps the registers, so that a block leaves half of them to the model's kernels. */
extern "C" __global__ void __launch_bounds__(THREADS, 2) copy_blocks(const Call call) {
    __shared__ Keys keys;
    __shared__ Work works[THREADS / WARP];
    const int mode = (int)call.mode, me = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = THREADS / WARP;
    Work &work = works[warp];
    const Task &task = work.task;
    if (mode & DIGEST)
        for (int n = threadIdx.x; n < 2 * ROW_WORDS; n += THREADS) keys.lanes[n % 2][n / 2] = word_key(n % 2, n / 2);
    __syncthreads();

    /* Neighbouring warps take neighbouring tasks, which are the heads of one layer and so lie side by side. */
    const uint32_t tasks = (uint32_t)call.num_tasks, group = (uint32_t)call.group;
    for (uint32_t index = blockIdx.x * warps + warp, first = 0;; index += gridDim.x * warps) {
        first += index / tasks * group, index %= tasks;
        if (first >= call.num_pairs) return;
        const int pairs = (int)(call.num_pairs - first < group ? call.num_pairs - first : group);
        /* All of this is in host memory. The reads go out together, and thread n reads what belongs to pair n. */
        const int64_t word = call.tasks[(int64_t)index * WARP + me], stop = me ? 0 : *call.stop;
        const int64_t src_id = me < pairs ? call.src_ids[first + me] : 0;
        const int64_t dst_id = me < pairs ? call.dst_ids[first + me] : 0;
        __syncwarp();
        ((int64_t *)&work.task)[me] = word;
        __syncwarp();
        if (__shfl_sync(~0u, stop, 0)) return;

        const int64_t src = call.src_base + task.src, dst = call.dst_base + task.dst;
        const int64_t alignment = task.offsets | src | task.src_step | (mode & COPY ? dst | task.dst_step : 0);
        work.pairs[me] = {src + src_id * task.src_step, dst + dst_id * task.dst_step, {0, 0}};
        __syncwarp();
        if (alignment & 1)
            move_ragged<uint8_t>(work, 0, pairs, mode, keys);
        else if (alignment & 2)
            move_ragged<uint16_t>(work, 0, pairs, mode, keys);
        else if (alignment & 4)
            move_ragged<uint32_t>(work, 0, pairs, mode, keys);
        else if (alignment & 8)
            move_ragged<uint2>(work, 0, pairs, mode, keys);
        else {
            move_lines(work, pairs, mode, keys);
            move_ragged<uint4>(work, (uint32_t)task.lined, pairs, mode, keys);
        }
        __syncwarp();
        if ((mode & DIGEST) && me < pairs) {
            uint64_t *out = call.sums + 2 * ((first + me) * call.num_tasks + index);
            out[0] = work.pairs[me].sums[0], out[1] = work.pairs[me].sums[1];
        }
    }
}
