/* File reads and writes through NIXL's POSIX backend, by its C interface, so that they need no GIL. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* NIXL's functions, in the order of `_FUNCTIONS` in posix.py. All return 0, 1 for "in progress", or an error. */
typedef struct {
    int (*create_agent)(const char *name, void **agent);
    int (*destroy_agent)(void *agent);
    int (*create_params)(void **params);
    int (*params_add)(void *params, const char *key, const char *value);
    int (*destroy_params)(void *params);
    int (*create_backend)(void *agent, const char *plugin, void *params, void **backend);
    int (*destroy_backend)(void *backend);
    int (*create_reg_dlist)(int kind, void **list);
    int (*reg_dlist_add_desc)(void *list, uintptr_t start, size_t bytes, uint64_t owner, const void *meta, size_t size);
    int (*destroy_reg_dlist)(void *list);
    int (*register_mem)(void *agent, void *list, void *options);
    int (*deregister_mem)(void *agent, void *list, void *options);
    int (*create_xfer_dlist)(int kind, void **list);
    int (*xfer_dlist_add_desc)(void *list, uintptr_t start, size_t bytes, uint64_t owner);
    int (*destroy_xfer_dlist)(void *list);
    int (*create_xfer_req)(void *agent, int write, void *memory, void *file, const char *name, void **request, void *options);
    int (*post_xfer_req)(void *agent, void *request, void *options);
    int (*get_xfer_status)(void *agent, void *request);
    int (*release_xfer_req)(void *agent, void *request);
    int (*destroy_xfer_req)(void *request);
} Nixl;

enum {
    MAX_PIECES = 4096, /* In flight. An agent has a record for each, and after refusing more it refuses the next too. */
    /* Errors beside errno's. */
    NIXL_FAILED = -1,
    FILE_CUT = -2,
};

/* A NIXL agent, for one thread at a time. `handle` is NULL once it is closed, as it is after any failure.
 * Where `nixl` is NULL, a request is done with pread or pwrite as it is posted. */
typedef struct {
    const Nixl *nixl;
    void *handle, *registered[2];
    char name[64];
    pid_t pid;
} Agent;

typedef struct {
    int64_t address, offset, bytes;
} Piece;

typedef struct {
    int fd, write;
    Piece *pieces;
    int64_t count;
    void *handle;
} Request;

/* These return 0 or an error. `queue` is the backend's parameter that chooses its kind of queue. */
int agent_open(Agent *agent, const Nixl *nixl, const char *name, const char *queue);
int agent_register(Agent *agent, int64_t address, int64_t bytes, int fd, int64_t file_bytes);
int request_post(Agent *agent, Request *request);
/* Posts the request and waits for it. */
int request_run(Agent *agent, Request *request);
/* NIXL hides errno. Repeating a request by hand, once its agent is closed, gives it. */
int request_error(const Request *request);
/* FILE_CUT if the file was deleted or is shorter than this. */
int check_file(int fd, int64_t bytes);

/* 1 while it is in flight. NIXL's I/O advances only while it is polled. */
int request_poll(Agent *agent, Request *request);
/* Adds a piece, joined to the last where they touch at both ends. */
void request_add(Request *request, Piece piece);
/* The most pieces that `request_add` makes of so many, of so many bytes in all. */
int64_t request_room(int64_t pieces, int64_t bytes);

void agent_deregister(Agent *agent);
/* Waits for Linux AIO in flight. Releasing a request in flight corrupts the heap, so this is how one is given up. */
void agent_close(Agent *agent);

int64_t now_ns(void);
/* Sleeps between two polls, for at least `least_ns`, and for a small share of the time since `since_ns`. */
void pause_polling(int64_t since_ns, int64_t least_ns);
