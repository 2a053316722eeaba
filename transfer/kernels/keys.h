/* The chain of a request's block keys. Its hash is unkeyed BLAKE2b, as in RFC 7693. */
#pragma once
#include <stdint.h>
#include <string.h>

enum { KEY_BYTES = 16, KEY_HASH_BYTES = 13, BLAKE_BLOCK = 128 };

static const uint64_t BLAKE_IV[8] = {0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1,
                                     0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179};
/* The order in which each round reads the message's words, one a hex digit from the left. */
static const uint64_t BLAKE_SIGMA[10] = {0x0123456789ABCDEF, 0xEA489FD61C02B753, 0xB8C052FDAE367194, 0x7931DCBE265A40F8,
                                         0x905724AFE1BC683D, 0x2C6A0B834D75FE19, 0xC51FED4A0763928B, 0xDB7EC13950F4862A,
                                         0x6FE9B308C2D714A5, 0xA2847615FB9E3CD0};

#define BLAKE_ROTATE(x, n) ((x) >> (n) | (x) << (64 - (n)))
#define BLAKE_HALF(a, b, c, d, at, first, second)                                                       \
    v[a] += v[b] + m[order >> (60 - 4 * (at)) & 15], v[d] = BLAKE_ROTATE(v[d] ^ v[a], first), v[c] += v[d], \
        v[b] = BLAKE_ROTATE(v[b] ^ v[c], second)
#define BLAKE_MIX(a, b, c, d, at) BLAKE_HALF(a, b, c, d, at, 32, 24), BLAKE_HALF(a, b, c, d, at + 1, 16, 63)

static inline void blake_compress(uint64_t state[8], const uint64_t m[16], uint64_t bytes_so_far, int last) {
    uint64_t v[16];
    for (int i = 0; i < 8; i++) v[i] = state[i], v[i + 8] = BLAKE_IV[i];
    v[12] ^= bytes_so_far, v[14] ^= -(uint64_t)last;
#pragma GCC unroll 12
    for (int round = 0; round < 12; round++) {
        const uint64_t order = BLAKE_SIGMA[round % 10];
        BLAKE_MIX(0, 4, 8, 12, 0), BLAKE_MIX(1, 5, 9, 13, 2), BLAKE_MIX(2, 6, 10, 14, 4), BLAKE_MIX(3, 7, 11, 15, 6);
        BLAKE_MIX(0, 5, 10, 15, 8), BLAKE_MIX(1, 6, 11, 12, 10), BLAKE_MIX(2, 7, 8, 13, 12), BLAKE_MIX(3, 4, 9, 14, 14);
    }
    for (int i = 0; i < 8; i++) state[i] ^= v[i] ^ v[i + 8];
}

/* Each key is the hash of the key before it and of its page, and then the tag. The host is little-endian. */
static inline void chain_keys(const char *parent, const char *tag, const char *pages, size_t page_bytes, size_t count,
                              char *keys) {
    for (; count--; parent = keys, keys += KEY_BYTES, pages += page_bytes) {
        uint64_t state[8];
        memcpy(state, BLAKE_IV, sizeof state);
        state[0] ^= 0x01010000 | KEY_HASH_BYTES;
        for (size_t done = 0, head = KEY_BYTES; done < page_bytes; head = 0) {
            uint64_t message[16] = {0};
            const size_t part = page_bytes - done < BLAKE_BLOCK - head ? page_bytes - done : BLAKE_BLOCK - head;
            if (head) memcpy(message, parent, KEY_BYTES);
            memcpy((char *)message + head, pages + done, part);
            done += part;
            blake_compress(state, message, KEY_BYTES + done, done == page_bytes);
        }
        memcpy(keys, state, KEY_HASH_BYTES);
        memcpy(keys + KEY_HASH_BYTES, tag, KEY_BYTES - KEY_HASH_BYTES);
    }
}
