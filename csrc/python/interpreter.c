/* The device behind "reference". Python computes each step, so sequences, sampling and the guard stay the engine's. */
#include "bridge.h"

typedef struct {
    pi_device base;
    PyObject *run;
} interpreter;

static bool load(pi_device *device, const pi_graph *graph, pi_call *call) { return true; }

static void close_device(pi_device *device) { free(device); }

static pi_program *compile(pi_device *device, const pi_plan *plan, pi_call *call) {
    pi_program *program = pi_alloc(1, sizeof *program + plan->arena_floats[PI_EXPORTED] * sizeof(float), call);
    if (program) *program = (pi_program){plan, (float *)(program + 1)};
    return program;
}

static void discard(pi_device *device, pi_program *program) { free(program); }

static pi_page *create_page(pi_device *device, int kind, pi_call *call) { return pi_alloc(1, sizeof(pi_page), call); }

static void destroy_page(pi_device *device, pi_page *page) { free(page); }

/* `results` has all the rows of each exported value. */
static bool copy_result(PyObject *results, const pi_step *step, const pi_program *program, int n) {
    const pi_node *node = &program->plan->graph->nodes[n];
    PyObject *value = PySequence_GetItem(results, n);
    const float *data = value ? py_array_data(value, NPY_FLOAT32, 2) : NULL;
    size_t width = (size_t)node->width;
    bool narrowed = program->plan->places[n].narrowed;
    if (data && (size_t)PyArray_SIZE((PyArrayObject *)value) != step->row_count * width)
        PyErr_SetString(PyExc_ValueError, "the interpreter gave a value of the wrong size");
    for (int i = 0; !PyErr_Occurred() && data && i < (narrowed ? step->kept_count : step->row_count); i++)
        memcpy(pi_exported(program, node) + i * width, data + (narrowed ? step->kept[i] : i) * width,
               width * sizeof *data);
    Py_XDECREF(value);
    return !PyErr_Occurred();
}

/* Calls run(rows, exported): the first as bytes of int32, the second with a byte for each node. */
static bool run_in_python(const interpreter *self, pi_program *program, const pi_step *step) {
    const pi_plan *plan = program->plan;
    PyObject *exported = PyByteArray_FromStringAndSize(NULL, plan->graph->node_count);
    if (!exported) return false;
    for (int n = 0; n < plan->graph->node_count; n++)
        PyByteArray_AsString(exported)[n] = (char)(plan->places[n].arena == PI_EXPORTED);
    PyObject *results = PyObject_CallFunction(self->run, "y#N", step->rows,
                                              (Py_ssize_t)(step->row_count * sizeof *step->rows), exported);
    bool copied = results != NULL;
    for (int n = 0; copied && n < plan->graph->node_count; n++)
        if (plan->places[n].arena == PI_EXPORTED) copied = copy_result(results, step, program, n);
    Py_XDECREF(results);
    return copied;
}

static bool run(pi_device *device, pi_program *program, const pi_step *step, pi_call *call) {
    PyGILState_STATE state = PyGILState_Ensure();
    bool ran = run_in_python((interpreter *)device, program, step);
    PyGILState_Release(state);
    return ran || pi_fail(call, PI_INTERRUPTED, "the interpreter raised an exception");
}

static const pi_backend backend = {load, close_device, compile, discard, create_page, destroy_page, run};

pi_device *py_open_interpreter(PyObject *callable, pi_call *call) {
    interpreter *self = pi_alloc(1, sizeof *self, call);
    if (self) *self = (interpreter){{&backend}, callable};
    return (pi_device *)self;
}
