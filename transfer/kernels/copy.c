#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "copy.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "digest.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the digest reads little-endian words"
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum {
    PREFETCH_LOCALITY = 3,
    AHEAD = 4096,
    SMALL_UNIT = 128 << 10, /* Up to this size, the next unit is prefetched while this one is copied. */
    PAGE = 4096,
    SORT_BYTES = 64 << 10, /* Smaller blocks would take too long to sort. */
    TOUCH_UNITS = 8,
    TOUCH_BYTES = 16 << 10,
    /* What a thread takes at a time, and how often it looks at the stop flag. Each batch starts with cold caches. */
    MIN_BATCH_BYTES = 256 << 10,
    MAX_BATCH_BYTES = 2 << 20,
    MAX_HEADS_IN_ROW = ROW_BYTES / LINE / 2,
    MAX_THREADS = 64,
    YIELD_NS = 100 * 1000,
    MAX_YIELDS = 10, /* For one batch, so that urgent calls slow a background call but never starve it. */
};

static _Alignas(LINE) uint32_t KEYS[2][ROW_WORDS];

typedef struct {
    uint64_t index, multiplier[2];
} Row;

/* A box placed for one block pair. */
typedef struct {
    const Box *box;
    const uint8_t *src;
    uint8_t *dst;
    uint64_t *parts;
    int64_t ahead; /* From a source byte to the byte to prefetch. */
} Unit;

INLINE void enter_row(Row *row, uint64_t pos) {
    uint64_t index = pos / ROW_BYTES;
    if (index != row->index) *row = (Row){index, {row_multiplier(0, index), row_multiplier(1, index)}};
}

/* A few bytes inside one row, at any alignment. */
INLINE void ragged(const uint8_t *src, uint8_t *dst, uint64_t pos, int64_t bytes, Row *row, uint64_t *part,
                   const int flags) {
    if (!bytes) return;
    uint64_t sum0 = 0, sum1 = 0;
    for (int64_t at = 0; at < bytes;) {
        uint64_t shift = (pos + at) % 4, word = (pos + at) % ROW_BYTES / 4;
        uint32_t value;
        if (!shift && bytes - at >= 4) {
            memcpy(&value, src + at, 4);
            if (flags & COPY) memcpy(dst + at, &value, 4);
            at += 4;
        } else {
            value = src[at];
            if (flags & COPY) dst[at] = (uint8_t)value;
            value <<= 8 * shift;
            at += 1;
        }
        sum0 += (uint64_t)value * KEYS[0][word];
        sum1 += (uint64_t)value * KEYS[1][word];
    }
    if (flags & DIGEST) {
        enter_row(row, pos);
        part[0] += sum0 * row->multiplier[0];
        part[1] += sum1 * row->multiplier[1];
    }
}

static void move_elements(const uint8_t *src, int64_t src_stride, uint8_t *dst, int64_t dst_stride, int64_t size,
                          int64_t count) {
#define MOVE(size) \
    for (int64_t i = 0; i < count; i++) memcpy(dst + i * dst_stride, src + i * src_stride, size)
    if (src_stride == size && dst_stride == size) memcpy(dst, src, size * count);
    else if (size == 1) MOVE(1);
    else if (size == 2) MOVE(2);
    else if (size == 4) MOVE(4);
    else MOVE(size);
#undef MOVE
}

INLINE int64_t bytes_of(const Box *box) {
    int64_t bytes = box->run;
    for (int axis = 0; axis < AXES; axis++) bytes *= box->axes[axis].count;
    return bytes;
}

INLINE int64_t parts_of(const Box *box) {
    int64_t parts = 1;
    for (int axis = 0; axis < AXES; axis++) parts += (box->axes[axis].count - 1) * box->axes[axis].part;
    return parts;
}

INLINE int is_whole_lines(const Unit *unit, int flags) {
    uint64_t pos = unit->box->run | unit->box->pos, dst = (uintptr_t)unit->dst;
    for (int axis = 0; axis < AXES; axis++) pos |= unit->box->axes[axis].pos, dst |= unit->box->axes[axis].dst;
    return (pos | (flags & STREAM ? dst : 0)) % LINE == 0;
}

/* For a box of whole lines: its innermost axis alone counts parts, no run crosses a row, and a row holds two turns. */
INLINE int has_heads_in_rows(const Box *box) {
    const Axis *axes = box->axes;
    uint64_t run = box->run, pos = box->pos | axes[1].pos | axes[2].pos | axes[3].pos;
    return axes[0].count == 1 && !axes[1].part && !axes[2].part && axes[3].part == 1 && axes[3].pos == box->run &&
           !(run & (run - 1)) && !(pos & (run - 1)) && 2 * axes[3].count * run <= ROW_BYTES;
}

/* V_MUL32 multiplies the low halves of the numbers into whole ones. V_PAIR adds up neighbours, those of its first
 * argument into the even places and those of its second into the odd. V_MUL64 multiplies even and odd places by a
 * number each, and V_SUM adds them up apart. V_SETTLE makes the compiler have a value in a register.
 * B_MIN takes the lesser of bytes, and B_MAX16 the greater of 15-bit words. B_BITS gives a bit for each byte of ones. */

typedef uint64_t Lanes __attribute__((vector_size(16)));

INLINE Lanes load_lanes(const void *from) {
    Lanes value;
    memcpy(&value, from, sizeof value);
    return value;
}
typedef uint8_t LaneBytes __attribute__((vector_size(16)));
typedef int16_t LaneWords __attribute__((vector_size(16)));

INLINE Lanes choose(Lanes mask, Lanes ones, Lanes zeros) { return (mask & ones) | (~mask & zeros); }
INLINE uint64_t bits_portable(Lanes v) {
    const Lanes bits = (v & 0x8040201008040201ull) * 0x0101010101010101ull >> 56;
    return bits[0] | bits[1] << 8;
}
#define NAME(name) name##_portable
#define TARGET
#define V Lanes
#define V_ZERO ((Lanes){0, 0})
#define V_LOAD load_lanes
#define V_STORE(to, v) memcpy(to, &(v), sizeof(V))
#define V_STREAM(to, v) memcpy(to, &(v), sizeof(V))
#define V_HIGH(v) ((v) >> 32)
#define V_ADD(a, b) ((a) + (b))
#define V_PAIR(a, b) ((Lanes){a[0] + a[1], b[0] + b[1]})
#define V_MUL32(a, b) ((Lanes){(a)[0] % (1ull << 32) * (uint32_t)(b)[0], (a)[1] % (1ull << 32) * (uint32_t)(b)[1]})
#define V_MUL64(v, even, odd) ((v) * (Lanes){even, odd})
#define V_SUM(v) (v)
#define V_SETTLE(v)
#define B_MIN(a, b) choose((Lanes)((LaneBytes)(a) < (LaneBytes)(b)), a, b)
#define B_MAX16(a, b) choose((Lanes)((LaneWords)(a) > (LaneWords)(b)), a, b)
#define B_BITS bits_portable
#include "pack.h"
#include "walk.h"

#if defined(__x86_64__)
#include <immintrin.h>

__attribute__((target("avx2"))) INLINE __m256i mul64_avx2(__m256i v, uint64_t even, uint64_t odd) {
    __m256i low = _mm256_set_epi64x(odd, even, odd, even), high = _mm256_srli_epi64(low, 32);
    __m256i cross = _mm256_add_epi64(_mm256_mul_epu32(_mm256_srli_epi64(v, 32), low), _mm256_mul_epu32(v, high));
    return _mm256_add_epi64(_mm256_mul_epu32(v, low), _mm256_slli_epi64(cross, 32));
}
__attribute__((target("avx2"))) INLINE Lanes sum_avx2(__m256i v) {
    return (Lanes)_mm_add_epi64(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
}
#define NAME(name) name##_avx2
#define TARGET __attribute__((target("avx2")))
#define V __m256i
#define V_ZERO _mm256_setzero_si256()
#define V_LOAD(from) _mm256_loadu_si256((const void *)(from))
#define V_STORE(to, v) _mm256_storeu_si256((void *)(to), v)
#define V_STREAM(to, v) _mm256_stream_si256((void *)(to), v)
#define V_HIGH(v) _mm256_srli_epi64(v, 32)
#define V_ADD _mm256_add_epi64
#define V_PAIR(a, b) _mm256_add_epi64(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b))
#define V_MUL32 _mm256_mul_epu32
#define V_MUL64 mul64_avx2
#define V_SUM sum_avx2
#define V_SETTLE(v) __asm__("" : "+x"(v))
#define B_MIN _mm256_min_epu8
#define B_MAX16 _mm256_max_epi16
#define B_BITS(v) (uint64_t)(uint32_t)_mm256_movemask_epi8(v)
#include "pack.h"
#include "walk.h"

#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw")))
#define V __m512i
#define V_ZERO _mm512_setzero_si512()
#define V_LOAD _mm512_loadu_si512
#define V_STORE _mm512_storeu_si512
#define V_STREAM(to, v) _mm512_stream_si512((void *)(to), v)
#define V_HIGH(v) _mm512_srli_epi64(v, 32)
#define V_ADD _mm512_add_epi64
#define V_PAIR(a, b) _mm512_add_epi64(_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b))
#define V_MUL32 _mm512_mul_epu32
#define V_MUL64(v, even, odd) _mm512_mullo_epi64(v, _mm512_set_epi64(odd, even, odd, even, odd, even, odd, even))
#define V_SUM(v) sum_avx2(_mm256_add_epi64(_mm512_castsi512_si256(v), _mm512_extracti64x4_epi64(v, 1)))
#define V_SETTLE(v) __asm__("" : "+v"(v))
#define B_MIN _mm512_min_epu8
#define B_MAX16 _mm512_max_epi16
#define B_BITS(v) (uint64_t)_mm512_movepi8_mask(v)
#include "pack.h"
#include "walk.h"

#elif defined(__aarch64__)
#include <arm_neon.h>

/* Arm cores switch to streaming by themselves when whole lines are written in sequence. */
#define NAME(name) name##_neon
#define TARGET
#define V uint64x2_t
#define V_ZERO vdupq_n_u64(0)
#define V_LOAD(from) vreinterpretq_u64_u8(vld1q_u8(from))
#define V_STORE(to, v) vst1q_u8(to, vreinterpretq_u8_u64(v))
#define V_STREAM(to, v) vst1q_u8(to, vreinterpretq_u8_u64(v))
#define V_HIGH(v) vshrq_n_u64(v, 32)
#define V_ADD vaddq_u64
#define V_PAIR vpaddq_u64
#define V_MUL32(a, b) vmull_u32(vmovn_u64(a), vmovn_u64(b))
#define V_MUL64(v, even, odd) ((v) * (uint64x2_t){even, odd})
#define V_SUM(v) ((Lanes)(v))
#define V_SETTLE(v) __asm__("" : "+w"(v))
#define B_MIN(a, b) vreinterpretq_u64_u8(vminq_u8(vreinterpretq_u8_u64(a), vreinterpretq_u8_u64(b)))
#define B_MAX16(a, b) vreinterpretq_u64_u16(vmaxq_u16(vreinterpretq_u16_u64(a), vreinterpretq_u16_u64(b)))
#define B_BITS(v) bits_portable((Lanes)(v))
#include "pack.h"
#include "walk.h"
#endif

static struct {
    const char *name;
    void (*walk)(const Unit *unit, void *scratch, int flags);
    __typeof__(pack_portable) *pack;
    __typeof__(unpack_portable) *unpack;
} kernels[4];

/* Calls in progress that background calls give way to. */
static atomic_int urgent_calls;

static void forget_calls(void) { urgent_calls = 0; }

void copy_init(void) {
    for (int lane = 0; lane < 2; lane++)
        for (int word = 0; word < ROW_WORDS; word++) KEYS[lane][word] = word_key(lane, word);
    int count = 0;
#define OFFER(set) kernels[count++] = (__typeof__(*kernels)){#set, walk_##set, pack_##set, unpack_##set}
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) OFFER(avx512);
    if (__builtin_cpu_supports("avx2")) OFFER(avx2);
#elif defined(__aarch64__)
    OFFER(neon);
#endif
    OFFER(portable);
    pthread_atfork(NULL, NULL, forget_calls);
}

const char *copy_kernel_name(int kernel) { return kernel >= 0 && kernel < 4 ? kernels[kernel].name : NULL; }

typedef struct {
    int64_t id, pair;
} Ranked;

typedef struct {
    const Call *call;
    Ranked *order; /* With it, a box is copied for all pairs before the next box. */
    int64_t units, batch, widest;
    atomic_llong next, done;
} Work;

INLINE Unit place(const Call *call, int64_t pair, int64_t index) {
    const Box *box = call->boxes + index;
    return (Unit){
        .box = box,
        .src = (const uint8_t *)(call->src_base + box->src + call->src_ids[pair] * box->src_step),
        .dst = (uint8_t *)(call->dst_base + box->dst + call->dst_ids[pair] * box->dst_step),
        .parts = call->parts + (call->flags & DIGEST ? 2 * (pair * call->num_parts + box->part) : 0),
        .ahead = AHEAD,
    };
}

INLINE Unit unit_at(const Work *shared, int64_t at) {
    const Call *call = shared->call;
    return shared->order ? place(call, shared->order[at % call->num_pairs].pair, at / call->num_pairs)
                         : place(call, at / call->num_boxes, at % call->num_boxes);
}

/* Starts the page walks for a unit of small pieces, which miss the TLB every time. A miss stalls the core, but several
 * cost little more than one, so a few units are touched together. */
INLINE void touch(const Box *box, const uint8_t *start, int in_src) {
    const Axis *outer = box->axes;
    while (outer->count == 1 && outer < box->axes + AXES - 1) outer++;
    int64_t reach = box->run;
    for (const Axis *inner = outer + 1; inner < box->axes + AXES; inner++) reach *= inner->count;
    for (int64_t piece = 0; reach <= TOUCH_BYTES && piece < MIN(outer->count, 2); piece++) {
        const uintptr_t first = (uintptr_t)start + piece * (in_src ? outer->src : outer->dst);
        for (uintptr_t page = first; page < first + reach; page = (page | (PAGE - 1)) + 1)
            __builtin_prefetch((const void *)page, 0, 1);
    }
}

/* The packed side of a plan is one block in logical order. A layer of it passes through `layer`, which stays in the
 * cache. So the walk digests the logical bytes, on the engine's side of the codec. */

INLINE int64_t body_bytes(int64_t layer_bytes) { return layer_bytes / GROUP * PACKED_GROUP + layer_bytes % GROUP; }

INLINE void touch_layers(const Call *call, int64_t pair, int64_t index, int in_src) {
    for (int64_t at = index; index % TOUCH_UNITS == 0 && at < MIN(index + TOUCH_UNITS + 2, call->num_boxes); at++) {
        const Unit unit = place(call, pair, at);
        touch(unit.box, in_src ? unit.src : unit.dst, in_src);
    }
}

static int64_t pack_block(const Call *call, int64_t pair, void *scratch, uint8_t *layer) {
    const Packing *form = call->packing;
    uint8_t *block = (uint8_t *)(call->dst_base + call->dst_ids[pair] * form->step), *table = block + form->notes;
    uint8_t *notes = table + 4 * form->layers, *const end = table + form->notes_bytes;
    for (int64_t index = 0; index < call->num_boxes; index++) {
        Unit unit = place(call, pair, index);
        unit.dst = layer;
        touch_layers(call, pair, index, 1);
        if (index + 1 < call->num_boxes && form->layer_bytes <= SMALL_UNIT)
            unit.ahead = (intptr_t)place(call, pair, index + 1).src - (intptr_t)unit.src;
        const int in_place = !(call->flags & DIGEST) && unit.box->run == form->layer_bytes;
        if (!in_place) kernels[call->kernel].walk(&unit, scratch, call->flags & (COPY | DIGEST));
        const uint8_t *values = in_place ? unit.src : layer;
        uint8_t *body = block + form->body + index * body_bytes(form->layer_bytes);
        const uint8_t *soon = index + 2 < call->num_boxes ? place(call, pair, index + 2).src : layer;
        notes = kernels[call->kernel].pack(values, form->layer_bytes, body, notes, end, call->flags & STREAM, soon);
        if (!notes) return -1;
        memcpy(table + 4 * index, &(uint32_t){notes - table}, 4);
    }
    memset(notes, 0, end - notes);
    return notes - table;
}

static int64_t unpack_block(const Call *call, int64_t pair, void *scratch, uint8_t *layer) {
    const Packing *form = call->packing;
    const uint8_t *block = (uint8_t *)(call->src_base + call->src_ids[pair] * form->step), *table = block + form->notes;
    uint32_t start, end = 0;
    for (int64_t index = 0; index < call->num_boxes; index++) {
        Unit unit = place(call, pair, index);
        touch_layers(call, pair, index, 0);
        const int64_t number = unit.box->src / form->layer_bytes;
        start = 4 * form->layers;
        if (number) memcpy(&start, table + 4 * (number - 1), 4);
        memcpy(&end, table + 4 * number, 4);
        if (start > end || end > form->notes_bytes) return -1;
        const uint8_t *body = block + form->body + number * body_bytes(form->layer_bytes);
        if (!kernels[call->kernel].unpack(body, table + start, table + end, layer, form->layer_bytes)) return -1;
        unit.src = layer + unit.box->src % form->layer_bytes, unit.ahead = 0;
        kernels[call->kernel].walk(&unit, scratch, call->flags & (COPY | DIGEST | STREAM));
    }
    return end;
}

static void give_way(void) {
    for (int yields = 0; yields < MAX_YIELDS && atomic_load_explicit(&urgent_calls, memory_order_relaxed); yields++)
        nanosleep(&(struct timespec){.tv_nsec = YIELD_NS}, NULL);
}

static void copy_units(const Work *shared, int64_t first, int64_t end, void *scratch) {
    const Call *call = shared->call;
    Unit units[TOUCH_UNITS + 1];
    units[TOUCH_UNITS] = unit_at(shared, first);
    for (int64_t at = first; at < end; at += TOUCH_UNITS) {
        units[0] = units[TOUCH_UNITS];
        for (int later = 1; later <= TOUCH_UNITS; later++) {
            const Unit unit = units[later] = unit_at(shared, MIN(at + later, end - 1));
            if (!(call->flags & STREAM)) continue;
            touch(unit.box, unit.src, 1), touch(unit.box, unit.dst, 0);
            __builtin_prefetch(unit.parts, 1, PREFETCH_LOCALITY);
        }
        for (Unit *unit = units; unit < units + MIN(TOUCH_UNITS, end - at); unit++) {
            /* The hardware prefetcher cannot guess where the next scattered piece is. */
            if (unit[1].src != unit->src && bytes_of(unit->box) <= SMALL_UNIT)
                unit->ahead = (intptr_t)unit[1].src - (intptr_t)unit->src;
            kernels[call->kernel].walk(unit, scratch, call->flags & ~BACKGROUND);
        }
    }
}

static int by_id(const void *one, const void *other) {
    const Ranked *first = one, *second = other;
    return (first->id > second->id) - (first->id < second->id);
}

/* Where a layer's blocks lie close together, going through them by address finds more in the TLB and the prefetcher. */
static Ranked *order_by_address(const Call *call) {
    const int64_t *ids = call->boxes->src_step <= call->boxes->dst_step ? call->src_ids : call->dst_ids;
    Ranked *order = malloc(call->num_pairs * sizeof *order);
    for (int64_t pair = 0; order && pair < call->num_pairs; pair++) order[pair] = (Ranked){ids[pair], pair};
    if (order) qsort(order, call->num_pairs, sizeof *order, by_id);
    return order;
}

static void *work(void *argument) {
    Work *shared = argument;
    const Call *call = shared->call;
    const int64_t lines = shared->widest + (call->packing ? call->packing->layer_bytes / LINE + 1 : 0);
    uint8_t *scratch = aligned_alloc(LINE, LINE * lines);
    while (scratch && !__atomic_load_n(call->stop, __ATOMIC_RELAXED)) {
        if (call->flags & BACKGROUND) give_way();
        int64_t first = atomic_fetch_add(&shared->next, shared->batch);
        int64_t end = MIN(first + shared->batch, shared->units);
        if (first >= end) break;
        if (!call->packing) copy_units(shared, first, end, scratch);
        for (int64_t pair = first / call->num_boxes; call->packing && pair < end / call->num_boxes; pair++)
            call->notes_used[pair] =
                (call->flags & PACK ? pack_block : unpack_block)(call, pair, scratch, scratch + LINE * shared->widest);
#if defined(__x86_64__)
        _mm_sfence();
#endif
        atomic_fetch_add(&shared->done, end - first);
    }
    free(scratch);
    return NULL;
}

/* Returns how many started. A helper that cannot start leaves its share to the others. */
static int start_helpers(pthread_t *helpers, int wanted, void *(*work)(void *), void *shared) {
    /* Signals stay with the program's own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    /* Linux may queue a new thread behind its creator for milliseconds, so it is born elsewhere and then set free. */
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    cpu_set_t allowed;
    const int here = sched_getcpu();
    const int steer = here >= 0 && !sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) > 1;
    if (steer) {
        cpu_set_t others = allowed;
        CPU_CLR(here, &others);
        pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
    }
    int started = 0;
    for (; started < wanted; started++) {
        if (!pthread_create(helpers + started, &attributes, work, shared)) {
            if (steer) pthread_setaffinity_np(helpers[started], sizeof allowed, &allowed);
        } else if (pthread_create(helpers + started, NULL, work, shared)) { /* A sandbox may forbid affinity. */
            break;
        }
    }
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

void run_on_threads(void *(*work)(void *), void *shared, int threads) {
    pthread_t helpers[MAX_THREADS];
    int started = threads > 1 ? start_helpers(helpers, MIN(threads - 1, MAX_THREADS), work, shared) : 0;
    work(shared);
    while (started) pthread_join(helpers[--started], NULL);
}

int copy_run(const Call *call) {
    Work shared = {.call = call, .units = call->num_pairs * call->num_boxes, .widest = 1};
    if (!shared.units) return 0;
    int64_t pair_bytes = 0;
    for (int64_t index = 0; index < call->num_boxes; index++) {
        pair_bytes += bytes_of(call->boxes + index);
        shared.widest = MAX(shared.widest, parts_of(call->boxes + index));
    }
    const int urgent = !(call->flags & BACKGROUND);
    const int64_t share = urgent ? pair_bytes * call->num_pairs / (16 * MAX(call->threads, 1)) : 0;
    shared.batch = MAX(1, MIN(MAX(share, MIN_BATCH_BYTES), MAX_BATCH_BYTES) * call->num_boxes / pair_bytes);
    if (call->packing) shared.batch += call->num_boxes - 1 - (shared.batch - 1) % call->num_boxes; /* Whole blocks. */
    else if ((call->flags & STREAM) && call->num_pairs > 1 && call->num_boxes > 1 && pair_bytes >= SORT_BYTES)
        shared.order = order_by_address(call);

    urgent_calls += urgent;
    run_on_threads(work, &shared, call->threads);
    urgent_calls -= urgent;
    free(shared.order);

    if (shared.done == shared.units) return 0;
    return __atomic_load_n(call->stop, __ATOMIC_RELAXED) ? ECANCELED : ENOMEM;
}

#include "object.h"
#include "wire.h"
