/* Reads an object's slots with every kernel, from a file system whose reads come short, then reads damaged copies.
 * Every buffer has its exact size, for AddressSanitizer. In: layers, parts, blocks, block bytes, object bytes, trials;
 * the slots' fields; one box a layer; the ids, tags and salts; the object.
 * Out: for each kernel, its name in 16 bytes, the blocks, and how many wrong blocks verified. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "copy.h"

static void *take(size_t bytes) {
    void *memory = malloc(bytes);
    if (fread(memory, 1, bytes, stdin) != bytes) exit(2);
    return memory;
}

ssize_t pread(int fd, void *into, size_t bytes, off_t offset) {
    if (rand() % 8 == 0) return errno = EINTR, -1;
    return lseek(fd, offset, SEEK_SET) < 0 ? -1 : read(fd, into, 1 + rand() % bytes);
}

static void rewrite(int fd, const char *object, int64_t bytes) {
    if (ftruncate(fd, bytes) || pwrite(fd, object, bytes, 0) != bytes) exit(3);
}

int main(void) {
    copy_init();
    int64_t *size = take(6 * 8), blocks = size[2], bytes = blocks * size[3];
    ObjectSlots *slots = take(sizeof *slots);
    Box *boxes = take(size[0] * sizeof(Box));
    int64_t *ids = take(blocks * 8);
    uint64_t *tags = take(blocks * 16), *salts = take(size[1] * 16), *parts = malloc(blocks * size[1] * 16);
    char *object = take(size[4]), *damaged = malloc(size[4]), *room = malloc(slots->room), stop = 0;
    char *sound = malloc(bytes), *back = malloc(bytes), *bad = malloc(blocks);
    slots->address = (intptr_t)room, slots->fd = fileno(tmpfile());
    for (int kernel = 0; copy_kernel_name(kernel); kernel++) {
        char name[16] = {0};
        int64_t unnoticed = 0;
        Call call = {boxes, size[0], ids, ids, blocks, 0, 0, parts, size[1], COPY | DIGEST, 1, kernel, &stop};
        for (int64_t trial = 0; trial < size[5]; trial++) {
            /* The first copy is sound. Others are hit in a slot's table, its notes or anywhere, once or many times. */
            const int64_t first = trial % 3 ? slots->notes : 0, start = slots->offset + rand() % blocks * slots->slot_bytes;
            const int64_t span = trial % 3 == 1 ? 4 * size[1] : slots->slot_bytes - first;
            memcpy(damaged, object, size[4]);
            for (int64_t hits = trial % 4 == 3 ? span : trial > 0; hits; hits--)
                damaged[start + first + rand() % span] ^= 1 + rand() % 255;
            rewrite(slots->fd, damaged, size[4]);
            call.parts = memset(parts, 0, blocks * size[1] * 16), call.dst_base = (intptr_t)(trial ? back : sound);
            if (object_read(&call, slots, tags, salts, bad) || (!trial && memchr(bad, 1, blocks))) return 4;
            for (int64_t at = 0; trial && at < bytes; at += size[3])
                unnoticed += !bad[at / size[3]] && memcmp(back + at, sound + at, size[3]);
        }
        call.dst_base = (intptr_t)back;
        for (int trial = 0; trial < 8; trial++) {
            rewrite(slots->fd, object, trial % 2 ? rand() % size[4] : rand() % size[4] / 4096 * 4096);
            if (object_read(&call, slots, tags, salts, bad) != ENODATA) return 5;
        }
        fwrite(strcpy(name, copy_kernel_name(kernel)), 1, 16, stdout);
        fwrite(sound, 1, bytes, stdout);
        fwrite(&unnoticed, 8, 1, stdout);
    }
    free(size), free(slots), free(boxes), free(ids), free(tags), free(salts), free(parts);
    free(object), free(damaged), free(room), free(sound), free(back), free(bad);
    return 0;
}
