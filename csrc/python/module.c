/* pyinfer._engine. pyinfer/_engine.pyi documents its functions. */
#define IMPORTS_NUMPY
#include "bridge.h"

static bool poll_python(void *user, double done) {
    py_call *call = user;
    PyEval_RestoreThread(call->thread);
    if (PyErr_CheckSignals() == 0 && call->progress) Py_XDECREF(PyObject_CallFunction(call->progress, "d", done));
    bool keep_going = !PyErr_Occurred();
    call->thread = PyEval_SaveThread();
    return keep_going;
}

pi_call *py_call_begin(py_call *call, PyObject *progress) {
    *call = (py_call){.call = {.poll = poll_python, .user = call}, .progress = progress == Py_None ? NULL : progress};
    call->thread = PyEval_SaveThread();
    return &call->call;
}

bool py_call_end(py_call *call) {
    PyEval_RestoreThread(call->thread);
    if (call->call.status != PI_OK) py_raise(&call->call);
    return call->call.status == PI_OK;
}

PyObject *py_raise(const pi_call *call) {
    static const char *const names[] = {[PI_BAD_INPUT] = "InputError",      [PI_BAD_MODEL] = "ModelError",
                                        [PI_DEVICE_FAILED] = "DeviceError", [PI_KERNEL_FAILED] = "KernelError",
                                        [PI_NOT_FINITE] = "NumericalError", [PI_CONTEXT_FULL] = "ContextOverflowError"};
    if (call->status == PI_INTERRUPTED) return NULL; /* the interrupting exception is already set */
    PyObject *errors = PyImport_ImportModule("pyinfer.errors");
    PyObject *type = errors ? PyObject_GetAttrString(errors, names[call->status]) : NULL;
    if (type) PyErr_Format(type, "%s", call->message);
    Py_XDECREF(type);
    Py_XDECREF(errors);
    return NULL;
}

static void log_to_python(const char *name, int level, const char *message) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *pending = PyErr_GetRaisedException();
    PyObject *logging = PyImport_ImportModule("logging");
    PyObject *logger = logging ? PyObject_CallMethod(logging, "getLogger", "s", name) : NULL;
    if (logger) Py_XDECREF(PyObject_CallMethod(logger, "log", "iss", level, "%s", message));
    Py_XDECREF(logger);
    Py_XDECREF(logging);
    PyErr_SetRaisedException(pending);
    PyGILState_Release(state);
}

void *py_array_data(PyObject *object, int type, int rank) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_Check(object) && PyArray_TYPE(array) == type && PyArray_NDIM(array) == rank &&
        PyArray_ISCARRAY_RO(array))
        return PyArray_DATA(array);
    PyErr_SetString(PyExc_TypeError, "the engine needs a contiguous array of another type or rank");
    return NULL;
}

void py_append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item))) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static double repacked_bits(int family) {
    if (family & PI_FLOAT) return family & PI_BITS;
    return (family & PI_BITS) + 8.0 * PI_INNER_BYTES(family) / PI_GROUP +
           8.0 * PI_OUTER_BYTES(family) / (family & PI_NESTED ? PI_NESTED_BLOCK : PI_GROUP);
}

static PyObject *formats(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(0);
    for (const pi_format *format = pi_formats; list && format < pi_formats + pi_format_count; format++)
        py_append(&list,
                  Py_BuildValue("sIiiNd", format->name, format->gguf_type, format->block_weights, format->block_bytes,
                                PyBool_FromLong(format->pack || !format->unpack), repacked_bits(format->family)));
    return list;
}

static PyMethodDef functions[] = {
    {"read_gguf", py_read_gguf, METH_O, NULL},
    {"quantize", py_quantize, METH_VARARGS, NULL},
    {"dequantize", py_dequantize, METH_VARARGS, NULL},
    {"unpack", py_unpack, METH_VARARGS, NULL},
    {"set_grid", py_set_grid, METH_VARARGS, NULL},
    {"vocabulary_of", py_vocabulary_of, METH_VARARGS, NULL},
    {"encode", py_encode, METH_VARARGS, NULL},
    {"formats", formats, METH_NOARGS, NULL},
    {"cpu_tiers", py_cpu_tiers, METH_NOARGS, NULL},
    {"vulkan_devices", py_vulkan_devices, METH_O, NULL},
    {"vulkan_fast_shaders", py_vulkan_fast_shaders, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pyinfer._engine", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__engine(void) {
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    pi_log = log_to_python;
    PyObject *module = PyModule_Create(&definition);
    if (module && (!py_add_engine_types(module) || PyModule_AddFunctions(module, py_qnn_functions))) Py_CLEAR(module);
    return module;
}
