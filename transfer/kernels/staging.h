/* Which pieces of an engine's staging memory are lent. Any thread may call it. */
#pragma once
#include <pthread.h>
#include <stdint.h>

typedef struct Extent {
    int64_t start, end;
    struct Extent *next;
} Extent;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    Extent *lent; /* In the order of their addresses. */
    int64_t bytes, in_use, peak;
} Staging;

enum { NO_ROOM = -1, NO_MEMORY = -2 };

void staging_init(Staging *staging, int64_t bytes);
/* The lowest offset with room. With `stop`, it waits for room until that is set. */
int64_t staging_take(Staging *staging, int64_t bytes, const char *stop);
void staging_give_back(Staging *staging, int64_t start);
