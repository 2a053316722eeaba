/* Blocks out of a shared store's object, whose slots docs/formats.md defines. copy.c includes this last.
 * The plan has a box for each layer. For packed slots, its source is one layer of just the heads that it copies. */

/* Returns whether the layer's notes were well formed. */
static int unpack_heads(const Call *call, const ObjectSlots *slots, const uint8_t *slot, int64_t layer, uint8_t *values) {
    const uint8_t *table = slot + slots->notes;
    for (int64_t head = 0; head < call->num_parts / call->num_boxes; head++, values += slots->part_bytes) {
        const int64_t part = (slots->first_head + head) * slots->layers + slots->first_layer + layer;
        uint32_t start = 4 * slots->layers * slots->heads, end;
        if (part) memcpy(&start, table + 4 * (part - 1), 4);
        memcpy(&end, table + 4 * part, 4);
        if (start > end || end > slots->slot_bytes - slots->notes) return 0;
        const uint8_t *body = slot + part * body_bytes(slots->part_bytes);
        if (!kernels[call->kernel].unpack(body, table + start, table + end, values, slots->part_bytes)) return 0;
    }
    return 1;
}

/* Returns whether the block verified. */
static int read_slot(const Call *call, const ObjectSlots *slots, const uint8_t *slot, int64_t block, const uint64_t *tag,
                     const uint64_t *salts, uint8_t *scratch) {
    const int64_t heads = call->num_parts / call->num_boxes;
    const uint64_t mixed[2] = {splitmix64(splitmix64(tag[1])) + tag[0], splitmix64(splitmix64(tag[0])) + tag[1]};
    uint8_t *values = scratch + LINE * heads;
    uint64_t differences = 0;
    for (int64_t layer = 0; layer < call->num_boxes; layer++) {
        if (slots->notes && !unpack_heads(call, slots, slot, layer, values)) return 0;
        Unit unit = place(call, block, layer);
        unit.src = slots->notes ? values : slot + unit.box->src, unit.ahead = slots->notes ? 0 : AHEAD;
        kernels[call->kernel].walk(&unit, scratch, call->flags & (COPY | DIGEST | STREAM));
        const uint64_t *stored = (const uint64_t *)(slot + slots->seals) +
                                 2 * ((slots->first_layer + layer) * slots->heads + slots->first_head);
        for (int64_t at = 0; at < 2 * heads; at++)
            differences |= stored[at] ^ splitmix64(unit.parts[at] ^ salts[2 * unit.box->part + at] ^ mixed[at % 2]);
    }
    return !differences;
}

/* Reads whole pages, as direct I/O must, for the slots from `first` on that fit. Their `end` is the first that does not. */
static int fetch_slots(const ObjectSlots *slots, int64_t first, int64_t *end, const uint8_t **slot) {
    const int64_t offset = slots->offset + first * slots->slot_bytes, lead = offset % PAGE;
    *end = MIN(*end, first + (slots->room - lead) / slots->slot_bytes);
    *slot = (const uint8_t *)slots->address + lead;
    if (*end <= first) return EINVAL;
    const int64_t bytes = (lead + (*end - first) * slots->slot_bytes + PAGE - 1) / PAGE * PAGE;
    for (int64_t done = 0, count; done < bytes; done += MAX(count, 0)) {
        count = pread(slots->fd, (uint8_t *)slots->address + done, bytes - done, offset - lead + done);
        if (count < 0 && errno != EINTR) return errno;
        if (!count) return ENODATA;
        if (count < 0 || count % PAGE == 0) continue;
        /* A network file system may stop anywhere. At the end of a file, direct I/O would refuse to go on. */
        struct stat status;
        if (fstat(slots->fd, &status)) return errno;
        if (status.st_size < offset - lead + bytes) return ENODATA;
    }
    return 0;
}

int object_read(const Call *call, const ObjectSlots *slots, const uint64_t *tags, const uint64_t *salts, char *bad) {
    const int64_t heads = call->num_parts / call->num_boxes;
    uint8_t *scratch = aligned_alloc(LINE, LINE * (heads + heads * slots->part_bytes / LINE + 1));
    int error = scratch ? 0 : ENOMEM;
    atomic_llong unwatched = 0, *touching = slots->touching ? (atomic_llong *)slots->touching : &unwatched;
    for (int64_t block = 0; !error && block < call->num_pairs;) {
        const uint8_t *slot = (const uint8_t *)slots->address;
        int64_t end = call->num_pairs;
        if (slots->fd >= 0 && (error = fetch_slots(slots, block, &end, &slot))) break;
        urgent_calls++;
        ++*touching;
        for (; !error && block < end; block++, slot += slots->slot_bytes) {
            if (__atomic_load_n(call->stop, __ATOMIC_SEQ_CST)) error = ECANCELED;
            else bad[block] = !read_slot(call, slots, slot, block, tags + 2 * block, salts, scratch);
        }
#if defined(__x86_64__)
        _mm_sfence();
#endif
        --*touching;
        urgent_calls--;
    }
    free(scratch);
    return error;
}
