#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "posix.h"

#include <errno.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    MEMORY_KIND = 0,
    FILE_KIND = 4,
    MERGED_BYTES = 4 << 20,
    MAX_PIECE_BYTES = 1 << 30, /* Linux cuts a single read or write short at 2 GiB. */
    POLL_NS = 20 * 1000,
    MAX_PAUSE_NS = 5 * 1000 * 1000,
    PAUSE_SHARE = 32,
};

int agent_open(Agent *agent, const Nixl *nixl, const char *name, const char *queue) {
    *agent = (Agent){.nixl = nixl, .pid = getpid()};
    if (!nixl) return agent->handle = agent, 0;
    snprintf(agent->name, sizeof agent->name, "%s", name);
    char pool[16];
    snprintf(pool, sizeof pool, "%d", MAX_PIECES);
    void *params = NULL, *backend = NULL;
    const int failed = nixl->create_agent(agent->name, &agent->handle) || nixl->create_params(&params) ||
                       nixl->params_add(params, queue, "true") || nixl->params_add(params, "ios_pool_size", pool) ||
                       nixl->create_backend(agent->handle, "POSIX", params, &backend);
    if (backend) nixl->destroy_backend(backend); /* Only our reference: the agent owns the backend. */
    if (params) nixl->destroy_params(params);
    if (failed) agent_close(agent);
    return failed ? NIXL_FAILED : 0;
}

int agent_register(Agent *agent, int64_t address, int64_t bytes, int fd, int64_t file_bytes) {
    const Nixl *nixl = agent->nixl;
    void **lists = agent->registered;
    if (!nixl) return 0;
    const int failed = nixl->create_reg_dlist(MEMORY_KIND, lists) || nixl->create_reg_dlist(FILE_KIND, lists + 1) ||
                       nixl->reg_dlist_add_desc(lists[0], address, bytes, 0, NULL, 0) ||
                       nixl->reg_dlist_add_desc(lists[1], 0, file_bytes, fd, NULL, 0) ||
                       nixl->register_mem(agent->handle, lists[0], NULL) ||
                       nixl->register_mem(agent->handle, lists[1], NULL);
    return failed ? NIXL_FAILED : 0;
}

void agent_deregister(Agent *agent) {
    for (void **list = agent->registered; list < agent->registered + 2; *list++ = NULL) {
        if (*list && agent->handle) agent->nixl->deregister_mem(agent->handle, *list, NULL);
        if (*list) agent->nixl->destroy_reg_dlist(*list);
    }
}

void agent_close(Agent *agent) {
    /* A forked child shares its parent's queue, and leaves it alone. */
    if (agent->nixl && agent->handle && agent->pid == getpid()) agent->nixl->destroy_agent(agent->handle);
    agent->handle = NULL;
    agent_deregister(agent);
}

int64_t request_room(int64_t pieces, int64_t bytes) { return pieces + bytes / MAX_PIECE_BYTES; }

void request_add(Request *request, Piece piece) {
    for (int64_t bytes; piece.bytes > 0; piece.address += bytes, piece.offset += bytes, piece.bytes -= bytes) {
        bytes = piece.bytes < MAX_PIECE_BYTES ? piece.bytes : MAX_PIECE_BYTES;
        Piece *last = request->count ? request->pieces + request->count - 1 : NULL;
        if (last && last->address + last->bytes == piece.address && last->offset + last->bytes == piece.offset &&
            last->bytes + bytes <= MERGED_BYTES)
            last->bytes += bytes;
        else
            request->pieces[request->count++] = (Piece){piece.address, piece.offset, bytes};
    }
}

static int move_by_hand(const Request *request) {
    for (const Piece *piece = request->pieces; piece < request->pieces + request->count; piece++)
        for (int64_t done = 0, moved; done < piece->bytes; done += moved) {
            void *address = (void *)(piece->address + done);
            moved = request->write ? pwrite(request->fd, address, piece->bytes - done, piece->offset + done)
                                   : pread(request->fd, address, piece->bytes - done, piece->offset + done);
            if (moved <= 0) return moved ? errno : NIXL_FAILED;
        }
    return 0;
}

int request_post(Agent *agent, Request *request) {
    const Nixl *nixl = agent->nixl;
    request->handle = NULL;
    if (!nixl || !request->count) return move_by_hand(request) ? NIXL_FAILED : 0;
    void *memory = NULL, *file = NULL;
    int failed = nixl->create_xfer_dlist(MEMORY_KIND, &memory) || nixl->create_xfer_dlist(FILE_KIND, &file);
    for (const Piece *piece = request->pieces; !failed && piece < request->pieces + request->count; piece++)
        failed = nixl->xfer_dlist_add_desc(memory, piece->address, piece->bytes, 0) ||
                 nixl->xfer_dlist_add_desc(file, piece->offset, piece->bytes, request->fd);
    failed = failed ||
             nixl->create_xfer_req(agent->handle, request->write, memory, file, agent->name, &request->handle, NULL) ||
             nixl->post_xfer_req(agent->handle, request->handle, NULL) < 0;
    if (memory) nixl->destroy_xfer_dlist(memory);
    if (file) nixl->destroy_xfer_dlist(file);
    return failed ? NIXL_FAILED : 0;
}

int request_poll(Agent *agent, Request *request) {
    const Nixl *nixl = agent->nixl;
    if (!request->handle) return 0;
    int status = nixl->get_xfer_status(agent->handle, request->handle);
    if (status > 0) status = nixl->get_xfer_status(agent->handle, request->handle); /* It tells of the last poll. */
    if (status) return status > 0 ? 1 : NIXL_FAILED;
    nixl->release_xfer_req(agent->handle, request->handle);
    nixl->destroy_xfer_req(request->handle);
    request->handle = NULL;
    return 0;
}

int request_run(Agent *agent, Request *request) {
    const int64_t start = now_ns();
    int status = request_post(agent, request);
    if (!status)
        while ((status = request_poll(agent, request)) > 0) pause_polling(start, 0);
    return status;
}

int request_error(const Request *request) {
    const int error = move_by_hand(request);
    return error ? error : NIXL_FAILED;
}

int check_file(int fd, int64_t bytes) {
    struct stat status;
    if (fstat(fd, &status)) return errno;
    return status.st_nlink && status.st_size >= bytes ? 0 : FILE_CUT;
}

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

void pause_polling(int64_t since_ns, int64_t least_ns) {
    int64_t ns = (now_ns() - since_ns) / PAUSE_SHARE;
    ns = least_ns + (ns < POLL_NS ? POLL_NS : ns > MAX_PAUSE_NS ? MAX_PAUSE_NS : ns);
    /* Linux would add 50 µs, for which a fast disk stands idle. */
    const int slack = prctl(PR_GET_TIMERSLACK);
    prctl(PR_SET_TIMERSLACK, 1000ul);
    nanosleep(&(struct timespec){.tv_nsec = ns}, NULL);
    prctl(PR_SET_TIMERSLACK, (unsigned long)slack);
}
