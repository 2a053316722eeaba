/* Makes a stream of standard input with every kernel, then feeds each decoder damaged copies of it and of its sizes.
 * Every buffer has its exact size, for AddressSanitizer. In: boxes, bytes, trials; the boxes; their bytes.
 * Out: for each kernel, its name in 16 bytes, how many wrong results had the right digest, and the stream. */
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
    int64_t *size = take(3 * 8), count = size[0], bytes = size[1], zero = 0;
    Box *boxes = take(count * sizeof(Box));
    char *source = take(bytes), *back = malloc(bytes), stop = 0;
    for (int kernel = 0; copy_kernel_name(kernel); kernel++) {
        char name[16] = {0};
        uint8_t *stream = malloc(bytes);
        uint32_t *notes = calloc(count, 4), *claimed = malloc(count * 4);
        uint64_t *parts = calloc(count, 16), *found = malloc(count * 16);
        Call call = {boxes, count, &zero, &zero, 1, (intptr_t)source, (intptr_t)back, parts, count,
                     COPY | DIGEST | PACK, 1, kernel, &stop};
        int64_t used = wire_run(&call, stream, bytes, notes), unnoticed = 0;
        if (used <= 0) return 3;
        call.flags = COPY | DIGEST | UNPACK;
        for (int64_t trial = 0; trial < size[2]; trial++) {
            /* The first copy is sound. Others are cut short, or hit in the sizes or the bytes, once or many times. */
            const int64_t length = trial % 5 == 4 ? used - rand() % 200 : used;
            uint8_t *damaged = memcpy(malloc(length), stream, length);
            memcpy(claimed, notes, count * 4);
            if (trial % 5 == 1) claimed[rand() % count] = rand() % (trial % 2 ? 300 : RAND_MAX);
            for (int64_t hits = trial % 5 == 3 ? 500 : trial % 5 == 2; hits; hits--) damaged[rand() % length] ^= rand();
            call.parts = memset(found, 0, count * 16);
            const int accepted = wire_run(&call, damaged, length, claimed) >= 0 && !memcmp(parts, found, count * 16);
            if (!trial && !accepted) return 4;
            unnoticed += accepted && memcmp(back, source, bytes);
            free(damaged);
        }
        fwrite(strcpy(name, copy_kernel_name(kernel)), 1, 16, stdout);
        fwrite(&unnoticed, 8, 1, stdout);
        fwrite(stream, 1, used, stdout);
        free(stream), free(notes), free(claimed), free(parts), free(found);
    }
    free(size), free(boxes), free(source), free(back);
    return 0;
}
