/* The Python face of the data loop. _native.pyi documents it. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "channel.h"

#define CONTEXT "disagg.transport.context"
#define HUB "disagg.transport.hub"
#define CHANNEL "disagg.transport.channel"
#define UNUSED __attribute__((unused))

typedef unsigned long long u64;

static PyObject *raise_status(ucs_status_t status) {
    PyErr_SetString(PyExc_OSError, ucs_status_string(status));
    return NULL;
}

static void destroy_context(PyObject *capsule) { ucp_cleanup(PyCapsule_GetPointer(capsule, CONTEXT)); }

static void destroy_hub(PyObject *capsule) { hub_destroy(PyCapsule_GetPointer(capsule, HUB)); }

static void destroy_channel(PyObject *capsule) {
    channel_destroy(PyCapsule_GetPointer(capsule, CHANNEL));
    Py_DecRef(PyCapsule_GetContext(capsule)); /* the UCX context and the hub, which had to outlive it */
}

static int as_hub(PyObject *capsule, void *hub) { return (*(void **)hub = PyCapsule_GetPointer(capsule, HUB)) != NULL; }

static int as_channel(PyObject *capsule, void *channel) {
    return (*(void **)channel = PyCapsule_GetPointer(capsule, CHANNEL)) != NULL;
}

static PyObject *create_context(UNUSED PyObject *module, PyObject *args) {
    PyObject *settings, *key, *value;
    if (!PyArg_ParseTuple(args, "O!", &PyDict_Type, &settings)) return NULL;
    ucp_config_t *config;
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);
    if (status != UCS_OK) return raise_status(status);
    for (Py_ssize_t position = 0; PyDict_Next(settings, &position, &key, &value);) {
        const char *name = PyUnicode_AsUTF8AndSize(key, NULL), *text = PyUnicode_AsUTF8AndSize(value, NULL);
        if (!name || !text || ucp_config_modify(config, name, text) != UCS_OK) {
            ucp_config_release(config);
            return PyErr_Format(PyExc_ValueError, "UCX does not accept %S=%S.", key, value);
        }
    }
    ucp_params_t parameters = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                               .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
                               .mt_workers_shared = 1};
    ucp_context_h context;
    /* The oldest API that this uses, not that of the headers: it may be built against a newer UCX than it loads. */
    status = ucp_init_version(1, 19, &parameters, config, &context);
    ucp_config_release(config);
    return status == UCS_OK ? PyCapsule_New(context, CONTEXT, destroy_context) : raise_status(status);
}

static PyObject *create_hub(UNUSED PyObject *module, UNUSED PyObject *args) {
    hub_t *hub = hub_create();
    return hub ? PyCapsule_New(hub, HUB, destroy_hub) : PyErr_NoMemory();
}

static PyObject *create_channel(UNUSED PyObject *module, PyObject *args) {
    PyObject *owner;
    hub_t *hub;
    u64 number;
    int device;
    if (!PyArg_ParseTuple(args, "OO&Ki", &owner, as_hub, &hub, &number, &device)) return NULL;
    ucp_context_h context = PyCapsule_GetPointer(owner, CONTEXT);
    if (!context) return NULL;
    channel_t *channel;
    PyThreadState *thread = PyEval_SaveThread();
    ucs_status_t status = channel_create(context, hub, number, device, &channel);
    PyEval_RestoreThread(thread);
    if (status != UCS_OK) return raise_status(status);
    PyObject *capsule = PyCapsule_New(channel, CHANNEL, destroy_channel);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(args));
    else
        channel_destroy(channel);
    return capsule;
}

static PyObject *address(UNUSED PyObject *module, PyObject *capsule) {
    channel_t *channel;
    size_t length;
    if (!as_channel(capsule, &channel)) return NULL;
    const void *bytes = channel_address(channel, &length);
    return PyBytes_FromStringAndSize(bytes, length);
}

static PyObject *connect_channel(UNUSED PyObject *module, PyObject *args) {
    channel_t *channel;
    const char *peer;
    Py_ssize_t length;
    u64 link;
    double ping, stall;
    if (!PyArg_ParseTuple(args, "O&y#Kdd", as_channel, &channel, &peer, &length, &link, &ping, &stall)) return NULL;
    ucs_status_t status = length ? channel_connect(channel, peer, link, ping, stall) : UCS_ERR_INVALID_ADDR;
    if (status == UCS_ERR_EXCEEDS_LIMIT) return PyErr_Format(PyExc_RuntimeError, "can't start new thread");
    return status == UCS_OK ? Py_NewRef(Py_None) : raise_status(status);
}

/* `shape` is (runs, units, message_size, in_flight, checksum, staging, segments). With segments, a receive is pulled. */
static stream_t *parse_stream(PyObject *shape) {
    Py_buffer runs, units, segments;
    u64 message_size, in_flight;
    int summed, staging;
    if (!PyArg_ParseTuple(shape, "y*y*KKpiy*", &runs, &units, &message_size, &in_flight, &summed, &staging, &segments))
        return NULL;
    stream_t *stream = calloc(1, sizeof *stream);
    const char *problem = "out of memory";
    if (stream) problem = region_init(&stream->region, runs.buf, runs.len, units.buf, units.len);
    if (!problem && segments.len) {
        stream->pulled = true;
        stream->pull.segment_count = segments.len / sizeof(segment_t);
        if ((stream->pull.segments = malloc(segments.len)))
            memcpy(stream->pull.segments, segments.buf, segments.len);
        else
            problem = "out of memory";
    }
    PyBuffer_Release(&segments);
    PyBuffer_Release(&runs);
    PyBuffer_Release(&units);
    if (!problem) {
        stream->message_size = message_size;
        stream->in_flight = in_flight;
        stream->summed = summed;
        stream->staging = staging;
        if (!message_size || message_size % 8)
            problem = "the message size is not a positive multiple of 8";
        else if (!in_flight || in_flight > MAX_IN_FLIGHT)
            problem = "the number of messages in flight is out of range";
        else if (stream_message_count(stream) >> SEQUENCE_BITS)
            problem = "the handoff needs too many messages; raise the message size";
    }
    if (!problem) return stream;
    if (stream) stream_free(stream);
    PyErr_SetString(PyExc_ValueError, problem);
    return NULL;
}

static PyObject *submit(UNUSED PyObject *module, PyObject *args) {
    channel_t *channel;
    int kind;
    u64 id, value;
    const char *note = NULL;
    Py_ssize_t note_length = 0;
    PyObject *shape = NULL;
    if (!PyArg_ParseTuple(args, "O&iKK|y#O!", as_channel, &channel, &kind, &id, &value, &note, &note_length,
                          &PyTuple_Type, &shape))
        return NULL;
    if (kind < COMMAND_RECEIVE || kind > COMMAND_CLOSE || (kind <= COMMAND_SEND) != (shape != NULL))
        return PyErr_Format(PyExc_ValueError, "command %d is malformed", kind);
    if (note_length > MAX_NOTE)
        return PyErr_Format(PyExc_ValueError, "a note of %zd bytes is over the limit of %d", note_length, MAX_NOTE);

    parcel_t *command = parcel_new(kind, id, value, note, note_length);
    if (!command) return PyErr_NoMemory();
    if (shape) {
        if (!(command->stream = parse_stream(shape))) {
            parcel_free(command);
            return NULL;
        }
        command->stream->id = id;
        command->stream->receiving = kind == COMMAND_RECEIVE;
    }
    channel_submit(channel, command);
    return Py_NewRef(Py_None);
}

static PyObject *next_events(UNUSED PyObject *module, PyObject *args) {
    hub_t *hub;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&d", as_hub, &hub, &seconds)) return NULL;
    if (seconds > 0 && !hub_is_stirred(hub)) { /* getting the GIL back from a busy thread takes 5 ms */
        PyThreadState *thread = PyEval_SaveThread();
        hub_wait(hub, seconds);
        PyEval_RestoreThread(thread);
    }
    PyObject *rows = PyList_New(0);
    if (!rows) return NULL;
    queue_t events = hub_take_events(hub);
    for (parcel_t *event; rows && (event = queue_pop(&events)); parcel_free(event)) {
        PyObject *row = Py_BuildValue("KKKKKy#", (u64)event->header.link, (u64)event->header.kind, (u64)event->header.id,
                                      (u64)event->header.value, (u64)event->checksum, event->note,
                                      (Py_ssize_t)event->note_length);
        if (!row || PyList_Append(rows, row)) Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    queue_clear(&events);
    return rows;
}

static PyObject *wake(UNUSED PyObject *module, PyObject *capsule) {
    hub_t *hub;
    if (!as_hub(capsule, &hub)) return NULL;
    hub_wake(hub);
    return Py_NewRef(Py_None);
}

static PyObject *stale_frames(UNUSED PyObject *module, PyObject *capsule) {
    channel_t *channel;
    return as_channel(capsule, &channel) ? PyLong_FromUnsignedLongLong(channel_stale_frames(channel)) : NULL;
}

static PyObject *copy_region(UNUSED PyObject *module, PyObject *args) {
    Py_buffer runs, units;
    u64 unit, run, offset, buffer, length;
    int gather;
    if (!PyArg_ParseTuple(args, "y*y*(KKK)KKp", &runs, &units, &unit, &run, &offset, &buffer, &length, &gather))
        return NULL;
    region_t region = {.runs = runs.buf, .units = units.buf, .unit = unit, .run = run, .offset = offset};
    pieces_t pieces = {0};
    PyThreadState *thread = PyEval_SaveThread();
    bool listed = region_take(&region, length, &pieces);
    for (const ucp_dt_iov_t *piece = pieces.items; listed && piece < pieces.items + pieces.count; piece++) {
        memcpy(gather ? (void *)buffer : piece->buffer, gather ? piece->buffer : (void *)buffer, piece->length);
        buffer += piece->length;
    }
    free(pieces.items);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&runs);
    PyBuffer_Release(&units);
    return listed ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *checksum(UNUSED PyObject *module, PyObject *args) {
    u64 address, length, position;
    if (!PyArg_ParseTuple(args, "KKK", &address, &length, &position)) return NULL;
    checksum_t sum = {.position = position};
    PyThreadState *thread = PyEval_SaveThread();
    checksum_pieces(&sum, &(ucp_dt_iov_t){(void *)address, length}, 1);
    PyEval_RestoreThread(thread);
    return PyLong_FromUnsignedLongLong(checksum_finish(&sum));
}

static PyObject *copy_pieces(UNUSED PyObject *module, PyObject *args) {
    Py_buffer pieces;
    if (!PyArg_ParseTuple(args, "y*", &pieces)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    for (const uint64_t *row = pieces.buf; row + 3 <= (const uint64_t *)pieces.buf + pieces.len / 8; row += 3)
        memcpy((void *)row[0], (void *)row[1], row[2]);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&pieces);
    return Py_NewRef(Py_None);
}

static PyObject *describe(UNUSED PyObject *module, PyObject *capsule) {
    ucp_context_h context = PyCapsule_GetPointer(capsule, CONTEXT);
    if (!context) return NULL;
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    if (!stream) return PyErr_NoMemory();
    ucp_context_print_info(context, stream);
    fclose(stream);
    PyObject *result = PyUnicode_DecodeUTF8(text, length, "replace");
    free(text);
    return result;
}

static PyMethodDef functions[] = {
    {"create_context", create_context, METH_VARARGS, NULL},
    {"create_hub", create_hub, METH_NOARGS, NULL},
    {"create_channel", create_channel, METH_VARARGS, NULL},
    {"describe", describe, METH_O, NULL},
    {"address", address, METH_O, NULL},
    {"connect", connect_channel, METH_VARARGS, NULL},
    {"submit", submit, METH_VARARGS, NULL},
    {"next_events", next_events, METH_VARARGS, NULL},
    {"wake", wake, METH_O, NULL},
    {"stale_frames", stale_frames, METH_O, NULL},
    {"copy_region", copy_region, METH_VARARGS, NULL},
    {"checksum", checksum, METH_VARARGS, NULL},
    {"copy_pieces", copy_pieces, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
#define EXPORT(constant) PyModule_AddIntMacro(module, constant)
    if (module && (EXPORT(COMMAND_RECEIVE) || EXPORT(COMMAND_SEND) || EXPORT(COMMAND_TELL) || EXPORT(COMMAND_END) ||
                   EXPORT(COMMAND_CANCEL) || EXPORT(COMMAND_CLOSE) || EXPORT(EVENT_CONNECTED) || EXPORT(EVENT_OPENED) ||
                   EXPORT(EVENT_READ) || EXPORT(EVENT_FINISHED) || EXPORT(EVENT_CLOSED) || EXPORT(COMMAND_POST) ||
                   EXPORT(EVENT_PROGRESS) || EXPORT(EVENT_TOLD)))
        Py_CLEAR(module);
    return module;
}
