/* A copy between host memory and a block file's slots. docs/formats.md gives their format.
 *
 * It goes in steps of a few blocks and one group of layers, through a ring of buffers. Each of its threads codes a step
 * when it can: it copies or packs, digests, and makes or checks seals. In between, whichever thread is free polls the
 * disk and posts what is ready. A write's step is claimed, coded, posted and reaped; a read's is posted, reaped,
 * claimed and coded. Then it retires, and its buffer is free. Only coding happens out of order. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "digest.h"
#include "runner.h"

enum {
    NO_CELL = -1,
    SEAL_BYTES = 16,
    TURN_BYTES = 64 << 20,     /* After this much, a copy makes way for those in its queue. */
    GIVE_WAY_BYTES = 4 << 20,  /* What a background copy moves after it has waited in vain for urgent ones. */
    TRY_EVERY = 8,             /* After so many blocks that did not pack, only one in so many is tried. */
    HELPER_PAUSE_NS = 100 * 1000,
};

typedef struct {
    atomic_llong coded; /* One more than the last step that was coded in this buffer. */
    Request request;
} Stage;

typedef struct {
    Copy *copy;
    Agent *agent;
    int64_t buffer, steps_a_group, first, gave_way;
    Stage *stages;
    pthread_t leader;
    pthread_mutex_t io; /* Held to call NIXL, and to change any counter but `claimed`. */
    atomic_llong claimed, posted, reaped, retired, end;
    atomic_int error;
} Pipeline;

typedef struct {
    int64_t group, first, end;
    uint8_t *buffer;
    Stage *stage;
} Step;

static Step step_at(const Pipeline *line, int64_t index) {
    const SlotOptions *file = &line->copy->file;
    const int64_t first = index % line->steps_a_group * file->step_blocks, left = line->copy->call.num_pairs - first;
    return (Step){
        .group = index / line->steps_a_group,
        .first = first,
        .end = first + (left < file->step_blocks ? left : file->step_blocks),
        .buffer = (uint8_t *)line->buffer + index % file->ring * file->step_bytes,
        .stage = line->stages + index % file->ring,
    };
}

static int64_t slot_of(const Copy *copy, int64_t block) {
    return (copy->file.write ? copy->call.dst_ids : copy->call.src_ids)[block];
}

/* For a write, once the block is coded. */
static int is_packed(const Copy *copy, int64_t block) {
    if (!copy->file.cell_bytes) return 0;
    return copy->file.write ? !((uint8_t *)copy->file.overflowed)[slot_of(copy, block)] : copy->cells[block] == NO_CELL;
}

static const Window *window_of(const Copy *copy, int64_t group, int packed) { return copy->windows + 2 * group + packed; }

/* Between one block in memory and its window at `staged`. Returns 0, an error, or -1 if the codec refused. */
static int run_kernel(const Copy *copy, int64_t group, int64_t block, uint8_t *staged, int packed) {
    const SlotOptions *file = &copy->file;
    const Window *window = window_of(copy, group, packed);
    const int64_t notes = window->seals + file->layers * file->heads * SEAL_BYTES, zero = 0;
    const Packing packing = {file->layer_bytes, file->layers, 0, -window->start, notes, window->room - notes};
    const int64_t base = (int64_t)staged - (packed ? 0 : window->start);
    int64_t notes_used = 0;
    Call call = copy_group(copy, group);
    call.num_pairs = call.threads = 1;
    if (call.flags & DIGEST) call.parts += 2 * block * call.num_parts;
    if (file->write) call.src_ids += block, call.dst_ids = &zero, call.dst_base = base;
    else call.dst_ids += block, call.src_ids = &zero, call.src_base = base;
    if (packed) call.flags |= file->write ? PACK : UNPACK, call.packing = &packing, call.notes_used = &notes_used;
    const int error = copy_run(&call);
    return error ? error : notes_used < 0 ? -1 : 0;
}

/* Writes a block's seals, or returns whether they differ. seal.py does the same for copies that a GPU makes. */
static int seal(const Copy *copy, int64_t group, int64_t block, uint8_t *seals) {
    const Call call = copy_group(copy, group);
    const int64_t heads = call.num_parts / copy->call.num_boxes;
    const uint64_t slot[2] = {slot_of(copy, block), 0}, *tag = copy->tags ? copy->tags + 2 * block : slot;
    const uint64_t mixed[2] = {splitmix64(splitmix64(tag[1])) + tag[0], splitmix64(splitmix64(tag[0])) + tag[1]};
    const uint64_t *parts = call.parts + 2 * block * call.num_parts;
    uint64_t differences = 0;
    for (const Box *box = call.boxes; box < call.boxes + call.num_boxes; box++) {
        uint64_t *stored = (uint64_t *)seals + 2 * (copy->file.first_seal + (box - copy->call.boxes) * copy->file.heads);
        for (int64_t at = 0; at < 2 * heads; at++) {
            const uint64_t value = splitmix64(parts[2 * box->part + at] ^ copy->salts[2 * box->part + at] ^ mixed[at % 2]);
            if (copy->file.write) stored[at] = value;
            else differences |= stored[at] ^ value;
        }
    }
    return differences != 0;
}

static int is_zero(const uint8_t *from, const uint8_t *to) {
    uint8_t bits = 0;
    while (from < to) bits |= *from++;
    return !bits;
}

static int encode(Copy *copy, int64_t block, uint8_t *staged) {
    const SlotOptions *file = &copy->file;
    const int64_t seal_bytes = file->layers * file->heads * SEAL_BYTES;
    const int skip = !file->cell_bytes ||
                     (copy->cells[block] != NO_CELL && copy->unpacked >= TRY_EVERY && block % TRY_EVERY);
    int error = skip ? -1 : run_kernel(copy, 0, block, staged, 1);
    const int packed = error >= 0;
    if (file->cell_bytes) ((uint8_t *)file->overflowed)[slot_of(copy, block)] = !packed;
    if (!skip) packed ? copy->unpacked = 0 : copy->unpacked++;
    if (!packed) {
        memset(copy->call.parts + 2 * block * copy->call.num_parts, 0, seal_bytes);
        error = run_kernel(copy, 0, block, staged, 0);
    }
    if (error) return error;
    const Window *window = window_of(copy, 0, packed);
    memset(staged + window->data_end, 0, (packed ? window->seals + seal_bytes : window->room) - window->data_end);
    copy_compare(copy, 0, block);
    if (!copy->bad[block]) seal(copy, 0, block, staged + window->seals); /* What is wrong must not verify later. */
    return 0;
}

static int decode(Copy *copy, int64_t group, int64_t block, uint8_t *staged) {
    const int packed = is_packed(copy, block), error = run_kernel(copy, group, block, staged, packed);
    if (error > 0) return error;
    if (!(copy->call.flags & DIGEST)) return 0;
    const Window *window = window_of(copy, group, packed);
    uint8_t *seals = staged + window->seals, *rest = seals + copy->file.layers * copy->file.heads * SEAL_BYTES;
    /* The bytes on both sides of the seals are zero, so no bit of an unpacked slot changes unnoticed. */
    const int padded = packed || (is_zero(staged + window->data_end, seals) && is_zero(rest, staged + window->room));
    if (error || !padded || seal(copy, group, block, seals)) copy_mark_bad(copy, group, block);
    copy_compare(copy, group, block);
    return 0;
}

static int is_stopped(const Pipeline *line) {
    return line->error || __atomic_load_n(line->copy->call.stop, __ATOMIC_SEQ_CST);
}

/* Returns whether there was a step to code. */
static int code_next(Pipeline *line) {
    Copy *copy = line->copy;
    long long index = line->claimed;
    do {
        /* `end` is read last: it never falls below a limit that was seen before. */
        if (index >= (copy->file.write ? line->retired + copy->file.ring : line->reaped) || index >= line->end) return 0;
    } while (!atomic_compare_exchange_weak(&line->claimed, &index, index + 1));
    Step step = step_at(line, index);
    copy->touching++;
    int error = is_stopped(line) ? ECANCELED : 0;
    for (int64_t block = step.first; !error && block < step.end; block++) {
        error = copy->file.write ? encode(copy, block, step.buffer) : decode(copy, step.group, block, step.buffer);
        step.buffer += window_of(copy, step.group, is_packed(copy, block))->room;
    }
    copy->touching--;
    if (error) atomic_compare_exchange_strong(&line->error, &(int){0}, error);
    else step.stage->coded = index + 1;
    return 1;
}

/* A block that does not pack ends in its cell. Those ends come last, so that Linux can join neighbours of each kind. */
static void list_pieces(const Copy *copy, Step step) {
    const SlotOptions *file = &copy->file;
    Request *request = &step.stage->request;
    request->count = 0;
    for (int in_cell = 0; in_cell <= !!file->cell_bytes; in_cell++) {
        int64_t address = (int64_t)step.buffer;
        for (int64_t block = step.first; block < step.end; block++) {
            const int packed = is_packed(copy, block);
            const Window *window = window_of(copy, step.group, packed);
            const int64_t cell = file->cell_bytes ? copy->cells[block] : 0;
            const int64_t slot = in_cell ? cell / file->cells_per_slot : slot_of(copy, block);
            const int64_t place = file->first_slot + slot * file->slot_bytes +
                                  (in_cell ? cell % file->cells_per_slot * file->cell_bytes - file->slot_bytes : 0);
            const Piece spans[2] = {{address, window->start, window->head},
                                    {address + window->head, window->tail, window->room - window->head}};
            for (const Piece *span = spans; span < spans + 2 && (packed || cell != NO_CELL); span++) {
                int64_t inside = file->slot_bytes - span->offset;
                inside = inside < 0 ? 0 : inside > span->bytes ? span->bytes : inside;
                const int64_t skip = in_cell ? inside : 0, bytes = in_cell ? span->bytes - inside : inside;
                request_add(request, (Piece){span->address + skip, place + span->offset + skip, bytes});
            }
            address += window->room;
        }
    }
}

static int may_post(Pipeline *line) {
    const Copy *copy = line->copy;
    const SlotOptions *file = &copy->file;
    const int64_t next = line->posted;
    if (next >= line->end || next >= line->reaped + file->depth || is_stopped(line)) return 0;
    if (file->write ? line->stages[next % file->ring].coded != next + 1 : next >= line->retired + file->ring) return 0;
    if ((copy->call.flags & BACKGROUND) && copy->runner && copy->runner->urgent &&
        (line->gave_way < 0 || (next - line->gave_way) * file->step_bytes >= GIVE_WAY_BYTES)) {
        runner_give_way(copy->runner);
        line->gave_way = copy->runner->urgent ? next : -1;
    }
    return 1;
}

/* Under `io`. Returns whether anything moved on. */
static int drive_disk(Pipeline *line) {
    Copy *copy = line->copy;
    const SlotOptions *file = &copy->file;
    const int64_t before = line->posted + line->reaped + line->retired;
    int status = line->error == NIXL_FAILED ? NIXL_FAILED : 0;
    while (!status && line->reaped < line->posted)
        if (!(status = request_poll(line->agent, &line->stages[line->reaped % file->ring].request))) line->reaped++;
    if (line->end > line->retired + file->ring && (line->retired - line->first) * file->step_bytes >= TURN_BYTES &&
        copy->runner && copy->runner->queues[copy->queue].length)
        line->end = line->retired + file->ring;
    while (line->retired < line->reaped && line->stages[line->retired % file->ring].coded == line->retired + 1)
        if (++line->retired % line->steps_a_group == 0) copy_reach(copy, line->retired / line->steps_a_group);
    while (status >= 0 && may_post(line)) {
        const int error = check_file(file->fd, file->file_bytes);
        if (error) {
            line->error = error;
            break;
        }
        const Step step = step_at(line, line->posted++);
        list_pieces(copy, step);
        status = request_post(line->agent, &step.stage->request);
    }
    if (status < 0) line->error = NIXL_FAILED;
    return line->posted + line->reaped + line->retired != before;
}

static void *work(void *argument) {
    Pipeline *line = argument;
    const int leads = pthread_equal(pthread_self(), line->leader);
    for (int64_t last_work = now_ns();;) {
        int worked = 0, over = 0;
        if (!pthread_mutex_trylock(&line->io)) {
            worked = drive_disk(line);
            over = line->retired == line->end || line->error == NIXL_FAILED ||
                   (is_stopped(line) && line->reaped == line->posted);
            pthread_mutex_unlock(&line->io);
        }
        if (over || (!leads && (line->claimed >= line->end || is_stopped(line)))) return NULL;
        if ((!is_stopped(line) && code_next(line)) || worked) last_work = now_ns();
        else pause_polling(last_work, leads ? 0 : HELPER_PAUSE_NS);
    }
}

int slots_run(Copy *copy, Agent *agent, int64_t buffer) {
    const SlotOptions *file = &copy->file;
    const int64_t steps_a_group = (copy->call.num_pairs + file->step_blocks - 1) / file->step_blocks;
    const int64_t first = copy->steps_done, steps = steps_a_group * copy_groups(copy);
    const int64_t room = request_room(3 * file->step_blocks, file->step_bytes);
    if (file->depth * room > MAX_PIECES) copy->file.depth = MAX_PIECES / room;
    Stage *stages = calloc(file->ring, sizeof(Stage) + room * sizeof(Piece));
    if (!stages) return ENOMEM;
    for (int64_t at = 0; at < file->ring; at++)
        stages[at].request = (Request){file->fd, file->write, (Piece *)(stages + file->ring) + at * room};
    Pipeline line = {copy,  agent, buffer, steps_a_group, first, -1, stages, pthread_self(), PTHREAD_MUTEX_INITIALIZER,
                     first, first, first,  first,         steps};
    line.error = agent_register(agent, buffer, file->ring * file->step_bytes, file->fd, file->file_bytes);
    run_on_threads(work, &line, copy->call.threads);
    int error = line.error;
    if (error == NIXL_FAILED) agent_close(agent);
    for (int64_t step = line.reaped; error == NIXL_FAILED && step < line.posted; step++)
        error = request_error(&stages[step % file->ring].request);
    agent_deregister(agent);
    free(stages);
    copy->steps_done = line.retired;
    return error ? error : line.retired == steps ? 0 : line.retired == line.end ? AGAIN : ECANCELED;
}
