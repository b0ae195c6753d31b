/* Lists devices for Python, and opens those that it describes. */
#include "bridge.h"

#include "cpu/cpu.h"
#include "relay.h"
#include "vulkan/vulkan.h"

PyObject *py_cpu_tiers(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && pi_cpu_tier_name(i); i++) py_append(&list, PyUnicode_FromString(pi_cpu_tier_name(i)));
    return list;
}

PyObject *py_vulkan_devices(PyObject *module, PyObject *validate) {
    pi_vulkan_description devices[PI_VULKAN_MAX_DEVICES];
    py_call call;
    bool validating = validate == Py_True;
    int count = pi_vulkan_describe(validating, devices, py_call_begin(&call, NULL));
    PyObject *list = py_call_end(&call) ? PyList_New(0) : NULL;
    for (const pi_vulkan_description *device = devices; list && device < devices + count; device++)
        py_append(&list,
                  Py_BuildValue("sssziKK", device->name, device->driver, device->kind, device->lacking, device->tier,
                                (unsigned long long)device->memory, (unsigned long long)device->free_memory));
    return list;
}

PyObject *py_vulkan_fast_shaders(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(0);
#define APPEND_NAME(name) py_append(&list, PyUnicode_FromString(#name));
    PI_VULKAN_FAST_SHADERS(APPEND_NAME)
    return list;
}

static pi_device *open_cpu(PyObject *description, py_call *call) {
    const char *backend, *tier;
    int threads;
    if (!PyArg_ParseTuple(description, "ssi", &backend, &tier, &threads)) return NULL;
    return pi_cpu_open(tier, PI_MAX(threads, 1), py_call_begin(call, NULL));
}

static pi_device *open_vulkan(PyObject *description, py_call *call) {
    const char *backend;
    pi_vulkan_options options;
    Py_ssize_t size;
    int tier;
    if (!PyArg_ParseTuple(description, "siiIiy#", &backend, &options.index, &tier, &options.avoided, &options.threads,
                          &options.pipelines, &size))
        return NULL;
    options.highest_tier = (pi_vulkan_tier)tier;
    options.threads = PI_MAX(options.threads, 1);
    options.pipeline_bytes = (size_t)size;
    return pi_vulkan_open(&options, py_call_begin(call, NULL));
}

static pi_device *open_interpreter(PyObject *description, py_call *call) {
    const char *backend;
    PyObject *interpreter;
    if (!PyArg_ParseTuple(description, "sO", &backend, &interpreter)) return NULL;
    return py_open_interpreter(interpreter, py_call_begin(call, NULL));
}

/* Each opener reads its description and, if that is sound, begins the call. */
static const struct {
    const char *backend;
    pi_device *(*open)(PyObject *description, py_call *call);
} openers[] = {{"cpu", open_cpu}, {"vulkan", open_vulkan}, {"interpreter", open_interpreter}};

static pi_device *open_device(PyObject *description) {
    PyObject *backend = PyTuple_GetItem(description, 0);
    for (int i = 0; backend && PyUnicode_Check(backend) && i < PI_COUNT(openers); i++) {
        if (PyUnicode_CompareWithASCIIString(backend, openers[i].backend)) continue;
        py_call call = {0};
        pi_device *device = openers[i].open(description, &call);
        if (call.thread) py_call_end(&call);
        return device;
    }
    PyErr_SetString(PyExc_ValueError, "a device's description must start with a back end's name");
    return NULL;
}

pi_device *py_open_devices(PyObject *descriptions, const pi_graph *graph, pi_device **first) {
    pi_device *devices[PI_MAX_PARTS] = {0};
    int count = 1;
    for (int n = 0; n < graph->node_count; n++) count = PI_MAX(count, graph->nodes[n].part + 1);
    pi_call call = {0};
    for (int p = 0; p < count && call.status == PI_OK; p++) {
        PyObject *description = PyTuple_GetItem(descriptions, p);
        devices[p] = description ? open_device(description) : NULL;
        if (!devices[p]) pi_fail(&call, PI_INTERRUPTED, "a device raised an exception");
    }
    *first = devices[0];
    pi_device *whole = count == 1 ? devices[0] : pi_relay_open(devices, &call);
    if (!whole) py_raise(&call);
    return whole;
}
