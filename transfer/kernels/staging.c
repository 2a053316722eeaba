#include "staging.h"

#include <stdlib.h>
#include <time.h>

enum { STOP_NS = 50 * 1000 * 1000 }; /* Room is announced; this timeout only serves `stop`. */

void staging_init(Staging *staging, int64_t bytes) {
    *staging = (Staging){PTHREAD_MUTEX_INITIALIZER, .bytes = bytes};
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&staging->changed, &attributes);
    pthread_condattr_destroy(&attributes);
}

int64_t staging_take(Staging *staging, int64_t bytes, const char *stop) {
    Extent *taken = malloc(sizeof *taken);
    if (!taken) return NO_MEMORY;
    pthread_mutex_lock(&staging->lock);
    for (;;) {
        int64_t start = 0;
        Extent **after = &staging->lent;
        for (; *after && (*after)->start - start < bytes; after = &(*after)->next) start = (*after)->end;
        if (start + bytes <= staging->bytes) {
            *taken = (Extent){start, start + bytes, *after};
            *after = taken;
            staging->in_use += bytes;
            if (taken->end > staging->peak) staging->peak = taken->end;
            pthread_mutex_unlock(&staging->lock);
            return start;
        }
        if (!stop || __atomic_load_n(stop, __ATOMIC_RELAXED)) break;
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_sec += (until.tv_nsec + STOP_NS) / 1000000000, until.tv_nsec = (until.tv_nsec + STOP_NS) % 1000000000;
        pthread_cond_timedwait(&staging->changed, &staging->lock, &until);
    }
    pthread_mutex_unlock(&staging->lock);
    free(taken);
    return NO_ROOM;
}

void staging_give_back(Staging *staging, int64_t start) {
    pthread_mutex_lock(&staging->lock);
    Extent **link = &staging->lent;
    while (*link && (*link)->start != start) link = &(*link)->next;
    Extent *taken = *link;
    if (taken) *link = taken->next, staging->in_use -= taken->end - taken->start;
    pthread_cond_broadcast(&staging->changed);
    pthread_mutex_unlock(&staging->lock);
    free(taken);
}
