/* The digest, version 1. docs/formats.md defines it; stored data depends on every constant here. */
#pragma once
#include <stdint.h>

enum { ROW_BYTES = 4096, ROW_WORDS = ROW_BYTES / 4, LINE = 64 };

static inline uint64_t splitmix64(uint64_t x) {
    x += 0x9E3779B97F4A7C15ull;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
    return x ^ (x >> 31);
}

static inline uint32_t word_key(int lane, uint64_t word) {
    return (uint32_t)(splitmix64((1ull << 63) + 2 * word + lane) >> 32) | 1;
}

static inline uint64_t row_multiplier(int lane, uint64_t row) { return splitmix64(2 * row + lane) | 1; }
