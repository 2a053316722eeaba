/* Whole copies, between host memory and host memory or a block file, that wait in queues and run without the GIL. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "copy.h"
#include "posix.h"
#include "staging.h"

enum { QUEUES = 6, AGAIN = -3 };

/* The next three have the fields of their namesakes in native.py and slots.py, which describe them. */
typedef struct {
    int64_t num_parts, src_base, dst_base, flags, threads, kernel, group_layers, expect, expect_parts;
} CopyOptions;

typedef struct {
    int64_t write, fd, file_bytes, first_slot, slot_bytes, cell_bytes, cells_per_slot, cells, overflowed;
    int64_t layers, heads, layer_bytes, first_seal, step_blocks, step_bytes, ring, depth;
} SlotOptions;

typedef struct {
    int64_t start, head, tail, room, data_end, seals;
} Window;

typedef struct Runner Runner;

typedef struct Copy {
    CopyOptions options;
    Call call; /* For all blocks and layers. It has a box for each layer. */
    uint8_t *bad;
    atomic_llong layers_ready; /* Those that have arrived, before any that is bad. */
    atomic_llong first_bad_layer;

    /* With a file at one end; `windows` is NULL otherwise. */
    SlotOptions file;
    const Window *windows; /* [group of layers][unpacked, packed] */
    const uint64_t *salts, *tags;
    int64_t *cells; /* Of each block, when the copy was made. */
    int64_t steps_done;
    atomic_int unpacked; /* The blocks in a row that a write could not pack. */
    atomic_int touching; /* The threads that are at work on the end in memory. */

    /* The runner's lock guards these. */
    Runner *runner;
    struct Copy *next, *next_news;
    enum { NEW, QUEUED, RUNNING, DONE } state;
    int queue, error, urgent, in_news;
    int64_t id;
    atomic_uint events; /* A futex, which changes with `layers_ready` and `state`. */
} Copy;

typedef struct {
    Copy *first, *last;
    atomic_int length;
    pthread_cond_t filled;
} Queue;

struct Runner {
    pthread_mutex_t lock;
    Queue queues[QUEUES];
    Copy *news, *last_news; /* The copies of which Python has yet to hear. */
    pthread_cond_t reported;
    int64_t unfinished;
    int closed;
    atomic_int urgent; /* The copies with a disk that background ones give way to. */
    Staging *staging;
    int64_t staging_address;
};

void runner_init(Runner *runner, Staging *staging);
void runner_submit(Runner *runner, Copy *copy, int queue);
/* Runs a queue's copies until the runner closes, and returns -1; or until one needs an agent, and returns its id. */
int64_t runner_serve(Runner *runner, int queue, Agent *agent);
/* Call it once the copy's stop flag is set. A copy that is still in its queue ends at once. */
void runner_stop(Copy *copy);
/* Waits for news of up to `most` copies: each one's id, and whether it is done. None once all has ended. */
int runner_news(Runner *runner, int64_t (*news)[2], int most);
void runner_close(Runner *runner);
/* Waits a moment, if there are urgent copies. */
void runner_give_way(Runner *runner);

/* Wakes those who wait for a change of `events`. */
void copy_ring(Copy *copy);
void copy_wait(Copy *copy, unsigned events, double seconds);

/* For those who run a copy. A group is `group_layers` layers. */
Call copy_group(const Copy *copy, int64_t group);
int64_t copy_groups(const Copy *copy);
void copy_compare(Copy *copy, int64_t group, int64_t block);
void copy_mark_bad(Copy *copy, int64_t group, int64_t block);
void copy_reach(Copy *copy, int64_t groups);
void copy_clear(Copy *copy);

/* Runs a copy with a file, in `buffer` of `ring` × `step_bytes`. Returns 0, an error, or AGAIN after a long turn. */
int slots_run(Copy *copy, Agent *agent, int64_t buffer);
