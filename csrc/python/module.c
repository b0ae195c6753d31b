/* pyinfer._engine. pyinfer/_engine.pyi documents its functions. */
#define IMPORTS_NUMPY
#include "bridge.h"

#include "cpu/cpu.h"
#include "vulkan/vulkan.h"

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
    static const char *const names[] = {[PI_BAD_INPUT] = "InputError",
                                        [PI_BAD_MODEL] = "ModelError",
                                        [PI_DEVICE_FAILED] = "DeviceError",
                                        [PI_NOT_FINITE] = "NumericalError",
                                        [PI_CONTEXT_FULL] = "ContextOverflowError"};
    if (call->status == PI_INTERRUPTED) return NULL; /* the interrupting exception is already set */
    PyObject *errors = PyImport_ImportModule("pyinfer.errors");
    PyObject *type = errors ? PyObject_GetAttrString(errors, names[call->status]) : NULL;
    if (type) PyErr_Format(type, "%s", call->message);
    Py_XDECREF(type);
    Py_XDECREF(errors);
    return NULL;
}

static void log_to_python(bool is_error, const char *message) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *logging = PyImport_ImportModule("logging");
    PyObject *logger = logging ? PyObject_CallMethod(logging, "getLogger", "s", "pyinfer.vulkan") : NULL;
    if (logger) Py_XDECREF(PyObject_CallMethod(logger, is_error ? "error" : "warning", "ss", "%s", message));
    Py_XDECREF(logger);
    Py_XDECREF(logging);
    PyErr_Restore(type, value, traceback);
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

bool py_read_tensor(PyObject *description, pi_tensor *tensor) {
    const char *name;
    PyObject *blocks;
    if (!PyArg_ParseTuple(description, "sO", &name, &blocks)) return false;
    const pi_format *format = pi_format_by_name(name);
    const uint8_t *data = py_array_data(blocks, NPY_UINT8, 2);
    if (!data) return false;
    npy_intp rows = PyArray_DIM((PyArrayObject *)blocks, 0), bytes = PyArray_DIM((PyArrayObject *)blocks, 1);
    pi_call call = {0};
    if (!format)
        pi_fail(&call, PI_BAD_INPUT, "unknown weight type '%s'", name);
    else if (bytes == 0 || bytes % format->block_bytes)
        pi_fail(&call, PI_BAD_INPUT, "a row of %zd bytes is not whole %s blocks of %d", bytes, name,
                format->block_bytes);
    else if (rows > PI_MAX_WIDTH || bytes / format->block_bytes * format->block_weights > PI_MAX_WIDTH)
        pi_fail(&call, PI_BAD_MODEL, "a matrix may have at most %d rows and columns", PI_MAX_WIDTH);
    else
        *tensor = (pi_tensor){format, data, (int)rows, (int)(bytes / format->block_bytes) * format->block_weights,
                              py_is_in_file(blocks)};
    if (call.status != PI_OK) py_raise(&call);
    return call.status == PI_OK;
}

static PyObject *dequantize(PyObject *module, PyObject *arguments) {
    pi_tensor tensor;
    if (!py_read_tensor(arguments, &tensor)) return NULL;
    PyObject *result = PyArray_SimpleNew(2, ((npy_intp[]){tensor.rows, tensor.columns}), NPY_FLOAT32);
    if (!result) return NULL;
    float *out = PyArray_DATA((PyArrayObject *)result);
    py_call call;
    py_call_begin(&call, NULL);
    for (int row = 0; row < tensor.rows && pi_keep_going(&call.call, 0); row++)
        pi_dequantize_row(&tensor, row, out + (size_t)row * tensor.columns);
    if (!py_call_end(&call)) Py_CLEAR(result);
    return result;
}

/* Takes over `item`. Drops the list if either is missing. */
static void append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item))) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *formats(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(0);
    for (const pi_format *format = pi_formats; list && format < pi_formats + pi_format_count; format++)
        append(&list,
               Py_BuildValue("sIii", format->name, format->gguf_type, format->block_weights, format->block_bytes));
    return list;
}

static PyObject *cpu_tiers(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && pi_cpu_tier_name(i); i++) append(&list, PyUnicode_FromString(pi_cpu_tier_name(i)));
    return list;
}

static PyObject *vulkan_devices(PyObject *module, PyObject *validate) {
    pi_vulkan_description devices[PI_VULKAN_MAX_DEVICES];
    py_call call;
    bool validating = validate == Py_True;
    int count = pi_vulkan_describe(validating, devices, py_call_begin(&call, NULL));
    PyObject *list = py_call_end(&call) ? PyList_New(0) : NULL;
    for (const pi_vulkan_description *device = devices; list && device < devices + count; device++)
        append(&list, Py_BuildValue("ssziK", device->name, device->kind, device->lacking, device->tier,
                                    (unsigned long long)device->memory));
    return list;
}

static PyMethodDef functions[] = {
    {"read_gguf", py_read_gguf, METH_O, NULL},        {"dequantize", dequantize, METH_VARARGS, NULL},
    {"formats", formats, METH_NOARGS, NULL},          {"cpu_tiers", cpu_tiers, METH_NOARGS, NULL},
    {"vulkan_devices", vulkan_devices, METH_O, NULL}, {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pyinfer._engine", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__engine(void) {
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    pi_log = log_to_python;
    PyObject *module = PyModule_Create(&definition);
    if (module && !py_add_engine_types(module)) Py_CLEAR(module);
    return module;
}
