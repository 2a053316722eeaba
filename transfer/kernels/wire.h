/* A stream: any plan's boxes end to end, each packed if that pays. docs/formats.md defines the form, and copy.c includes
 * this last. The plan's side in the stream gives only the order of the bytes within a box, which has no gaps. */

enum {
    MIN_PACKED_BYTES = 4 * GROUP,
    NOTES_SHARE = 32, /* A box whose notes would take more than this share of it goes as it is. */
    SKIP_FACTOR = 16, /* And so do this many times its bytes after it, untried, so that trying costs little. */
};

INLINE int64_t notes_room(int64_t bytes) { return bytes < MIN_PACKED_BYTES ? 0 : bytes / NOTES_SHARE; }

/* A packed box takes whole lines, which keeps those that follow aligned. This is never more than `bytes`. */
INLINE int64_t wire_bytes(int64_t bytes, uint32_t notes) {
    return notes ? (body_bytes(bytes) + notes + LINE - 1) / LINE * LINE : bytes;
}

INLINE void move_box(const Call *call, const Unit *unit, void *scratch, int flags) {
    if (unit->src != unit->dst || (call->flags & DIGEST))
        kernels[call->kernel].walk(unit, scratch, call->flags & (COPY | DIGEST | flags));
}

/* Returns the size of the box's notes, or 0 if it went as it is. */
static uint32_t encode_box(const Call *call, Unit unit, uint8_t *to, int64_t *skip, void *scratch, uint8_t *values,
                           const uint8_t *soon) {
    const int64_t bytes = bytes_of(unit.box);
    if (*skip > 0 || !notes_room(bytes)) {
        *skip -= bytes, unit.dst = to;
        move_box(call, &unit, scratch, STREAM);
        return 0;
    }
    unit.dst = values;
    move_box(call, &unit, scratch, 0);
    uint8_t *notes = to + body_bytes(bytes), *end = notes + notes_room(bytes);
    if (!(end = kernels[call->kernel].pack(values, bytes, to, notes, end, call->flags & STREAM, soon))) {
        memcpy(to, values, bytes);
        *skip = SKIP_FACTOR * bytes;
        return 0;
    }
    memset(end, 0, to + wire_bytes(bytes, end - notes) - end);
    return end - notes;
}

/* A box that is malformed lands as zeros, and its digest shows that. */
static void decode_box(const Call *call, Unit unit, const uint8_t *from, uint32_t notes, void *scratch,
                       uint8_t *values) {
    const int64_t bytes = bytes_of(unit.box);
    const uint8_t *first = from + body_bytes(bytes);
    if (notes && !kernels[call->kernel].unpack(from, first, first + notes, values, bytes)) memset(values, 0, bytes);
    unit.src = notes ? values : from, unit.ahead = notes ? 0 : AHEAD;
    move_box(call, &unit, scratch, STREAM);
}

int64_t wire_run(const Call *call, uint8_t *stream, int64_t room, uint32_t *notes) {
    const int64_t boxes = call->num_boxes, units = call->num_pairs * boxes;
    int64_t widest = 1, largest = 0, needed = 0, used = 0, skip = 0, at = 0;
    for (int64_t index = 0; index < boxes; index++) {
        const int64_t bytes = bytes_of(call->boxes + index);
        widest = MAX(widest, parts_of(call->boxes + index)), largest = MAX(largest, bytes);
        for (int64_t unit = index; unit < units; unit += boxes) {
            if (notes[unit] > notes_room(bytes)) return -EINVAL;
            needed += wire_bytes(bytes, notes[unit]);
        }
    }
    if (needed > room) return -EINVAL;
    uint8_t *scratch = aligned_alloc(LINE, LINE * (widest + largest / LINE + 1));
    if (!scratch) return -ENOMEM;
    uint8_t *values = scratch + LINE * widest;
    for (; at < units && !__atomic_load_n(call->stop, __ATOMIC_RELAXED); at++) {
        Unit unit = place(call, at / boxes, at % boxes);
        const int64_t bytes = bytes_of(unit.box);
        touch_layers(call, at / boxes, at % boxes, call->flags & PACK);
        if (call->flags & PACK) {
            const int small = at + 2 < units && bytes <= SMALL_UNIT;
            const uint8_t *soon = small ? place(call, (at + 2) / boxes, (at + 2) % boxes).src : values;
            if (at + 1 < units && bytes <= SMALL_UNIT)
                unit.ahead = (intptr_t)place(call, (at + 1) / boxes, (at + 1) % boxes).src - (intptr_t)unit.src;
            notes[at] = encode_box(call, unit, stream + used, &skip, scratch, values, soon);
        } else {
            decode_box(call, unit, stream + used, notes[at], scratch, values);
        }
        used += wire_bytes(bytes, notes[at]);
    }
#if defined(__x86_64__)
    _mm_sfence();
#endif
    free(scratch);
    return at < units ? -ECANCELED : used;
}
