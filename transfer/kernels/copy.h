/* The host kernel: copy boxes of strided memory, and digest the bytes while they are in registers. */
#pragma once
#include <stdint.h>

enum { AXES = 4 };

/* The same fields as a row of `Plan.boxes`, which plan.py describes. */
typedef struct {
    int64_t count, src, dst, pos, part;
} Axis;

typedef struct {
    int64_t src, dst, src_step, dst_step, pos, part, run;
    Axis axes[AXES];
} Box;

enum { COPY = 1, DIGEST = 2, STREAM = 4, BACKGROUND = 8, PACK = 16, UNPACK = 32 };

/* Where packed blocks lie; the same fields as `Packing` in packing.py, which describes them. */
typedef struct {
    int64_t layer_bytes, layers, step, body, notes, notes_bytes;
} Packing;

typedef struct {
    const Box *boxes;
    int64_t num_boxes;
    const int64_t *src_ids, *dst_ids;
    int64_t num_pairs;
    int64_t src_base, dst_base;
    uint64_t *parts; /* [num_pairs][num_parts][2] */
    int64_t num_parts;
    int flags, threads, kernel;
    const char *stop; /* Another thread sets it to end the call early. */
    const Packing *packing; /* With PACK, of the destination; with UNPACK, of the source; else NULL. */
    int64_t *notes_used;    /* [num_pairs], with `packing`. -1 for a block that does not pack, or is malformed. */
} Call;

/* Fills the key table. Call it once, first. */
void copy_init(void);

/* The kernels that this CPU runs, fastest first; NULL past the last. */
const char *copy_kernel_name(int kernel);

/* Calls `work` on this thread and on helpers, and waits for all. Fewer may run than were asked for. */
void run_on_threads(void *(*work)(void *), void *shared, int threads);

/* Returns 0, ECANCELED or ENOMEM. */
int copy_run(const Call *call);

/* On this thread, PACK into a stream of at most `room` bytes, or UNPACK from it. `notes` has a size for each box of each
 * pair; to PACK, pass zeros. Returns the stream's bytes, or minus ECANCELED, ENOMEM, or EINVAL if the sizes do not fit. */
int64_t wire_run(const Call *call, uint8_t *stream, int64_t room, uint32_t *notes);

/* The same fields as `SlotSource` and `ObjectSlots` in cache/tiers/shared/objects.py, which describes them. */
typedef struct {
    int64_t address, fd, offset, room, touching, slot_bytes, part_bytes, seals, notes, layers, heads, first_layer, first_head;
} ObjectSlots;

/* On this thread, copy slots to the call's destination, and mark as `bad` those that differ from their seals.
 * Returns 0 or an errno, which is ENODATA for a file that is too short. */
int object_read(const Call *call, const ObjectSlots *slots, const uint64_t *tags, const uint64_t *salts, char *bad);
