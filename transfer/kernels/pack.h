/* bfloat16 in 12 bits a value, exactly. docs/formats.md defines the form; stored data depends on every constant here.
 * copy.c includes this once for each instruction set, before walk.h, after defining NAME, TARGET, V and B_*. */

#ifndef PACK_CONSTANTS
#define PACK_CONSTANTS
enum {
    GROUP = 4 * LINE, /* Four lines of values become three: no value leaves its 16-bit lane, at any vector width. */
    PACKED_GROUP = 3 * LINE,
    ROW_GROUPS = 16,
    ESCAPE = 14,
    ZERO = 15,
    HEADROOM = 5,
};

/* Where the value whose exponent is byte `bit` of half `half` of a group lies in that group. */
INLINE int value_at(int half, int bit) { return (2 * half + bit % 2) * LINE + bit / 2 * 2; }
#endif

typedef uint8_t NAME(Bytes) __attribute__((vector_size(sizeof(V))));
typedef int8_t NAME(Signed) __attribute__((vector_size(sizeof(V))));
typedef uint16_t NAME(Words) __attribute__((vector_size(sizeof(V))));
#define Bytes NAME(Bytes)
#define Words NAME(Words)
#define EACH_VECTOR(at) _Pragma("GCC unroll 4") for (int at = 0; at < LINE; at += sizeof(V))

TARGET INLINE void NAME(put)(uint8_t *to, Words words, const int stream) {
    V value = (V)words;
    if (stream) V_STREAM(to, value);
    else V_STORE(to, value);
}

/* The exponent that a row counts down from: its largest, unless that lies far above any which two lanes reach. */
TARGET INLINE uint8_t NAME(row_top)(const uint8_t *values, int64_t groups) {
    V most[LINE / sizeof(V)];
    EACH_VECTOR(at) most[at / sizeof(V)] = V_ZERO;
    for (const uint8_t *from = values; from < values + groups * GROUP; from += GROUP) EACH_VECTOR(at) {
#define SIZE(line) (V)((Words)V_LOAD(from + line * LINE + at) & 0x7FFF)
        const V group = B_MAX16(B_MAX16(SIZE(0), SIZE(1)), B_MAX16(SIZE(2), SIZE(3)));
        most[at / sizeof(V)] = B_MAX16(most[at / sizeof(V)], group);
#undef SIZE
    }
    int16_t largest[LINE / 2], top = 0, twice = 0;
    memcpy(largest, most, LINE);
#pragma GCC unroll 1 /* Or it is unrolled before it can be vectorised. */
    for (int lane = 0; lane < LINE / 4; lane++) {
        const int16_t one = largest[lane], other = largest[lane + LINE / 4];
        const int16_t greater = MAX(one, other), lesser = MIN(one, other);
        top = MAX(top, greater), twice = MAX(twice, lesser);
    }
    return twice >> 7 ? MIN(top >> 7, (twice >> 7) + HEADROOM) : top >> 7;
}

/* Two lines of values give one of signs and mantissas, and one of codes. */
TARGET INLINE Bytes NAME(split)(const uint8_t *values, uint8_t *body, uint8_t top, const int stream) {
    const Words a = (Words)V_LOAD(values), b = (Words)V_LOAD(values + LINE);
    const Bytes low = (Bytes)((a & 0xFF) | b << 8), high = (Bytes)(a >> 8 | (b & 0xFF00)), none = {0};
    /* Each value is rotated left by a bit. */
    NAME(put)(body, (Words)(low + low - (Bytes)((NAME(Signed))high < 0)), stream);
    const Bytes exponents = high + high - (Bytes)((NAME(Signed))low < 0);
    return (Bytes)B_MIN((V)(top - exponents), (V)(none + ESCAPE)) | ((Bytes)(exponents == none) & ZERO);
}

TARGET INLINE void NAME(join)(const uint8_t *body, Bytes codes, uint8_t *values, uint8_t top) {
    const Words rest = (Words)V_LOAD(body), exponents = (Words)((top - codes) & ~(Bytes)(codes == ZERO));
    const Words x = (rest & 0xFF) | exponents << 8, y = rest >> 8 | (exponents & 0xFF00);
    NAME(put)(values, x >> 1 | x << 15, 0);
    NAME(put)(values + LINE, y >> 1 | y << 15, 0);
}

TARGET INLINE uint8_t *NAME(pack_rows)(const uint8_t *values, int64_t groups, uint8_t *body, uint8_t *notes,
                                       const uint8_t *end, const int stream, uintptr_t soon) {
    for (int64_t count; groups; groups -= count) {
        count = MIN(groups, ROW_GROUPS);
        const uint8_t top = NAME(row_top)(values, count);
        uint64_t escapes[2 * ROW_GROUPS], busy = 0;
        for (int64_t group = 0; group < count; group++, body += PACKED_GROUP, soon += 2 * LINE) {
            const uint8_t *from = values + group * GROUP;
            uint64_t first = 0, second = 0;
            Bytes codes[2][LINE / sizeof(V)];
            __builtin_prefetch((const void *)soon, 0, 2), __builtin_prefetch((const void *)(soon + LINE), 0, 2);
            /* A line at a time, so that streaming stores fill each before they start the next. */
            EACH_VECTOR(at) codes[0][at / sizeof(V)] = NAME(split)(from + at, body + at, top, stream);
            EACH_VECTOR(at) codes[1][at / sizeof(V)] = NAME(split)(from + 2 * LINE + at, body + LINE + at, top, stream);
            EACH_VECTOR(at) {
                const Bytes low = codes[0][at / sizeof(V)], high = codes[1][at / sizeof(V)];
                NAME(put)(body + 2 * LINE + at, (Words)low | (Words)high << 4, stream);
                first |= B_BITS((V)(low == ESCAPE)) << at, second |= B_BITS((V)(high == ESCAPE)) << at;
            }
            escapes[2 * group] = first, escapes[2 * group + 1] = second;
            busy |= (uint64_t)((first != 0) | (second != 0) << 1) << 2 * group;
        }
        if (notes == end) return NULL;
        *notes++ = top;
        for (; busy; busy &= busy - 1) {
            const int half = __builtin_ctzll(busy);
            for (uint64_t bits = escapes[half]; bits; bits &= bits - 1) {
                const uint8_t *value = values + value_at(half, __builtin_ctzll(bits));
                if (notes == end) return NULL;
                *notes++ = (uint8_t)(value[1] << 1 | value[0] >> 7);
            }
        }
        values += count * GROUP;
    }
    return notes;
}

/* Returns the end of the notes that it wrote, or NULL if they do not fit before `end`. Memory would stand idle meanwhile,
 * so it prefetches half as many bytes from `soon`. */
TARGET static uint8_t *NAME(pack)(const uint8_t *values, int64_t bytes, uint8_t *body, uint8_t *notes,
                                  const uint8_t *end, int stream, const uint8_t *soon) {
    const int64_t groups = bytes / GROUP;
    memcpy(body + groups * PACKED_GROUP, values + groups * GROUP, bytes % GROUP);
    return stream && (uintptr_t)body % LINE == 0 ? NAME(pack_rows)(values, groups, body, notes, end, 1, (uintptr_t)soon)
                                                 : NAME(pack_rows)(values, groups, body, notes, end, 0, (uintptr_t)soon);
}

/* Takes any bytes, and reads none outside the body and the notes. Returns whether they used up the notes exactly. */
TARGET static int NAME(unpack)(const uint8_t *body, const uint8_t *notes, const uint8_t *end, uint8_t *values,
                               int64_t bytes) {
    for (int64_t groups = bytes / GROUP, count; groups; groups -= count) {
        count = MIN(groups, ROW_GROUPS);
        if (notes == end) return 0;
        const uint8_t top = *notes++;
        uint64_t escapes[2 * ROW_GROUPS], busy = 0;
        for (int64_t group = 0; group < count; group++, body += PACKED_GROUP) {
            uint8_t *to = values + group * GROUP;
            uint64_t first = 0, second = 0;
            for (int line = 0; line < PACKED_GROUP; line += LINE)
                __builtin_prefetch((const void *)((uintptr_t)body + line + AHEAD), 0, PREFETCH_LOCALITY);
            EACH_VECTOR(at) {
                const Words codes = (Words)V_LOAD(body + 2 * LINE + at);
                const Bytes low = (Bytes)(codes & 0x0F0F), high = (Bytes)(codes >> 4 & 0x0F0F);
                NAME(join)(body + at, low, to + at, top);
                NAME(join)(body + LINE + at, high, to + 2 * LINE + at, top);
                first |= B_BITS((V)(low == ESCAPE)) << at, second |= B_BITS((V)(high == ESCAPE)) << at;
            }
            escapes[2 * group] = first, escapes[2 * group + 1] = second;
            busy |= (uint64_t)((first != 0) | (second != 0) << 1) << 2 * group;
        }
        for (; busy; busy &= busy - 1) {
            const int half = __builtin_ctzll(busy);
            for (uint64_t bits = escapes[half]; bits; bits &= bits - 1, notes++) {
                uint8_t *value = values + value_at(half, __builtin_ctzll(bits));
                if (notes == end) return 0;
                value[0] = (uint8_t)((value[0] & 0x7F) | *notes << 7), value[1] = (value[1] & 0x80) | *notes >> 1;
            }
        }
        values += count * GROUP;
    }
    memcpy(values, body, bytes % GROUP);
    return notes == end;
}

#undef Bytes
#undef Words
#undef EACH_VECTOR
#undef B_MIN
#undef B_MAX16
#undef B_BITS
