/* The Engine type. */
#include "objects.h"

#include "vulkan/vulkan.h"

static PyTypeObject *sequence_type;

PyObject *py_refuse(const char *why) {
    pi_call call = {0};
    pi_fail(&call, PI_BAD_INPUT, "%s", why);
    return py_raise(&call);
}

bool py_is_idle(const engine_object *self) {
    if (self->busy) py_refuse("the model was called from inside one of its own calls");
    return !self->busy;
}

bool py_is_ready(const engine_object *self) {
    if (!self->engine) py_refuse("the model is closed");
    return self->engine && py_is_idle(self);
}

pi_call *py_enter(engine_object *self, py_call *call) {
    self->busy = true;
    return py_call_begin(call, NULL);
}

PyObject *py_leave(engine_object *self, py_call *call, PyObject *result) {
    if (!py_call_end(call)) Py_CLEAR(result);
    self->busy = false;
    return result;
}

void py_free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *engine_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *nodes, *tensors, *devices, *progress;
    int context;
    if (!PyArg_ParseTuple(arguments, "O!O!O!iO", &PyTuple_Type, &nodes, &PyTuple_Type, &tensors, &PyTuple_Type,
                          &devices, &context, &progress))
        return NULL;
    pi_graph graph;
    engine_object *self = py_read_graph(nodes, tensors, &graph) ? (engine_object *)PyType_GenericAlloc(type, 0) : NULL;
    if (self) self->borrowed = PyTuple_Pack(2, tensors, devices);
    pi_device *device = self && self->borrowed ? py_open_devices(devices, &graph, &self->first_device) : NULL;
    if (!device) {
        pi_graph_free(&graph);
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    py_call call;
    self->engine = pi_engine_create(&graph, device, context, py_call_begin(&call, progress));
    if (!py_call_end(&call)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void shut_down(engine_object *self) {
    pi_engine *engine = self->engine;
    self->engine = NULL;
    if (engine) {
        PyThreadState *thread = PyEval_SaveThread();
        pi_engine_destroy(engine);
        PyEval_RestoreThread(thread);
    }
    Py_CLEAR(self->borrowed);
    Py_CLEAR(self->seconds);
    py_clear_watch(&self->watch);
}

static void engine_dealloc(PyObject *self) {
    shut_down((engine_object *)self);
    py_free_object(self);
}

static PyObject *engine_close(PyObject *self, PyObject *unused) {
    if (!py_is_idle((engine_object *)self)) return NULL;
    shut_down((engine_object *)self);
    Py_RETURN_NONE;
}

static PyObject *engine_forked(PyObject *self, PyObject *unused) {
    engine_object *forked = (engine_object *)self;
    forked->busy = false;
    if (forked->engine) forked->engine->step.seconds = NULL;
    Py_RETURN_NONE;
}

static PyObject *engine_time_into(PyObject *object, PyObject *seconds) {
    engine_object *self = (engine_object *)object;
    if (!py_is_ready(self)) return NULL;
    double *data = seconds == Py_None ? NULL : py_array_data(seconds, NPY_FLOAT64, 1);
    if (PyErr_Occurred()) return NULL;
    if (data && PyArray_DIM((PyArrayObject *)seconds, 0) < 3 * (npy_intp)self->engine->graph.node_count)
        return py_refuse("the array is too short");
    self->engine->step.seconds = data;
    Py_XDECREF(self->seconds);
    self->seconds = Py_NewRef(seconds);
    Py_RETURN_NONE;
}

static PyObject *engine_compile_ahead(PyObject *object, PyObject *progress) {
    engine_object *self = (engine_object *)object;
    if (!py_is_ready(self)) return NULL;
    pi_device *device = self->engine->device;
    if (!device->backend->compile_ahead) Py_RETURN_NONE;
    py_call call;
    PyObject *result = Py_NewRef(Py_None);
    self->busy = true;
    device->backend->compile_ahead(device, self->engine->serving, py_call_begin(&call, progress));
    return py_leave(self, &call, result);
}

static PyObject *engine_pipelines(PyObject *object, PyObject *unused) {
    engine_object *self = (engine_object *)object;
    size_t size = 0;
    void *data = self->engine && !self->busy ? pi_vulkan_save_pipelines(self->first_device, &size) : NULL;
    PyObject *bytes = Py_BuildValue("y#", data, (Py_ssize_t)size);
    free(data);
    return bytes;
}

static PyObject *engine_stages(PyObject *object, PyObject *unused) {
    engine_object *self = (engine_object *)object;
    if (!py_is_ready(self)) return NULL;
    const pi_plan *plan = &self->engine->serving_plan;
    PyObject *list = PyList_New(0);
    for (const pi_stage *stage = plan->stages; list && stage < plan->stages + plan->stage_count; stage++) {
        int stored[PI_MAX_SEGMENTS];
        for (int i = 0; i < PI_MAX_SEGMENTS; i++)
            stored[i] = stage->outputs[i] ? pi_node_index(plan->graph, stage->outputs[i]) : -1;
        py_append(&list,
                  Py_BuildValue("iiii", pi_node_index(plan->graph, stage->node), stored[0], stored[1], stored[2]));
    }
    return list;
}

static PyObject *engine_sequence(PyObject *object, PyObject *unused) {
    engine_object *self = (engine_object *)object;
    sequence_object *made = py_is_ready(self) ? (sequence_object *)PyType_GenericAlloc(sequence_type, 0) : NULL;
    if (!made) return NULL;
    made->owner = (engine_object *)Py_NewRef(object);
    made->sequence.id = self->sequences_made;
    self->sequences_made = self->sequences_made % INT32_MAX + 1;
    return (PyObject *)made;
}

static bool gather_sequences(const engine_object *self, PyObject *tuple, pi_sequence **sequences) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
        sequence_object *item = (sequence_object *)PyTuple_GetItem(tuple, i);
        if (!Py_IS_TYPE((PyObject *)item, sequence_type) || item->owner != self)
            return py_refuse("not a sequence of this model");
        sequences[i] = &item->sequence;
    }
    return true;
}

static PyObject *engine_generate(PyObject *object, PyObject *arguments) {
    engine_object *self = (engine_object *)object;
    PyObject *sequences, *eos, *result = NULL;
    pi_batch batch;
    if (!PyArg_ParseTuple(arguments, "O!Od", &PyTuple_Type, &sequences, &eos, &batch.seconds) || !py_is_ready(self))
        return NULL;
    batch.eos_tokens = py_array_data(eos, NPY_INT32, 1);
    if (!batch.eos_tokens) return NULL;
    batch.eos_count = (int)PyArray_DIM((PyArrayObject *)eos, 0);
    batch.count = (int)PyTuple_Size(sequences);
    batch.sequences = (pi_sequence **)calloc((size_t)batch.count + 1, sizeof(pi_sequence *));
    if (!batch.sequences) return PyErr_NoMemory();
    if (gather_sequences(self, sequences, batch.sequences)) {
        py_call call;
        result = Py_NewRef(Py_None);
        pi_generate(self->engine, &batch, py_enter(self, &call));
        result = py_leave(self, &call, result);
    }
    free((void *)batch.sequences);
    return result;
}

static PyMethodDef engine_methods[] = {
    {"sequence", engine_sequence, METH_NOARGS, NULL},
    {"generate", engine_generate, METH_VARARGS, NULL},
    {"time_into", engine_time_into, METH_O, NULL},
    {"stages", engine_stages, METH_NOARGS, NULL},
    {"pipelines", engine_pipelines, METH_NOARGS, NULL},
    {"watch", py_engine_watch, METH_VARARGS, NULL},
    {"unwatch", py_engine_unwatch, METH_NOARGS, NULL},
    {"close", engine_close, METH_NOARGS, NULL},
    {"forked", engine_forked, METH_NOARGS, NULL},
    {"compile_ahead", engine_compile_ahead, METH_O, NULL},
    {0},
};

bool py_add_engine_types(PyObject *module) {
    PyType_Slot engine_slots[] = {
        {Py_tp_new, engine_new}, {Py_tp_dealloc, engine_dealloc}, {Py_tp_methods, engine_methods}, {0}};
    PyType_Spec engine_spec = {"pyinfer._engine.Engine", sizeof(engine_object), 0, Py_TPFLAGS_DEFAULT, engine_slots};
    PyObject *engine_type = PyType_FromSpec(&engine_spec);
    sequence_type = engine_type ? (PyTypeObject *)PyType_FromSpec(&py_sequence_spec) : NULL;
    bool added = sequence_type && !PyModule_AddType(module, (PyTypeObject *)engine_type) &&
                 !PyModule_AddType(module, sequence_type);
    Py_XDECREF(engine_type);
    return added;
}
