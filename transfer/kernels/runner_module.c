/* The Python face of the runner, of staging and of file I/O. _host.pyi describes it. Only calls that wait drop the GIL. */
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <string.h>

#include "runner.h"

enum { NEWS_AT_ONCE = 256 };

#define WITHOUT_GIL(statement)                      \
    do {                                            \
        PyThreadState *saved = PyEval_SaveThread(); \
        statement;                                  \
        PyEval_RestoreThread(saved);                \
    } while (0)

/* Each struct is in a capsule that is named after its type, and keeps the arguments that it points into alive. */
#define CONVERTER(Type)                                               \
    static int to_##Type(PyObject *capsule, void *out) {              \
        return !!(*(Type **)out = PyCapsule_GetPointer(capsule, #Type)); \
    }
CONVERTER(Staging) CONVERTER(Runner) CONVERTER(Copy) CONVERTER(Agent)

static void destroy(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    void *pointer = PyCapsule_GetPointer(capsule, name);
    if (!strcmp(name, "Agent")) agent_close(pointer);
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
    free(pointer);
}

static PyObject *wrap(void *pointer, const char *name, PyObject *kept) {
    PyObject *capsule = pointer ? PyCapsule_New(pointer, name, destroy) : PyErr_NoMemory();
    if (!capsule) return free(pointer), NULL;
    Py_INCREF(kept);
    PyCapsule_SetContext(capsule, kept);
    return capsule;
}

static PyObject *new_staging(PyObject *module, PyObject *args) {
    long long bytes;
    if (!PyArg_ParseTuple(args, "L", &bytes)) return NULL;
    Staging *staging = malloc(sizeof *staging);
    if (staging) staging_init(staging, bytes);
    return wrap(staging, "Staging", args);
}

static PyObject *take(PyObject *module, PyObject *args) {
    Staging *staging;
    long long bytes;
    PyObject *stop = NULL;
    if (!PyArg_ParseTuple(args, "O&L|Y", to_Staging, &staging, &bytes, &stop)) return NULL;
    int64_t start = staging_take(staging, bytes, NULL);
    const char *flag = stop ? PyByteArray_AsString(stop) : NULL;
    if (start == NO_ROOM && flag) WITHOUT_GIL(start = staging_take(staging, bytes, flag));
    return start == NO_MEMORY ? PyErr_NoMemory() : PyLong_FromLongLong(start);
}

static PyObject *give_back(PyObject *module, PyObject *args) {
    Staging *staging;
    long long start;
    if (!PyArg_ParseTuple(args, "O&L", to_Staging, &staging, &start)) return NULL;
    staging_give_back(staging, start);
    Py_RETURN_NONE;
}

static PyObject *usage(PyObject *module, PyObject *capsule) {
    Staging *staging;
    if (!to_Staging(capsule, &staging)) return NULL;
    pthread_mutex_lock(&staging->lock);
    const long long in_use = staging->in_use, peak = staging->peak;
    pthread_mutex_unlock(&staging->lock);
    return Py_BuildValue("LL", in_use, peak);
}

static PyObject *new_agent(PyObject *module, PyObject *args) {
    long long nixl;
    const char *name, *queue;
    if (!PyArg_ParseTuple(args, "Lss", &nixl, &name, &queue)) return NULL;
    Agent *agent = malloc(sizeof *agent);
    if (agent) agent_open(agent, (const Nixl *)nixl, name, queue);
    return wrap(agent, "Agent", args);
}

static PyObject *is_open(PyObject *module, PyObject *capsule) {
    Agent *agent;
    return to_Agent(capsule, &agent) ? PyBool_FromLong(!!agent->handle) : NULL;
}

static int move_pieces(Agent *agent, Request *request, const Piece *pieces, int64_t count) {
    int error = 0;
    for (int64_t next = 0; !error && next < count;) {
        for (request->count = 0; next < count && request->count + request_room(1, pieces[next].bytes) <= MAX_PIECES;)
            request_add(request, pieces[next++]);
        error = request_run(agent, request);
    }
    return error;
}

static PyObject *move(PyObject *module, PyObject *args) {
    Agent *agent;
    Request request = {0};
    long long address, bytes, file_bytes;
    const Piece *pieces;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O&LLiLy#p", to_Agent, &agent, &address, &bytes, &request.fd, &file_bytes, &pieces, &size,
                          &request.write))
        return NULL;
    if (!(request.pieces = malloc(MAX_PIECES * sizeof(Piece)))) return PyErr_NoMemory();
    PyThreadState *saved = PyEval_SaveThread();
    int error = check_file(request.fd, file_bytes);
    if (!error) error = agent_register(agent, address, bytes, request.fd, file_bytes);
    if (!error) error = move_pieces(agent, &request, pieces, size / sizeof(Piece));
    if (error == NIXL_FAILED) agent_close(agent), error = request_error(&request);
    agent_deregister(agent);
    PyEval_RestoreThread(saved);
    free(request.pieces);
    return PyLong_FromLong(error);
}

static PyObject *new_copy(PyObject *module, PyObject *args) {
    Copy made = {0};
    Call *call = &made.call;
    const char *options, *file = NULL;
    Py_ssize_t option_bytes, box_bytes, src_bytes, dst_bytes, file_bytes = sizeof made.file, tag_bytes = 0, unused;
    PyObject *bad, *stop;
    if (!PyArg_ParseTuple(args, "y#y#y#y#YY|y#y#y#y#", &options, &option_bytes, &call->boxes, &box_bytes, &call->src_ids,
                          &src_bytes, &call->dst_ids, &dst_bytes, &bad, &stop, &file, &file_bytes, &made.windows, &unused,
                          &made.salts, &unused, &made.tags, &tag_bytes))
        return NULL;
    call->num_pairs = src_bytes / sizeof(int64_t), call->num_boxes = box_bytes / sizeof(Box);
    if (option_bytes != sizeof made.options || file_bytes != sizeof made.file || src_bytes != dst_bytes ||
        PyByteArray_Size(bad) != call->num_pairs || PyByteArray_Size(stop) != 1 ||
        (tag_bytes && tag_bytes != 2 * src_bytes)) {
        PyErr_SetString(PyExc_ValueError, "malformed copy");
        return NULL;
    }
    memcpy(&made.options, options, option_bytes);
    if (file) memcpy(&made.file, file, file_bytes);
    if (!tag_bytes) made.tags = NULL;
    call->num_parts = made.options.num_parts, call->src_base = made.options.src_base, call->dst_base = made.options.dst_base;
    call->flags = made.options.flags, call->threads = made.options.threads, call->kernel = made.options.kernel;
    call->stop = PyByteArray_AsString(stop), made.bad = (uint8_t *)PyByteArray_AsString(bad);
    made.first_bad_layer = call->num_boxes;

    /* Whoever runs the copy clears the parts, so that the caller takes no page faults for them. */
    PyObject *parts = PyBytes_FromStringAndSize(NULL, call->flags & DIGEST ? 2 * src_bytes * call->num_parts : 0);
    PyObject *kept = parts ? Py_BuildValue("ON", args, parts) : NULL;
    if (!kept) return NULL;
    call->parts = (uint64_t *)PyBytes_AsString(parts);
    Copy *copy = malloc(sizeof made + (made.file.cell_bytes ? src_bytes : 0));
    if (copy) {
        memcpy(copy, &made, sizeof made);
        copy->cells = (int64_t *)(copy + 1);
        for (int64_t block = 0; made.file.cell_bytes && block < call->num_pairs; block++)
            copy->cells[block] = ((int64_t *)made.file.cells)[(made.file.write ? call->dst_ids : call->src_ids)[block]];
    }
    PyObject *capsule = wrap(copy, "Copy", kept), *both = capsule ? Py_BuildValue("NO", capsule, parts) : NULL;
    Py_DECREF(kept);
    return both;
}

static PyObject *run_slots(PyObject *module, PyObject *args) {
    Copy *copy;
    Agent *agent;
    long long buffer;
    int error;
    if (!PyArg_ParseTuple(args, "O&O&L", to_Copy, &copy, to_Agent, &agent, &buffer)) return NULL;
    WITHOUT_GIL(copy_clear(copy); error = slots_run(copy, agent, buffer));
    return PyLong_FromLong(error);
}

static PyObject *state(PyObject *module, PyObject *capsule) {
    Copy *copy;
    if (!to_Copy(capsule, &copy)) return NULL;
    if (copy->runner) pthread_mutex_lock(&copy->runner->lock);
    const int done = copy->state == DONE, error = copy->error, touching = copy->touching;
    const long long events = copy->events, layers = copy->layers_ready;
    if (copy->runner) pthread_mutex_unlock(&copy->runner->lock);
    return Py_BuildValue("LLiii", events, layers, done, error, touching);
}

static PyObject *wait_for(PyObject *module, PyObject *args) {
    Copy *copy;
    unsigned events;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&Id", to_Copy, &copy, &events, &seconds)) return NULL;
    if (copy->events == events) WITHOUT_GIL(copy_wait(copy, events, seconds));
    Py_RETURN_NONE;
}

static PyObject *ring(PyObject *module, PyObject *capsule) {
    Copy *copy;
    if (!to_Copy(capsule, &copy)) return NULL;
    copy_ring(copy);
    Py_RETURN_NONE;
}

static PyObject *stop(PyObject *module, PyObject *capsule) {
    Copy *copy;
    if (!to_Copy(capsule, &copy)) return NULL;
    runner_stop(copy);
    Py_RETURN_NONE;
}

static PyObject *new_runner(PyObject *module, PyObject *args) {
    Staging *staging;
    if (!PyArg_ParseTuple(args, "O&", to_Staging, &staging)) return NULL;
    Runner *runner = malloc(sizeof *runner);
    if (runner) runner_init(runner, staging);
    return wrap(runner, "Runner", args);
}

static PyObject *submit(PyObject *module, PyObject *args) {
    Runner *runner;
    Copy *copy;
    unsigned char queue;
    long long id, staging_address;
    if (!PyArg_ParseTuple(args, "O&O&bLL", to_Runner, &runner, to_Copy, &copy, &queue, &id, &staging_address)) return NULL;
    if (!runner->staging_address) runner->staging_address = staging_address;
    copy->id = id;
    runner_submit(runner, copy, queue % QUEUES);
    Py_RETURN_NONE;
}

static PyObject *serve(PyObject *module, PyObject *args) {
    Runner *runner;
    Agent *agent = NULL;
    unsigned char queue;
    int64_t id;
    if (!PyArg_ParseTuple(args, "O&b|O&", to_Runner, &runner, &queue, to_Agent, &agent)) return NULL;
    WITHOUT_GIL(id = runner_serve(runner, queue % QUEUES, agent));
    return PyLong_FromLongLong(id);
}

static PyObject *news(PyObject *module, PyObject *args) {
    Runner *runner;
    PyObject *into;
    int count;
    if (!PyArg_ParseTuple(args, "O&Y", to_Runner, &runner, &into)) return NULL;
    int64_t (*found)[2] = (void *)PyByteArray_AsString(into);
    const Py_ssize_t room = PyByteArray_Size(into) / sizeof *found;
    WITHOUT_GIL(count = runner_news(runner, found, room < NEWS_AT_ONCE ? room : NEWS_AT_ONCE));
    return PyLong_FromLong(count); /* A small number, which takes no memory: news must not be lost in a shortage. */
}

static PyObject *urge(PyObject *module, PyObject *args) {
    Runner *runner;
    int change;
    if (!PyArg_ParseTuple(args, "O&i", to_Runner, &runner, &change)) return NULL;
    runner->urgent += change;
    Py_RETURN_NONE;
}

static PyObject *give_way(PyObject *module, PyObject *capsule) {
    Runner *runner;
    if (!to_Runner(capsule, &runner)) return NULL;
    if (runner->urgent) WITHOUT_GIL(runner_give_way(runner));
    Py_RETURN_NONE;
}

static PyObject *close_runner(PyObject *module, PyObject *capsule) {
    Runner *runner;
    if (!to_Runner(capsule, &runner)) return NULL;
    runner_close(runner);
    Py_RETURN_NONE;
}

#define MANY(name) {#name, name, METH_VARARGS, NULL}
#define ONE(name) {#name, name, METH_O, NULL}
PyMethodDef runner_methods[] = {
    MANY(new_staging), MANY(take),      MANY(give_back), ONE(usage),     MANY(new_agent), ONE(is_open),      MANY(move),
    MANY(new_copy),    MANY(run_slots), ONE(state),      MANY(wait_for), ONE(ring),       ONE(stop),         MANY(new_runner),
    MANY(submit),      MANY(serve),     MANY(news),      MANY(urge),     ONE(give_way),   ONE(close_runner), {NULL},
};
