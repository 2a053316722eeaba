/* NIXL's descriptors for runs that repeat for each pair of blocks. numpy would give up the GIL at every step of this. */

typedef struct {
    const int64_t *starts, *steps, *ids, *cuts; /* `cuts` are sorted. No descriptor may cross one. */
    Py_ssize_t start_bytes, step_bytes, id_bytes, cut_bytes;
    long long number;
    int64_t low, high, next; /* The cuts around the last address, and where the last descriptor ends. */
    int64_t *rows;           /* Address, size and number. */
} DescribedEnd;

static inline int64_t before_cut(DescribedEnd *end, int64_t at) {
    if (at < end->low || at >= end->high) {
        const int64_t count = end->cut_bytes / sizeof(int64_t);
        int64_t first = 0, last = count;
        while (first < last) {
            const int64_t middle = (first + last) / 2;
            if (end->cuts[middle] <= at) first = middle + 1;
            else last = middle;
        }
        end->low = first ? end->cuts[first - 1] : 0, end->high = first < count ? end->cuts[first] : INT64_MAX;
    }
    return end->high - at;
}

/* Returns how many there are, of which only `room` are written. Those that touch at both ends are joined. */
static int64_t describe(DescribedEnd src, DescribedEnd dst, const int64_t *sizes, int64_t room) {
    const int64_t runs = src.start_bytes / sizeof(int64_t), pairs = src.id_bytes / sizeof(int64_t);
    int64_t count = 0;
    for (int64_t run = 0; run < runs; run++) {
        for (int64_t pair = 0; pair < pairs; pair++) {
            int64_t from = src.starts[run] + src.ids[pair] * src.steps[run];
            int64_t to = dst.starts[run] + dst.ids[pair] * dst.steps[run];
            for (int64_t left = sizes[run], size; left > 0; left -= size, from += size, to += size) {
                const int64_t there = before_cut(&src, from), here = before_cut(&dst, to);
                size = left < there ? left : there, size = size < here ? size : here;
                const int joins = count && from == src.next && to == dst.next && from != src.low && to != dst.low;
                count += !joins, src.next = from + size, dst.next = to + size;
                if (count > room) continue;
                int64_t *one = src.rows + 3 * (count - 1), *other = dst.rows + 3 * (count - 1);
                if (!joins) one[0] = from, one[2] = src.number, other[0] = to, other[2] = dst.number;
                one[1] = other[1] = joins ? one[1] + size : size;
            }
        }
    }
    return count;
}

#define END_FIELDS(end)                                                                                               \
    &end.starts, &end.start_bytes, &end.steps, &end.step_bytes, &end.ids, &end.id_bytes, &end.cuts, &end.cut_bytes, \
        &end.number

static PyObject *descriptors(PyObject *module, PyObject *args) {
    DescribedEnd src = {0}, dst = {0};
    const int64_t *sizes;
    Py_ssize_t bytes;
    PyObject *rows;
    if (!PyArg_ParseTuple(args, "Yy#(y#y#y#y#L)(y#y#y#y#L)", &rows, &sizes, &bytes, END_FIELDS(src), END_FIELDS(dst)))
        return NULL;
    if (src.start_bytes != bytes || src.step_bytes != bytes || dst.start_bytes != bytes || dst.step_bytes != bytes ||
        src.id_bytes != dst.id_bytes)
        return PyErr_Format(PyExc_ValueError, "malformed runs");
    const int64_t room = PyByteArray_Size(rows) / (2 * 3 * sizeof(int64_t));
    src.rows = (int64_t *)PyByteArray_AsString(rows), dst.rows = src.rows + 3 * room;
    return PyLong_FromLongLong(describe(src, dst, sizes, room));
}
