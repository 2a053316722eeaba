/* Packs the blocks on standard input with every kernel, then feeds each decoder damaged copies. Every buffer has its
 * exact size, for AddressSanitizer. In: blocks, layers, layer bytes, notes bytes, trials; one box a layer, with
 * digests and without; the blocks.
 * Out: for each kernel, its name in 16 bytes, the packed blocks, and how many wrong results had the right digest. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "copy.h"

static void *take(size_t bytes) {
    void *memory = malloc(bytes);
    if (fread(memory, 1, bytes, stdin) != bytes) exit(2);
    return memory;
}

int main(void) {
    copy_init();
    int64_t *size = take(5 * 8), blocks = size[0], layers = size[1], bytes = layers * size[2], zero = 0;
    const int64_t body = layers * (size[2] / 256 * 192 + size[2] % 256), step = body + size[3];
    const Packing packing = {size[2], layers, step, 0, body, size[3]};
    Box *boxes = take(layers * sizeof(Box));
    Box *whole = take(layers * sizeof(Box));
    char *source = take(blocks * bytes), stop = 0;
    for (int kernel = 0; copy_kernel_name(kernel); kernel++) {
        char name[16] = {0}, *packed = malloc(step), *damaged = malloc(step), *back = malloc(bytes);
        uint64_t *parts = malloc(layers * 16), *found = malloc(layers * 16);
        int64_t unnoticed = 0, used;
        fwrite(strcpy(name, copy_kernel_name(kernel)), 1, 16, stdout);
        for (char *block = source; block < source + blocks * bytes; block += bytes) {
            Call call = {boxes, layers, &zero, &zero, 1, (intptr_t)block, (intptr_t)packed, memset(parts, 0, layers * 16),
                         layers, COPY | DIGEST | PACK, 1, kernel, &stop, &packing, &used};
            if (copy_run(&call) || used < 0) return 3;
            fwrite(packed, 1, step, stdout);
            const int64_t length = body + used;
            /* With no digest to take, a layer is packed from where it lies. */
            call.dst_base = (intptr_t)damaged, call.flags = COPY | PACK, call.boxes = whole;
            if (copy_run(&call) || memcmp(damaged, packed, step)) return 6;
            call.boxes = boxes;
            call.src_base = (intptr_t)damaged, call.dst_base = (intptr_t)back, call.flags = COPY | DIGEST | UNPACK;
            for (int64_t trial = 0; trial < size[4]; trial++) {
                memcpy(damaged, packed, step);
                /* The first copy is sound. Others are hit in the table, the notes or anywhere, once or many times. */
                const int64_t first = trial % 3 ? body : 0, span = trial % 3 == 1 ? 4 * layers : length - first;
                for (int64_t hits = trial % 4 == 3 ? span : trial > 0; hits; hits--)
                    damaged[first + rand() % span] ^= 1 + rand() % 255;
                call.parts = memset(found, 0, layers * 16);
                if (copy_run(&call)) return 4;
                const int accepted = used >= 0 && !memcmp(parts, found, layers * 16);
                if (!trial && !accepted) return 5;
                unnoticed += accepted && memcmp(back, block, bytes);
            }
        }
        fwrite(&unnoticed, 8, 1, stdout);
        free(packed), free(damaged), free(back), free(parts), free(found);
    }
    free(size), free(boxes), free(whole), free(source);
    return 0;
}
