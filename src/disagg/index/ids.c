/* Reads lists of token ids without making a Python object of each, which would be most of an indexer's work.
 *
 * Measured on two cores with scripts/compare_dynamo.py's load, against msgspec and array.array, which tokens.py uses
 * when this is not compiled: /query takes 8 ms rather than 20 for 128k tokens, and a million blocks take 8 to 10 s of
 * CPU to ingest rather than 16. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Each writes at most one id for each byte that it reads, and returns how many, or -1. */
typedef Py_ssize_t (*reader_t)(const uint8_t *at, const uint8_t *end, uint32_t *ids);

static const uint8_t *past_spaces(const uint8_t *at, const uint8_t *end) {
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    return at;
}

static Py_ssize_t read_json(const uint8_t *at, const uint8_t *end, uint32_t *ids) {
    Py_ssize_t count = 0;
    for (uint8_t separator = '['; at < end && *at == separator; separator = ',') {
        const uint8_t *first = at = past_spaces(at + 1, end);
        uint64_t id = 0;
        while (at < end && (uint8_t)(*at - '0') < 10) id = 10 * id + (*at++ - '0');
        if (at == first || at - first > 10 || id > UINT32_MAX) return -1;
        ids[count++] = id;
        at = past_spaces(at, end);
    }
    return count && end - at == 1 && *at == ']' ? count : -1;
}

static Py_ssize_t read_msgpack(const uint8_t *at, const uint8_t *end, uint32_t *ids) {
    Py_ssize_t count = 0, header = at == end ? 0 : *at >> 4 == 9 ? 1 : *at == 0xdc ? 3 : *at == 0xdd ? 5 : 0;
    if (!header || header > end - at) return -1;
    /* Widths vary at random, so this does not branch on them. */
    static const uint8_t SIZES[256] = {[0 ... 0x7f] = 1, [0xcc] = 2, [0xcd] = 3, [0xce] = 5};
    for (at += header; at < end; count++) {
        Py_ssize_t size = SIZES[*at];
        uint64_t word = 0;
        if (!size || size > end - at) return -1;
        end - at >= 8 ? memcpy(&word, at, 8) : memcpy(&word, at, size);
        ids[count] = __builtin_bswap64(word) << 8 * (size > 1) >> (64 - 8 * (size - (size > 1)));
        at += size;
    }
    return count;
}

static PyObject *read_with(reader_t reader, PyObject *raw) {
    Py_buffer text;
    if (PyObject_GetBuffer(raw, &text, PyBUF_SIMPLE)) return NULL;
    uint32_t *ids = malloc(sizeof *ids * (text.len + 1));
    Py_ssize_t count = ids ? reader(text.buf, (const uint8_t *)text.buf + text.len, ids) : -1;
    PyObject *result = count < 0 ? Py_NewRef(Py_None) : PyBytes_FromStringAndSize((char *)ids, sizeof *ids * count);
    free(ids);
    PyBuffer_Release(&text);
    return result;
}

static PyObject *from_json(__attribute__((unused)) PyObject *module, PyObject *raw) { return read_with(read_json, raw); }

static PyObject *from_msgpack(__attribute__((unused)) PyObject *module, PyObject *raw) {
    return read_with(read_msgpack, raw);
}

static PyMethodDef functions[] = {{"from_json", from_json, METH_O, NULL}, {"from_msgpack", from_msgpack, METH_O, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_ids", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__ids(void) { return PyModule_Create(&definition); }
