/* Presents a GGUF file as Python values. Tensors are views of the mapping, which lives as long as any of them. */
#include "bridge.h"

#include <gguf.h>

static const char capsule_name[] = "pyinfer.mapped_file";

static const int numpy_types[PI_GGUF_TYPE_COUNT] = {
    [PI_GGUF_U8] = NPY_UINT8,   [PI_GGUF_I8] = NPY_INT8,   [PI_GGUF_U16] = NPY_UINT16,  [PI_GGUF_I16] = NPY_INT16,
    [PI_GGUF_U32] = NPY_UINT32, [PI_GGUF_I32] = NPY_INT32, [PI_GGUF_F32] = NPY_FLOAT32, [PI_GGUF_BOOL] = NPY_BOOL,
    [PI_GGUF_U64] = NPY_UINT64, [PI_GGUF_I64] = NPY_INT64, [PI_GGUF_F64] = NPY_FLOAT64,
};

bool py_is_in_file(PyObject *array) {
    while (array && PyArray_Check(array)) array = PyArray_BASE((PyArrayObject *)array);
    return array && PyCapsule_IsValid(array, capsule_name);
}

static PyObject *text_of(pi_string string) {
    return PyUnicode_DecodeUTF8(string.text, (Py_ssize_t)string.size, "replace");
}

static PyObject *strings_of(const pi_gguf_entry *entry) {
    const uint8_t *next = entry->data;
    if (!entry->is_array) return text_of(pi_gguf_next_string(&next));
    PyObject *list = PyList_New((Py_ssize_t)entry->count);
    for (size_t i = 0; list && i < entry->count; i++) {
        PyObject *text = text_of(pi_gguf_next_string(&next));
        if (!text || PyList_SetItem(list, (Py_ssize_t)i, text)) Py_CLEAR(list);
    }
    return list;
}

static PyObject *value_of(const pi_gguf_entry *entry) {
    if (entry->type == PI_GGUF_STRING) return strings_of(entry);
    npy_intp count = (npy_intp)entry->count;
    PyObject *array = PyArray_SimpleNew(1, &count, numpy_types[entry->type]);
    if (!array) return NULL;
    memcpy(PyArray_DATA((PyArrayObject *)array), entry->data, (size_t)PyArray_NBYTES((PyArrayObject *)array));
    if (entry->is_array) return array;
    PyObject *number = PySequence_GetItem(array, 0);
    Py_DECREF(array);
    return number;
}

static PyObject *describe_entry(const pi_gguf *gguf, size_t i, PyObject *owner) {
    PyObject *key = text_of(gguf->entries[i].key);
    return key ? Py_BuildValue("NN", key, value_of(&gguf->entries[i])) : NULL;
}

/* uint8, shaped like the tensor, with each row's bytes along the last axis. None for an unknown type. */
static PyObject *blocks_of(const pi_gguf *gguf, const pi_gguf_tensor *tensor, PyObject *owner) {
    if (!tensor->format) Py_RETURN_NONE;
    npy_intp shape[PI_GGUF_MAX_DIMS];
    for (int i = 0; i < tensor->dim_count; i++) shape[tensor->dim_count - 1 - i] = (npy_intp)tensor->dims[i];
    shape[tensor->dim_count - 1] =
        (npy_intp)tensor->dims[0] / tensor->format->block_weights * tensor->format->block_bytes;
    PyObject *array = PyArray_New(&PyArray_Type, tensor->dim_count, shape, NPY_UINT8, NULL,
                                  gguf->file.data + tensor->offset, 0, NPY_ARRAY_CARRAY_RO, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(owner))) Py_CLEAR(array);
    return array;
}

static PyObject *describe_tensor(const pi_gguf *gguf, size_t i, PyObject *owner) {
    const pi_gguf_tensor *tensor = &gguf->tensors[i];
    PyObject *name = text_of(tensor->name);
    return name ? Py_BuildValue("NIN", name, tensor->type, blocks_of(gguf, tensor, owner)) : NULL;
}

static PyObject *list_of(PyObject *(*describe)(const pi_gguf *, size_t, PyObject *), size_t count, const pi_gguf *gguf,
                         PyObject *owner) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = describe(gguf, i, owner);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item)) Py_CLEAR(list);
    }
    return list;
}

static void close_file(pi_gguf *gguf) {
    pi_gguf_close(gguf);
    free(gguf);
}

static void release_capsule(PyObject *capsule) { close_file(PyCapsule_GetPointer(capsule, capsule_name)); }

PyObject *py_read_gguf(PyObject *module, PyObject *path) {
    char *bytes;
    if (PyBytes_AsStringAndSize(path, &bytes, NULL)) return NULL;
    pi_gguf *gguf = malloc(sizeof *gguf);
    if (!gguf) return PyErr_NoMemory();
    py_call call;
    pi_gguf_open(bytes, gguf, py_call_begin(&call, NULL));
    PyObject *owner = py_call_end(&call) ? PyCapsule_New(gguf, capsule_name, release_capsule) : NULL;
    if (!owner) {
        close_file(gguf);
        return NULL;
    }
    PyObject *entries = list_of(describe_entry, gguf->entry_count, gguf, owner);
    PyObject *result =
        entries ? Py_BuildValue("NN", entries, list_of(describe_tensor, gguf->tensor_count, gguf, owner)) : NULL;
    Py_DECREF(owner);
    return result;
}
