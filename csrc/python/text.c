/* Vocabularies, as capsules that no call changes. */
#include "bridge.h"

#include "text/encoding.h"

static const char capsule_name[] = "pyinfer.vocabulary";

typedef struct {
    pi_vocabulary base;
    PyObject *borrowed;
    char bytes[256];
} py_vocabulary;

static void free_vocabulary(py_vocabulary *self) {
    pi_map_free(&self->base.pieces);
    pi_map_free(&self->base.merges);
    Py_DECREF(self->borrowed);
    free(self);
}

static void release_capsule(PyObject *capsule) { free_vocabulary(PyCapsule_GetPointer(capsule, capsule_name)); }

static bool text_at(PyObject *list, Py_ssize_t index, pi_text *text) {
    PyObject *item = PyList_GetItem(list, index);
    Py_ssize_t size = 0;
    text->bytes = item ? PyUnicode_AsUTF8AndSize(item, &size) : NULL;
    text->size = (int)PI_MIN(size, PI_MOST_TEXT_BYTES);
    return text->bytes != NULL;
}

/* Maps the strings at those places of the list to their places. Of equal ones, the first that is named counts. */
static bool fill(pi_map *map, PyObject *list, PyObject *places) {
    const int32_t *items = py_array_data(places, NPY_INT32, 1);
    pi_call call = {0};
    for (npy_intp i = 0; items && i < PyArray_SIZE((PyArrayObject *)places); i++) {
        pi_text text;
        if (!text_at(list, items[i], &text)) return false;
        if (pi_map_add(map, text, items[i], &call) < 0) return py_raise(&call);
    }
    return items != NULL;
}

/* A byte whose spelling is no piece is left out, as the publishers of byte-level vocabularies do. */
static bool read_spellings(py_vocabulary *self, PyObject *spellings) {
    pi_vocabulary *vocabulary = &self->base;
    char *bytes = self->bytes;
    for (int byte = 0; byte < 256; byte++) {
        pi_text *spelling = &vocabulary->spellings[byte];
        bytes[byte] = (char)byte;
        *spelling = byte == ' ' ? (pi_text){"\xE2\x96\x81", 3} : (pi_text){&bytes[byte], 1};
        if (spellings == Py_None) continue;
        if (!text_at(spellings, byte, spelling)) return false;
        if (spelling->size > PI_MOST_SPELLING || pi_map_get(&vocabulary->pieces, *spelling) < 0) spelling->size = 0;
    }
    return true;
}

static const void *items_of(PyObject *array, int type, Py_ssize_t count) {
    const void *items = py_array_data(array, type, 1);
    if (items && PyArray_SIZE((PyArrayObject *)array) == count) return items;
    PyErr_SetString(PyExc_TypeError, "the array has the wrong type or size");
    return NULL;
}

PyObject *py_vocabulary_of(PyObject *module, PyObject *arguments) {
    PyObject *pieces, *ids, *merges, *ranks, *scores, *spellings, *byte_ids;
    int unknown, whole_words;
    unsigned long long seed;
    if (!PyArg_ParseTuple(arguments, "O!OOOOOOipK", &PyList_Type, &pieces, &ids, &merges, &ranks, &scores, &spellings,
                          &byte_ids, &unknown, &whole_words, &seed))
        return NULL;
    py_vocabulary *self = malloc(sizeof *self);
    if (!self) return PyErr_NoMemory();
    *self = (py_vocabulary){{.pieces = {seed}, .merges = {seed}, .unknown = unknown, .whole_words = whole_words},
                            Py_NewRef(arguments)};
    pi_vocabulary *made = &self->base;
    made->byte_ids = items_of(byte_ids, NPY_INT32, 256);
    if (made->byte_ids && scores != Py_None) made->scores = items_of(scores, NPY_FLOAT32, PyList_Size(pieces));
    bool is_read = !PyErr_Occurred() && fill(&made->pieces, pieces, ids) && fill(&made->merges, merges, ranks) &&
                   read_spellings(self, spellings);
    PyObject *capsule = is_read ? PyCapsule_New(self, capsule_name, release_capsule) : NULL;
    if (!capsule) free_vocabulary(self);
    return capsule;
}

static bool cut_words(pi_encoding *encoding, PyObject *split) {
    PyObject *words = PyObject_CallFunction(split, "s#", encoding->chunks.count ? encoding->chunks.keys : "",
                                            (Py_ssize_t)encoding->chunks.key_bytes);
    pi_call call = {0};
    pi_text word;
    for (Py_ssize_t i = 0; words && i < PyList_Size(words) && text_at(words, i, &word); i++)
        if (word.size && !pi_append_numbers(&encoding->word_sizes, &word.size, 1, &call)) break;
    Py_XDECREF(words);
    if (call.status != PI_OK) py_raise(&call);
    return !PyErr_Occurred();
}

PyObject *py_encode(PyObject *module, PyObject *arguments) {
    PyObject *capsule, *flags[2], *split, *ids = NULL;
    const char *text;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "Oy#OOO", &capsule, &text, &size, &flags[0], &flags[1], &split)) return NULL;
    const pi_vocabulary *vocabulary = PyCapsule_GetPointer(capsule, capsule_name);
    const uint8_t *before = vocabulary ? items_of(flags[0], NPY_BOOL, 256) : NULL;
    const uint8_t *after = before ? items_of(flags[1], NPY_BOOL, 256) : NULL;
    if (!after) return NULL;
    pi_encoding encoding = {.chunks = {vocabulary->pieces.seed}};
    py_call call;
    py_call_begin(&call, NULL);
    if (size > PI_MOST_TEXT_BYTES)
        pi_fail(&call.call, PI_BAD_INPUT, "a text may have at most 1 GiB");
    else
        pi_cut_chunks(&encoding, (pi_text){text, (int)size}, before, after, &call.call);
    if (py_call_end(&call) && cut_words(&encoding, split)) {
        pi_encode_chunks(&encoding, vocabulary, py_call_begin(&call, NULL));
        if (py_call_end(&call))
            ids = PyBytes_FromStringAndSize((const char *)encoding.ids.items,
                                            encoding.ids.count * (Py_ssize_t)sizeof(int32_t));
    }
    pi_encoding_free(&encoding);
    return ids;
}
