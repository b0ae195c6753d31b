/* Hands watched values to Python callables. They get copies, so no array points into a device's memory. */
#include "objects.h"

#define GUARD_FLOATS 4096

/* int32 [count, 3]: each row's token, position and sequence. */
static PyObject *describe_rows(const pi_step *step, const int32_t *rows, int count) {
    PyObject *array = PyArray_SimpleNew(2, ((npy_intp[]){count, 3}), NPY_INT32);
    for (int i = 0; array && i < count; i++)
        memcpy(PyArray_GETPTR1((PyArrayObject *)array, i), &step->rows[rows ? rows[i] : i], 3 * sizeof(int32_t));
    return array;
}

static bool release(PyGILState_STATE state, pi_call *call) {
    bool succeeded = !PyErr_Occurred();
    PyGILState_Release(state);
    return succeeded || pi_fail(call, PI_INTERRUPTED, "a watcher raised an exception");
}

static bool patch(pi_watch *base, const pi_step *step, const pi_node *node, const int32_t *rows, int count,
                  float *value, pi_call *call) {
    py_watch *watch = (py_watch *)base;
    PyGILState_STATE state = PyGILState_Ensure();
    size_t bytes = (size_t)count * node->width * sizeof *value;
    PyObject *copy = PyArray_SimpleNew(2, ((npy_intp[]){count, node->width}), NPY_FLOAT32), *result = NULL;
    if (copy) {
        memcpy(PyArray_DATA((PyArrayObject *)copy), value, bytes);
        result = PyObject_CallFunction(watch->patch, "iNN", pi_node_index(watch->graph, node),
                                       describe_rows(step, rows, count), copy);
    }
    const float *changed = result ? py_array_data(result, NPY_FLOAT32, 2) : NULL;
    if (changed && (size_t)PyArray_NBYTES((PyArrayObject *)result) == bytes)
        memcpy(value, changed, bytes);
    else if (changed)
        py_refuse("a patch gave a value of the wrong size");
    Py_XDECREF(result);
    return release(state, call);
}

/* The values go end to end into one array: a large one gets huge pages, and so fills several times faster. */
static bool collect(pi_watch *base, const pi_program *program, const pi_step *step, pi_call *call) {
    py_watch *watch = (py_watch *)base;
    const pi_graph *graph = watch->graph;
    npy_intp floats = 0;
    for (int n = 0; n < graph->node_count; n++)
        if (base->options.marks[n] & PI_WATCHED) floats += (npy_intp)step->kept_count * graph->nodes[n].width;
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *values = PyArray_SimpleNew(1, &floats, NPY_FLOAT32);
    if (!values) return release(state, call);
    float *out = PyArray_DATA((PyArrayObject *)values);
    PyThreadState *thread = PyEval_SaveThread();
    for (int n = 0; n < graph->node_count; n++) {
        if (!(base->options.marks[n] & PI_WATCHED)) continue;
        pi_copy_kept_rows(program, step, &graph->nodes[n], out);
        out += (size_t)step->kept_count * graph->nodes[n].width;
    }
    PyEval_RestoreThread(thread);
    Py_XDECREF(PyObject_CallFunction(watch->collect, "NN", describe_rows(step, step->kept, step->kept_count), values));
    return release(state, call);
}

void py_clear_watch(py_watch *watch) {
    Py_CLEAR(watch->marks);
    Py_CLEAR(watch->patch);
    Py_CLEAR(watch->collect);
}

static PyObject *set_watch(engine_object *self, pi_watch *watch) {
    py_call call;
    PyObject *none = Py_NewRef(Py_None);
    pi_engine_watch(self->engine, watch, py_enter(self, &call));
    none = py_leave(self, &call, none);
    if (!self->engine->watch) py_clear_watch(&self->watch);
    return none;
}

PyObject *py_engine_watch(PyObject *object, PyObject *arguments) {
    engine_object *self = (engine_object *)object;
    PyObject *marks, *on_patch, *on_collect;
    int rows, kept_rows, guarded;
    if (!PyArg_ParseTuple(arguments, "SiipOO", &marks, &rows, &kept_rows, &guarded, &on_patch, &on_collect) ||
        !py_is_ready(self))
        return NULL;
    const pi_graph *graph = &self->engine->graph;
    if (self->engine->watch) return py_refuse("the model is already being watched");
    if (PyBytes_Size(marks) != graph->node_count || kept_rows < 1 || kept_rows > rows || rows > PI_MAX_ROWS)
        return py_refuse("a watch needs a mark for each node, and at most 512 rows");
    pi_plan_options options = {.marks = (const uint8_t *)PyBytes_AsString(marks),
                               .max_rows = rows,
                               .max_kept_rows = kept_rows,
                               .guard_floats = guarded ? GUARD_FLOATS : 0};
    self->watch =
        (py_watch){{options, patch, collect}, graph, Py_NewRef(marks), Py_NewRef(on_patch), Py_NewRef(on_collect)};
    return set_watch(self, &self->watch.base);
}

PyObject *py_engine_unwatch(PyObject *object, PyObject *unused) {
    engine_object *self = (engine_object *)object;
    if (!self->engine) Py_RETURN_NONE;
    return py_is_idle(self) ? set_watch(self, NULL) : NULL;
}
