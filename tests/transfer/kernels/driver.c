/* Runs one call of the host kernel outside Python, for sanitizers and emulators. Every buffer has its exact size.
 * In: boxes, pairs, parts, flags, source bytes, destination bytes; then the boxes, both id lists and the source.
 * Out: for each kernel, its name in 16 bytes, the destination and the digest parts. */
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
    int64_t *size = take(6 * 8), part_bytes = size[1] * size[2] * 16;
    Box *boxes = take(size[0] * sizeof(Box));
    int64_t *src_ids = take(size[1] * 8), *dst_ids = take(size[1] * 8);
    char *src = take(size[4]), stop = 0;
    for (int kernel = 0; copy_kernel_name(kernel); kernel++) {
        char name[16] = {0}, *dst = calloc(size[5], 1);
        uint64_t *parts = calloc(part_bytes, 1);
        Call call = {boxes, size[0], src_ids, dst_ids, size[1], (intptr_t)src, (intptr_t)dst,
                     parts, size[2], size[3], 3,       kernel,  &stop};
        if (copy_run(&call)) return 1;
        fwrite(strcpy(name, copy_kernel_name(kernel)), 1, 16, stdout);
        fwrite(dst, 1, size[5], stdout);
        fwrite(parts, 1, part_bytes, stdout);
        free(dst), free(parts);
    }
    free(size), free(boxes), free(src_ids), free(dst_ids), free(src);
    return 0;
}
