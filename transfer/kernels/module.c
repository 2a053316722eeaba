/* The Python face of the host kernel. Arrays cross as bytes: the stable ABI of Python 3.10 has no buffer protocol. */
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <string.h>

#include "copy.h"
#include "descriptors.h"
#include "keys.h"

static PyObject *run(PyObject *module, PyObject *args) {
    Call call = {0};
    Py_ssize_t box_bytes, src_bytes, dst_bytes, packing_bytes = 0;
    long long num_parts, src_base, dst_base;
    int release_gil;
    PyObject *stop;
    if (!PyArg_ParseTuple(args, "y#LLy#Ly#iiipY|y#", &call.boxes, &box_bytes, &num_parts, &src_base, &call.src_ids,
                          &src_bytes, &dst_base, &call.dst_ids, &dst_bytes, &call.flags, &call.threads, &call.kernel,
                          &release_gil, &stop, &call.packing, &packing_bytes))
        return NULL;
    if (box_bytes % sizeof(Box) || src_bytes != dst_bytes || num_parts < 0 || !copy_kernel_name(call.kernel) ||
        PyByteArray_Size(stop) != 1 || packing_bytes != (call.flags & (PACK | UNPACK) ? (int)sizeof(Packing) : 0)) {
        PyErr_SetString(PyExc_ValueError, "malformed kernel call");
        return NULL;
    }
    call.num_boxes = box_bytes / sizeof(Box);
    call.num_pairs = src_bytes / sizeof(int64_t);
    call.num_parts = num_parts, call.src_base = src_base, call.dst_base = dst_base;
    call.stop = PyByteArray_AsString(stop);

    Py_ssize_t size = call.flags & DIGEST ? call.num_pairs * num_parts * 2 * sizeof(uint64_t) : 0;
    /* The result is the digest parts, and then `notes_used`. */
    PyObject *parts = PyBytes_FromStringAndSize(NULL, size + (call.packing ? src_bytes : 0));
    if (!parts) return NULL;
    call.parts = memset(PyBytes_AsString(parts), 0, size);
    call.notes_used = (int64_t *)(PyBytes_AsString(parts) + size);

    PyThreadState *state = release_gil ? PyEval_SaveThread() : NULL;
    int error = copy_run(&call);
    if (state) PyEval_RestoreThread(state);
    if (!error) return parts;
    Py_DECREF(parts);
    if (error == ENOMEM) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *wire(PyObject *module, PyObject *args) {
    Call call = {0};
    Py_ssize_t box_bytes, id_bytes;
    long long num_parts, base, stream, room, used = -EINVAL;
    int release_gil;
    PyObject *stop, *notes;
    if (!PyArg_ParseTuple(args, "y#LLy#LLYiipY", &call.boxes, &box_bytes, &num_parts, &base, &call.src_ids, &id_bytes,
                          &stream, &room, &notes, &call.flags, &call.kernel, &release_gil, &stop))
        return NULL;
    if (num_parts < 0 || !copy_kernel_name(call.kernel) || PyByteArray_Size(stop) != 1)
        return PyErr_Format(PyExc_ValueError, "malformed kernel call");
    call.num_boxes = box_bytes / sizeof(Box), call.num_pairs = id_bytes / sizeof(int64_t), call.num_parts = num_parts;
    call.dst_ids = call.src_ids, call.src_base = call.dst_base = base, call.stop = PyByteArray_AsString(stop);

    const Py_ssize_t size = call.flags & DIGEST ? call.num_pairs * num_parts * 2 * sizeof(uint64_t) : 0;
    PyObject *parts = PyBytes_FromStringAndSize(NULL, size);
    if (!parts) return NULL;
    call.parts = memset(PyBytes_AsString(parts), 0, size);
    uint32_t *sizes = (uint32_t *)PyByteArray_AsString(notes);
    if (PyByteArray_Size(notes) == call.num_boxes * call.num_pairs * (Py_ssize_t)sizeof *sizes) {
        PyThreadState *state = release_gil ? PyEval_SaveThread() : NULL;
        used = wire_run(&call, (uint8_t *)stream, room, sizes);
        if (state) PyEval_RestoreThread(state);
    }
    return Py_BuildValue("NL", parts, used);
}

static PyObject *read_object(PyObject *module, PyObject *args) {
    Call call = {0};
    Py_ssize_t box_bytes, id_bytes, slots_bytes, tag_bytes, salt_bytes;
    long long num_parts, base;
    const ObjectSlots *slots;
    const uint64_t *tags, *salts;
    PyObject *stop, *bad;
    if (!PyArg_ParseTuple(args, "y#LLy#y#y#y#YiiY", &call.boxes, &box_bytes, &num_parts, &base, &call.dst_ids, &id_bytes,
                          &slots, &slots_bytes, &tags, &tag_bytes, &salts, &salt_bytes, &bad, &call.flags, &call.kernel,
                          &stop))
        return NULL;
    call.num_boxes = box_bytes / sizeof(Box), call.num_pairs = id_bytes / sizeof(int64_t), call.num_parts = num_parts;
    call.src_ids = call.dst_ids, call.dst_base = base, call.stop = PyByteArray_AsString(stop);
    if (!call.num_boxes || !(call.flags & DIGEST) || !copy_kernel_name(call.kernel) || PyByteArray_Size(stop) != 1 ||
        slots_bytes != sizeof *slots || tag_bytes != 2 * id_bytes || salt_bytes != 16 * num_parts ||
        PyByteArray_Size(bad) != call.num_pairs)
        return PyErr_Format(PyExc_ValueError, "malformed kernel call");
    PyObject *parts = PyBytes_FromStringAndSize(NULL, call.num_pairs * salt_bytes);
    if (!parts) return NULL;
    call.parts = memset(PyBytes_AsString(parts), 0, call.num_pairs * salt_bytes);
    char *marks = PyByteArray_AsString(bad);
    PyThreadState *state = PyEval_SaveThread();
    const int error = object_read(&call, slots, tags, salts, marks);
    PyEval_RestoreThread(state);
    return Py_BuildValue("Ni", parts, error);
}

static PyObject *chain(PyObject *module, PyObject *args) {
    const char *parent, *tag, *pages;
    Py_ssize_t parent_bytes, tag_bytes, nbytes, page_bytes;
    if (!PyArg_ParseTuple(args, "y#y#y#n", &parent, &parent_bytes, &tag, &tag_bytes, &pages, &nbytes, &page_bytes))
        return NULL;
    if (parent_bytes != KEY_BYTES || tag_bytes != KEY_BYTES - KEY_HASH_BYTES || page_bytes < 1 || nbytes % page_bytes)
        return PyErr_Format(PyExc_ValueError, "malformed kernel call");
    PyObject *keys = PyBytes_FromStringAndSize(NULL, nbytes / page_bytes * KEY_BYTES);
    if (!keys) return NULL;
    char *into = PyBytes_AsString(keys);
    /* Less takes a few milliseconds at most, and a busy thread would keep the GIL for longer. */
    PyThreadState *state = nbytes > 1 << 20 ? PyEval_SaveThread() : NULL;
    chain_keys(parent, tag, pages, page_bytes, nbytes / page_bytes, into);
    if (state) PyEval_RestoreThread(state);
    return keys;
}

static PyObject *kernels(PyObject *module, PyObject *unused) {
    int count = 0;
    while (copy_kernel_name(count)) count++;
    PyObject *names = PyTuple_New(count);
    for (int kernel = 0; names && kernel < count; kernel++) {
        PyObject *name = PyUnicode_FromString(copy_kernel_name(kernel));
        if (!name || PyTuple_SetItem(names, kernel, name)) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"chain", chain, METH_VARARGS, NULL},
    {"descriptors", descriptors, METH_VARARGS, NULL}, {"read_object", read_object, METH_VARARGS, NULL},
    {"run", run, METH_VARARGS, NULL}, {"wire", wire, METH_VARARGS, NULL}, {"kernels", kernels, METH_NOARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_host", NULL, -1, methods};

PyMODINIT_FUNC PyInit__host(void) {
    copy_init();
    extern PyMethodDef runner_methods[];
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddFunctions(module, runner_methods)) Py_CLEAR(module);
    return module;
}
