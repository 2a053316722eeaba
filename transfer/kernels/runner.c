#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "runner.h"

#include <errno.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { GIVE_WAY_NS = 20 * 1000 * 1000, GIVE_WAY_POLL_NS = 100 * 1000 };

int64_t copy_groups(const Copy *copy) {
    return (copy->call.num_boxes + copy->options.group_layers - 1) / copy->options.group_layers;
}

Call copy_group(const Copy *copy, int64_t group) {
    Call call = copy->call;
    const int64_t first = group * copy->options.group_layers;
    call.boxes += first, call.num_boxes -= first;
    if (call.num_boxes > copy->options.group_layers) call.num_boxes = copy->options.group_layers;
    return call;
}

void copy_clear(Copy *copy) {
    const Call *call = &copy->call;
    if (call->flags & DIGEST) memset(call->parts, 0, call->num_pairs * call->num_parts * 2 * sizeof(uint64_t));
}

void copy_mark_bad(Copy *copy, int64_t group, int64_t block) {
    __atomic_store_n(copy->bad + block, 1, __ATOMIC_RELAXED);
    const long long layer = group * copy->options.group_layers;
    long long first = copy->first_bad_layer;
    while (layer < first && !atomic_compare_exchange_weak(&copy->first_bad_layer, &first, layer)) continue;
}

/* A sum can only be compared with all layers at once. */
void copy_compare(Copy *copy, int64_t group, int64_t block) {
    const int64_t count = copy->call.num_parts, heads = count / copy->call.num_boxes;
    if (!copy->options.expect) return;
    const uint64_t *found = copy->call.parts + 2 * block * count;
    const uint64_t *wanted = (const uint64_t *)copy->options.expect + 2 * block * copy->options.expect_parts;
    const Call call = copy_group(copy, group);
    if (copy->options.expect_parts == count) {
        const int64_t first = 2 * call.boxes->part;
        if (memcmp(found + first, wanted + first, 2 * call.num_boxes * heads * sizeof *found))
            copy_mark_bad(copy, group, block);
    } else if (call.num_boxes == copy->call.num_boxes) {
        uint64_t sums[2] = {0, 0};
        for (int64_t at = 0; at < 2 * count; at++) sums[at % 2] += found[at];
        if (memcmp(sums, wanted, sizeof sums)) copy_mark_bad(copy, group, block);
    }
}

void copy_ring(Copy *copy) {
    copy->events++;
    syscall(SYS_futex, &copy->events, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}

/* Unlike a condition variable's wait, a signal ends this one. */
void copy_wait(Copy *copy, unsigned events, double seconds) {
    const struct timespec timeout = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
    syscall(SYS_futex, &copy->events, FUTEX_WAIT_PRIVATE, events, &timeout, NULL, 0);
}

/* Under the lock, since Python frees a copy as soon as it hears that it is done. */
static void report(Runner *runner, Copy *copy) {
    copy_ring(copy);
    if (copy->in_news) return;
    copy->in_news = 1, copy->next_news = NULL;
    *(runner->news ? &runner->last_news->next_news : &runner->news) = copy;
    runner->last_news = copy;
    pthread_cond_signal(&runner->reported);
}

void copy_reach(Copy *copy, int64_t groups) {
    int64_t layers = groups * copy->options.group_layers;
    if (layers > copy->first_bad_layer) layers = copy->first_bad_layer;
    if (!copy->runner || groups == copy_groups(copy) || layers <= copy->layers_ready) return;
    pthread_mutex_lock(&copy->runner->lock);
    copy->layers_ready = layers;
    report(copy->runner, copy);
    pthread_mutex_unlock(&copy->runner->lock);
}

static int run_in_memory(Copy *copy) {
    for (int64_t group = 0; group < copy_groups(copy); group++) {
        const Call call = copy_group(copy, group);
        const int error = copy_run(&call);
        if (error) return error;
        for (int64_t block = 0; block < call.num_pairs; block++) copy_compare(copy, group, block);
        copy_reach(copy, group + 1);
    }
    return 0;
}

static int run_with_file(Runner *runner, Copy *copy, Agent *agent) {
    const int64_t start = staging_take(runner->staging, copy->file.ring * copy->file.step_bytes, copy->call.stop);
    if (start < 0) return start == NO_ROOM ? ECANCELED : ENOMEM;
    const int stopped = __atomic_load_n(copy->call.stop, __ATOMIC_SEQ_CST); /* Then the memory may have been freed. */
    const int error = stopped ? ECANCELED : slots_run(copy, agent, runner->staging_address + start);
    staging_give_back(runner->staging, start);
    return error;
}

void runner_init(Runner *runner, Staging *staging) {
    *runner = (Runner){PTHREAD_MUTEX_INITIALIZER, .reported = PTHREAD_COND_INITIALIZER, .staging = staging};
    for (int queue = 0; queue < QUEUES; queue++) pthread_cond_init(&runner->queues[queue].filled, NULL);
}

static void enqueue(Queue *queue, Copy *copy) {
    copy->state = QUEUED, copy->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = copy;
    queue->last = copy, queue->length++;
}

static void dequeue(Queue *queue, Copy *copy) {
    Copy *before = NULL;
    for (Copy *each = queue->first; each != copy; each = each->next) before = each;
    *(before ? &before->next : &queue->first) = copy->next;
    if (queue->last == copy) queue->last = before;
    queue->length--;
}

static void end_urgency(Runner *runner, Copy *copy) {
    runner->urgent -= copy->urgent;
    copy->urgent = 0;
}

static void finish(Runner *runner, Copy *copy, int error) {
    copy->state = DONE, copy->error = error;
    runner->unfinished--;
    end_urgency(runner, copy);
    report(runner, copy);
}

void runner_submit(Runner *runner, Copy *copy, int queue) {
    pthread_mutex_lock(&runner->lock);
    copy->runner = runner, copy->queue = queue;
    runner->urgent += copy->urgent = copy->windows && !(copy->call.flags & BACKGROUND);
    runner->unfinished++;
    enqueue(runner->queues + queue, copy);
    pthread_mutex_unlock(&runner->lock);
    pthread_cond_signal(&runner->queues[queue].filled);
}

int64_t runner_serve(Runner *runner, int index, Agent *agent) {
    Queue *queue = runner->queues + index;
    pthread_mutex_lock(&runner->lock);
    Copy *copy;
    while ((copy = queue->first) || !runner->closed) {
        if (!copy) {
            pthread_cond_wait(&queue->filled, &runner->lock);
            continue;
        }
        if (copy->windows && !(agent && agent->handle)) break;
        dequeue(queue, copy);
        copy->state = RUNNING;
        pthread_mutex_unlock(&runner->lock);
        if (!copy->steps_done) copy_clear(copy);
        const int error = copy->windows ? run_with_file(runner, copy, agent) : run_in_memory(copy);
        pthread_mutex_lock(&runner->lock);
        if (error != AGAIN) finish(runner, copy, error);
        else if (__atomic_load_n(copy->call.stop, __ATOMIC_RELAXED)) finish(runner, copy, ECANCELED);
        else enqueue(queue, copy);
    }
    const int64_t id = copy ? copy->id : -1;
    pthread_mutex_unlock(&runner->lock);
    return id;
}

void runner_stop(Copy *copy) {
    Runner *runner = copy->runner;
    if (!runner) return;
    pthread_mutex_lock(&runner->lock);
    end_urgency(runner, copy);
    if (copy->state == QUEUED) {
        dequeue(runner->queues + copy->queue, copy);
        finish(runner, copy, ECANCELED);
    }
    pthread_mutex_unlock(&runner->lock);
}

int runner_news(Runner *runner, int64_t (*news)[2], int most) {
    pthread_mutex_lock(&runner->lock);
    while (!runner->news && (runner->unfinished || !runner->closed)) pthread_cond_wait(&runner->reported, &runner->lock);
    int count = 0;
    for (; runner->news && count < most; runner->news = runner->news->next_news, count++) {
        runner->news->in_news = 0;
        news[count][0] = runner->news->id, news[count][1] = runner->news->state == DONE;
    }
    pthread_mutex_unlock(&runner->lock);
    return count;
}

void runner_close(Runner *runner) {
    pthread_mutex_lock(&runner->lock);
    runner->closed = 1;
    for (int queue = 0; queue < QUEUES; queue++) pthread_cond_broadcast(&runner->queues[queue].filled);
    pthread_cond_signal(&runner->reported);
    pthread_mutex_unlock(&runner->lock);
}

/* Not for long, so that background work is slowed but never starved. */
void runner_give_way(Runner *runner) {
    for (const int64_t start = now_ns(); runner->urgent && now_ns() - start < GIVE_WAY_NS;)
        pause_polling(start, GIVE_WAY_POLL_NS);
}
