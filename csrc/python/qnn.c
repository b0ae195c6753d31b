/* QNN's calls, for pyinfer/qnn/library.py, which keeps the handles as integers and sees to their lifetimes. */
#include "bridge.h"

#include "qnn/qnn.h"

static int read_pointer(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static PyObject *give(py_call *call, void *handle) { return py_call_end(call) ? PyLong_FromVoidPtr(handle) : NULL; }

static PyObject *open_library(PyObject *module, PyObject *arguments) {
    const char *path;
    unsigned soc;
    if (!PyArg_ParseTuple(arguments, "yI", &path, &soc)) return NULL;
    pi_qnn *qnn = malloc(sizeof *qnn);
    if (!qnn) return PyErr_NoMemory();
    py_call call;
    pi_qnn_open(qnn, path, soc, py_call_begin(&call, NULL));
    if (py_call_end(&call)) return Py_BuildValue("Ns", PyLong_FromVoidPtr(qnn), qnn->build);
    free(qnn);
    return NULL;
}

static PyObject *context(PyObject *module, PyObject *arguments) {
    pi_qnn *qnn;
    const char *binary;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "O&z#", read_pointer, &qnn, &binary, &size)) return NULL;
    py_call call;
    return give(&call, pi_qnn_context(qnn, binary, (size_t)size, py_call_begin(&call, NULL)));
}

static PyObject *free_context(PyObject *module, PyObject *arguments) {
    pi_qnn *qnn;
    qnn_handle handle;
    if (!PyArg_ParseTuple(arguments, "O&O&", read_pointer, &qnn, read_pointer, &handle)) return NULL;
    py_call call;
    py_call_begin(&call, NULL);
    pi_qnn_free_context(qnn, handle);
    return give(&call, NULL);
}

static PyObject *binary(PyObject *module, PyObject *arguments) {
    pi_qnn *qnn;
    qnn_handle handle;
    if (!PyArg_ParseTuple(arguments, "O&O&", read_pointer, &qnn, read_pointer, &handle)) return NULL;
    py_call outer;
    pi_call *call = py_call_begin(&outer, NULL);
    uint64_t size = 0;
    void *data = QNN_TRY(qnn, call, PI_DEVICE_FAILED, "save a model", get_binary_size, handle, &size)
                     ? pi_alloc(size, 1, call)
                     : NULL;
    if (data) (void)QNN_TRY(qnn, call, PI_DEVICE_FAILED, "save a model", get_binary, handle, data, size, &size);
    PyObject *bytes = py_call_end(&outer) ? PyBytes_FromStringAndSize(data, (Py_ssize_t)size) : NULL;
    free(data);
    return bytes;
}

static PyObject *graph(PyObject *module, PyObject *arguments) {
    pi_qnn *qnn;
    qnn_handle handle, found = NULL;
    const char *name;
    int is_new;
    if (!PyArg_ParseTuple(arguments, "O&O&sp", read_pointer, &qnn, read_pointer, &handle, &name, &is_new)) return NULL;
    py_call outer;
    pi_call *call = py_call_begin(&outer, NULL);
    if (is_new) return give(&outer, pi_qnn_create_graph(qnn, handle, name, call));
    (void)QNN_TRY(qnn, call, PI_DEVICE_FAILED, "find a graph", find_graph, handle, name, &found);
    return give(&outer, found);
}

/* From a pyinfer.qnn.library.Tensor, which it borrows from. */
static bool read_tensor(PyObject *fields, qnn_tensor *tensor) {
    *tensor = (qnn_tensor){.version = 1, .quantization = {QNN_UNSET, QNN_UNSET}};
    qnn_quantization blocks = {true, QNN_FLOAT_BLOCKS};
    Py_ssize_t size_bytes, bytes, unused;
    if (!PyArg_ParseTuple(fields, "IsIIy#z#Iy#y#", &tensor->id, &tensor->name, &tensor->role, &tensor->type,
                          &tensor->sizes, &size_bytes, &tensor->data, &bytes, &blocks.bits, &blocks.block_sizes,
                          &unused, &blocks.scales_and_offsets, &unused))
        return false;
    tensor->rank = (uint32_t)(size_bytes / (Py_ssize_t)sizeof *tensor->sizes);
    tensor->bytes = (uint32_t)bytes;
    if (blocks.bits) tensor->quantization = blocks;
    return true;
}

/* For free(). */
static qnn_tensor *read_tensors(PyObject *tuple) {
    qnn_tensor *tensors = calloc((size_t)PyTuple_Size(tuple) + 1, sizeof *tensors);
    if (!tensors) return (qnn_tensor *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
        if (read_tensor(PyTuple_GetItem(tuple, i), &tensors[i])) continue;
        free(tensors);
        return NULL;
    }
    return tensors;
}

static PyObject *add_tensor(PyObject *module, PyObject *arguments) {
    pi_qnn *qnn;
    qnn_handle handle;
    PyObject *fields;
    qnn_tensor tensor;
    if (!PyArg_ParseTuple(arguments, "O&O&O", read_pointer, &qnn, read_pointer, &handle, &fields) ||
        !read_tensor(fields, &tensor))
        return NULL;
    py_call outer;
    pi_call *call = py_call_begin(&outer, NULL);
    (void)QNN_TRY(qnn, call, PI_KERNEL_FAILED, "take a tensor", create_tensor, handle, &tensor);
    return py_call_end(&outer) ? PyLong_FromUnsignedLong(tensor.id) : NULL;
}

#define MOST_PARAMETERS 4

/* Each is (name, tensor), or (name, type, bits) for a scalar. */
static bool read_parameters(PyObject *tuple, qnn_op *op) {
    for (; op->parameter_count < PI_MIN(PyTuple_Size(tuple), MOST_PARAMETERS); op->parameter_count++) {
        qnn_parameter *next = &op->parameters[op->parameter_count];
        PyObject *fields = PyTuple_GetItem(tuple, op->parameter_count), *tensor;
        next->is_tensor = PyTuple_Size(fields) == 2;
        if (next->is_tensor
                ? !PyArg_ParseTuple(fields, "sO", &next->name, &tensor) || !read_tensor(tensor, &next->tensor)
                : !PyArg_ParseTuple(fields, "sIK", &next->name, &next->scalar.type, &next->scalar.bits))
            return false;
    }
    return true;
}

static PyObject *add_op(PyObject *module, PyObject *arguments) {
    pi_qnn *qnn;
    qnn_handle handle;
    PyObject *tensors, *parameters;
    qnn_parameter parameter_room[MOST_PARAMETERS] = {0};
    qnn_op op = {.version = 1, .package = "qti.aisw", .parameters = parameter_room, .output_count = 1};
    if (!PyArg_ParseTuple(arguments, "O&O&sO!O!", read_pointer, &qnn, read_pointer, &handle, &op.type, &PyTuple_Type,
                          &tensors, &PyTuple_Type, &parameters) ||
        !read_parameters(parameters, &op))
        return NULL;
    op.outputs = read_tensors(tensors);
    if (!op.outputs) return NULL;
    op.name = op.outputs->name;
    op.inputs = op.outputs + 1;
    op.input_count = (uint32_t)PyTuple_Size(tensors) - 1;
    py_call outer;
    pi_call *call = py_call_begin(&outer, NULL);
    (void)QNN_TRY(qnn, call, PI_KERNEL_FAILED, "take an op", add_op, handle, op);
    free(op.outputs);
    return give(&outer, NULL);
}

static PyObject *finalize(PyObject *module, PyObject *arguments) {
    pi_qnn *qnn;
    qnn_handle handle;
    if (!PyArg_ParseTuple(arguments, "O&O&", read_pointer, &qnn, read_pointer, &handle)) return NULL;
    py_call outer;
    pi_call *call = py_call_begin(&outer, NULL);
    (void)QNN_TRY(qnn, call, PI_KERNEL_FAILED, "compile a graph", finalize, handle, NULL, NULL);
    return give(&outer, NULL);
}

static PyObject *execute(PyObject *module, PyObject *arguments) {
    pi_qnn *qnn;
    qnn_handle handle;
    PyObject *tuple;
    unsigned inputs;
    if (!PyArg_ParseTuple(arguments, "O&O&O!I", read_pointer, &qnn, read_pointer, &handle, &PyTuple_Type, &tuple,
                          &inputs))
        return NULL;
    qnn_tensor *tensors = read_tensors(tuple);
    if (!tensors) return NULL;
    uint32_t outputs = (uint32_t)PyTuple_Size(tuple) - inputs;
    py_call outer;
    pi_call *call = py_call_begin(&outer, NULL);
    (void)QNN_TRY(qnn, call, PI_DEVICE_FAILED, "run a graph", execute, handle, tensors, inputs, tensors + inputs,
                  outputs, NULL, NULL);
    free(tensors);
    return give(&outer, NULL);
}

PyMethodDef py_qnn_functions[] = {
    {"qnn_open", open_library, METH_VARARGS, NULL},
    {"qnn_context", context, METH_VARARGS, NULL},
    {"qnn_free_context", free_context, METH_VARARGS, NULL},
    {"qnn_binary", binary, METH_VARARGS, NULL},
    {"qnn_graph", graph, METH_VARARGS, NULL},
    {"qnn_add_tensor", add_tensor, METH_VARARGS, NULL},
    {"qnn_add_op", add_op, METH_VARARGS, NULL},
    {"qnn_finalize", finalize, METH_VARARGS, NULL},
    {"qnn_execute", execute, METH_VARARGS, NULL},
    {0},
};
