// `read_lanes` of lane.py, in C. It parses nothing: it only recognises a read that equals, but for the text, an event
// that Python has decoded. Linux only; where it does not build, lane.py's own is used.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <sys/epoll.h>
#include <sys/socket.h>

enum { READ_SIZE = 1 << 16 };  // as in clock.py

static PyObject *AFTER, *APPEND, *BEFORE, *CHARACTERS, *CHUNK_US, *DECODE, *SENT_NS;

// The length of the text if `data` is one HTTP chunk of before + plain ASCII + after; else 0.
static Py_ssize_t match(const char *data, Py_ssize_t size, PyObject *before, PyObject *after) {
    Py_ssize_t at = 0, stated = 0;
    for (; at < size && at < 7 && Py_ISXDIGIT(data[at]); at++)
        stated = 16 * stated + (Py_ISDIGIT(data[at]) ? data[at] - '0' : Py_TOLOWER(data[at]) - 'a' + 10);
    Py_ssize_t start = at + PyBytes_GET_SIZE(before), stop = size - PyBytes_GET_SIZE(after);
    if (start == at || start >= stop || at + stated + 4 != size) return 0;
    if (memcmp(data + at, PyBytes_AS_STRING(before), start - at)) return 0;
    if (memcmp(data + stop, PyBytes_AS_STRING(after), size - stop)) return 0;
    for (at = start; at < stop; at++)
        if (data[at] < ' ' || data[at] > '~' || data[at] == '"' || data[at] == '\\') return 0;
    return stop - start;
}

// The characters of text in a read; 0 if it is no plain event; -1 with an exception.
static Py_ssize_t count_characters(PyObject *lane, const char *data, Py_ssize_t size) {
    PyObject *before = PyObject_GetAttr(lane, BEFORE), *after = before ? PyObject_GetAttr(lane, AFTER) : NULL;
    Py_ssize_t count = !after ? -1 : PyBytes_Check(before) && PyBytes_Check(after) ? match(data, size, before, after) : 0;
    Py_XDECREF(before);
    Py_XDECREF(after);
    if (count) return count;
    PyObject *read = PyBytes_FromStringAndSize(data, size);
    PyObject *decoded = read ? PyObject_CallMethodOneArg(lane, DECODE, read) : NULL;
    count = decoded ? PyLong_AsSsize_t(decoded) : -1;
    Py_XDECREF(read);
    Py_XDECREF(decoded);
    return count;
}

static long long number(PyObject *lane, PyObject *name) {
    PyObject *value = PyObject_GetAttr(lane, name);
    long long found = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return found;
}

// Returns -1 with an exception.
static int note_chunk(PyObject *lane, Py_ssize_t characters, long long at_ns) {
    long long so_far = number(lane, CHARACTERS), sent_ns = so_far < 0 ? -1 : number(lane, SENT_NS);
    if (PyErr_Occurred()) return -1;
    PyObject *total = PyLong_FromLongLong(so_far + characters), *at_us = PyLong_FromLongLong((at_ns - sent_ns) / 1000);
    PyObject *chunk_us = total && at_us ? PyObject_GetAttr(lane, CHUNK_US) : NULL;
    PyObject *appended = chunk_us ? PyObject_CallMethodOneArg(chunk_us, APPEND, at_us) : NULL;
    int status = appended ? PyObject_SetAttr(lane, CHARACTERS, total) : -1;
    Py_XDECREF(total);
    Py_XDECREF(at_us);
    Py_XDECREF(chunk_us);
    Py_XDECREF(appended);
    return status;
}

// The socket does not block, so the interpreter lock is kept. `wall_ns` is 0 for a read with no stamp.
static ssize_t receive(int fd, char *data, long long *wall_ns) {
    union { struct cmsghdr aligned; char bytes[CMSG_SPACE(sizeof(struct timespec))]; } control;
    struct msghdr message = {.msg_iov = &(struct iovec){data, READ_SIZE}, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t size = recvmsg(fd, &message, MSG_DONTWAIT);
    struct cmsghdr *header = size > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    struct { long seconds, nanoseconds; } stamp = {0, 0};  // as in clock.py
    if (header && header->cmsg_len == CMSG_LEN(sizeof stamp)) memcpy(&stamp, CMSG_DATA(header), sizeof stamp);
    *wall_ns = stamp.seconds * 1000000000LL + stamp.nanoseconds;
    return size;
}

static PyObject *read_lanes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *news, *lanes;
    long long offset, low, high;
    if (!PyArg_ParseTuple(arguments, "O!O!LLL", &PyList_Type, &news, &PyDict_Type, &lanes, &offset, &low, &high))
        return NULL;
    char data[READ_SIZE];
    PyObject *others = PyList_New(0);
    for (Py_ssize_t i = 0; others && i < PyList_GET_SIZE(news); i++) {
        PyObject *fd, *lane;
        int event;
        if (!PyArg_Parse(PyList_GET_ITEM(news, i), "(O!i)", &PyLong_Type, &fd, &event)) goto failed;
        ssize_t size = 0;
        long long wall_ns = 0;
        if (event == EPOLLIN && (lane = PyDict_GetItem(lanes, fd))) {
            size = receive(PyLong_AsLong(fd), data, &wall_ns);
            long long at_ns = wall_ns - offset;
            Py_ssize_t characters = wall_ns && low < at_ns && at_ns < high ? count_characters(lane, data, size) : 0;
            if (characters < 0 || (characters && note_chunk(lane, characters, at_ns) < 0)) goto failed;
            if (characters) continue;
        }
        PyObject *other = size > 0 ? Py_BuildValue("Oi(y#L)", fd, event, data, (Py_ssize_t)size, wall_ns)
                                   : Py_BuildValue("OiO", fd, event, Py_None);
        int status = other ? PyList_Append(others, other) : -1;
        Py_XDECREF(other);
        if (status < 0) goto failed;
    }
    return others;
failed:
    Py_DECREF(others);
    return NULL;
}

static PyMethodDef functions[] = {{"read_lanes", read_lanes, METH_VARARGS, NULL}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "lane_compiled", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit_lane_compiled(void) {
#define NAMED(variable, text) (variable = PyUnicode_InternFromString(text))
    int named = NAMED(AFTER, "after") && NAMED(APPEND, "append") && NAMED(BEFORE, "before") &&
                NAMED(CHARACTERS, "characters") && NAMED(CHUNK_US, "chunk_us") && NAMED(DECODE, "decode") &&
                NAMED(SENT_NS, "sent_ns");
    return named ? PyModule_Create(&module) : NULL;
}
