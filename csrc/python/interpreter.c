/* The device behind "reference" and "qnn". Python sees to each step, while sequences, sampling and the guard stay the
 * engine's. */
#include "bridge.h"

typedef struct {
    pi_device base;
    PyObject *run;
} interpreter;

/* What Python is told of each node; pyinfer/turn.py has the same. */
enum { SHOWN = 1, NEEDED = 2, RUNS = 4 };

static bool load(pi_device *device, const pi_graph *graph, pi_call *call) { return true; }

static void close_device(pi_device *device) { free(device); }

static pi_program *compile(pi_device *device, const pi_plan *plan, pi_call *call) {
    size_t floats = plan->arena_floats[PI_EXPORTED] + plan->arena_floats[PI_SCRATCH];
    pi_program *program = pi_alloc(1, sizeof *program + floats * sizeof(float), call);
    if (program) *program = (pi_program){plan, (float *)(program + 1)};
    return program;
}

static void discard(pi_device *device, pi_program *program) { free(program); }

static pi_page *create_page(pi_device *device, int kind, pi_call *call) { return pi_alloc(1, sizeof(pi_page), call); }

static void destroy_page(pi_device *device, pi_page *page) { free(page); }

/* Copies a node's value to or from an array with all the step's rows, as it is stored just before `stage`. */
static void copy_rows(const pi_program *program, const pi_step *step, const pi_node *node, int stage, float *array,
                      bool to_array) {
    const pi_plan *plan = program->plan;
    pi_place place = pi_place_of(plan, node);
    bool narrowed = plan->stages[place.stage].kept_rows_only;
    for (int s = place.stage; place.narrowed && s < stage; s++)
        narrowed |= plan->stages[s].op == PI_OP_KEEP_ROWS && plan->stages[s].node == node;
    size_t width = (size_t)node->width;
    float *stored = pi_exported(program, node) + (place.arena == PI_SCRATCH ? plan->arena_floats[PI_EXPORTED] : 0);
    for (int i = 0; i < (narrowed ? step->kept_count : step->row_count); i++, stored += width) {
        float *row = array + (narrowed ? step->kept[i] : i) * width;
        memcpy(to_array ? row : stored, to_array ? stored : row, width * sizeof *row);
    }
}

static void describe_turn(const pi_plan *plan, const pi_step *step, char *flags) {
    const pi_graph *graph = plan->graph;
    memset(flags, 0, (size_t)graph->node_count);
    for (int s = step->first_stage; s < step->end_stage; s++) {
        const pi_stage *stage = &plan->stages[s];
        if (stage->op != PI_OP_KEEP_ROWS)
            flags[pi_node_index(graph, stage->node)] |= RUNS;
        else if (pi_place_of(plan, stage->node).stage < step->first_stage)
            flags[pi_node_index(graph, stage->node)] |= SHOWN; /* it comes back, to be stored narrowed */
        for (int i = 0; i < PI_MAX_SEGMENTS && stage->outputs[i]; i++)
            if (pi_place_of(plan, stage->outputs[i]).arena == PI_EXPORTED)
                flags[pi_node_index(graph, stage->outputs[i])] |=
                    stage->outputs[i] == pi_logits_node(graph) ? NEEDED : SHOWN;
    }
    for (const pi_stage *later = plan->stages + step->end_stage; later < plan->stages + plan->stage_count; later++) {
        for (int i = 0; i < PI_MAX_INPUTS && later->inputs[i]; i++) {
            int made = pi_place_of(plan, later->inputs[i]).stage;
            if (made >= step->first_stage && made < step->end_stage)
                flags[pi_node_index(graph, later->inputs[i])] |= later->aside ? SHOWN : NEEDED;
        }
    }
}

/* From a node's number to its value, for all that the turn reads and earlier turns made. */
static PyObject *gather_inputs(const pi_program *program, const pi_step *step) {
    const pi_plan *plan = program->plan;
    PyObject *inputs = PyList_New(0);
    for (const pi_stage *stage = plan->stages + step->first_stage; stage < plan->stages + step->end_stage; stage++) {
        for (int i = 0; inputs && i < PI_MAX_INPUTS && stage->inputs[i]; i++) {
            const pi_node *node = stage->inputs[i];
            if (pi_place_of(plan, node).stage >= step->first_stage) continue;
            PyObject *array = PyArray_ZEROS(2, ((npy_intp[]){step->row_count, node->width}), NPY_FLOAT32, 0);
            if (array) copy_rows(program, step, node, step->first_stage, PyArray_DATA((PyArrayObject *)array), true);
            py_append(&inputs, Py_BuildValue("iN", pi_node_index(plan->graph, node), array));
        }
    }
    return inputs;
}

static bool store_result(PyObject *results, const pi_program *program, const pi_step *step, int n) {
    const pi_node *node = &program->plan->graph->nodes[n];
    PyObject *value = PySequence_GetItem(results, n);
    float *data = value ? py_array_data(value, NPY_FLOAT32, 2) : NULL;
    if (data && PyArray_SIZE((PyArrayObject *)value) != (npy_intp)step->row_count * node->width)
        PyErr_SetString(PyExc_ValueError, "the interpreter gave a value of the wrong size");
    else if (data)
        copy_rows(program, step, node, step->end_stage, data, false);
    Py_XDECREF(value);
    return !PyErr_Occurred();
}

static bool run_in_python(const interpreter *self, pi_program *program, const pi_step *step) {
    int count = program->plan->graph->node_count;
    PyObject *flags = PyBytes_FromStringAndSize(NULL, count);
    if (!flags) return false;
    describe_turn(program->plan, step, PyBytes_AsString(flags));
    PyObject *results = PyObject_CallFunction(
        self->run, "y#y#NO", step->rows, (Py_ssize_t)(step->row_count * sizeof *step->rows), step->kept,
        (Py_ssize_t)(step->kept_count * sizeof *step->kept), gather_inputs(program, step), flags);
    bool stored = results != NULL;
    for (int n = 0; stored && n < count; n++)
        if (PyBytes_AsString(flags)[n] & (SHOWN | NEEDED)) stored = store_result(results, program, step, n);
    Py_XDECREF(results);
    Py_DECREF(flags);
    return stored;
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
