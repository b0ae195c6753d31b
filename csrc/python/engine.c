/* The Engine and Sequence types. Callers take turns through a lock in Python; `busy` catches any that doesn't. */
#include "bridge.h"

#include "cpu/cpu.h"
#include "vulkan/vulkan.h"

typedef struct {
    PyObject base;
    pi_engine *engine;  /* NULL once closed */
    PyObject *borrowed; /* the tensors and the device description, which the engine points into */
    PyObject *seconds;  /* the array that stages are timed into */
    bool busy;
    int32_t sequences_made;
} engine_object;

typedef struct {
    PyObject base;
    engine_object *owner;
    pi_sequence sequence;
} sequence_object;

static PyTypeObject *sequence_type;

static PyObject *refuse(const char *why) {
    pi_call call = {0};
    pi_fail(&call, PI_BAD_INPUT, "%s", why);
    return py_raise(&call);
}

static bool is_idle(const engine_object *self) {
    if (self->busy) refuse("the model was called from inside one of its own calls");
    return !self->busy;
}

static bool is_ready(const engine_object *self) {
    if (!self->engine) refuse("the model is closed");
    return self->engine && is_idle(self);
}

static pi_call *enter(engine_object *self, py_call *call) {
    self->busy = true;
    return py_call_begin(call, NULL);
}

static PyObject *leave(engine_object *self, py_call *call) {
    bool succeeded = py_call_end(call);
    self->busy = false;
    return succeeded ? Py_NewRef(Py_None) : NULL;
}

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *engine_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *nodes, *tensors, *device, *progress;
    int context, threads, index = 0, vulkan_tier = 0;
    const char *cpu_tier = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!OiiO", &PyTuple_Type, &nodes, &PyTuple_Type, &tensors, &device, &threads,
                          &context, &progress))
        return NULL;
    bool is_vulkan = PyTuple_Check(device);
    if (is_vulkan && !PyArg_ParseTuple(device, "ii", &index, &vulkan_tier)) return NULL;
    if (PyUnicode_Check(device) && !PyArg_Parse(device, "s", &cpu_tier)) return NULL;
    if (threads < 1) return refuse("threads must be at least 1");
    pi_graph graph;
    engine_object *self = py_read_graph(nodes, tensors, &graph) ? (engine_object *)PyType_GenericAlloc(type, 0) : NULL;
    if (self) self->borrowed = PyTuple_Pack(2, tensors, device);
    if (!self || !self->borrowed) {
        pi_graph_free(&graph);
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    py_call outer;
    pi_call *call = py_call_begin(&outer, progress);
    pi_device *opened = cpu_tier    ? pi_cpu_open(cpu_tier, threads, call)
                        : is_vulkan ? pi_vulkan_open(index, (pi_vulkan_tier)vulkan_tier, threads, call)
                                    : py_open_interpreter(device, call);
    if (opened)
        self->engine = pi_engine_create(&graph, opened, context, call);
    else
        pi_graph_free(&graph);
    if (!py_call_end(&outer)) Py_CLEAR(self);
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
}

static void engine_dealloc(PyObject *self) {
    shut_down((engine_object *)self);
    free_object(self);
}

static PyObject *engine_close(PyObject *self, PyObject *unused) {
    if (!is_idle((engine_object *)self)) return NULL;
    shut_down((engine_object *)self);
    Py_RETURN_NONE;
}

static PyObject *engine_forked(PyObject *self, PyObject *unused) {
    ((engine_object *)self)->busy = false;
    Py_RETURN_NONE;
}

static PyObject *engine_time_into(PyObject *object, PyObject *seconds) {
    engine_object *self = (engine_object *)object;
    if (!is_ready(self)) return NULL;
    double *data = seconds == Py_None ? NULL : py_array_data(seconds, NPY_FLOAT64, 1);
    if (PyErr_Occurred()) return NULL;
    if (data && PyArray_DIM((PyArrayObject *)seconds, 0) < 3 * (npy_intp)self->engine->graph.node_count)
        return refuse("the array is too short");
    self->engine->step.seconds = data;
    Py_XDECREF(self->seconds);
    self->seconds = Py_NewRef(seconds);
    Py_RETURN_NONE;
}

static PyObject *engine_leaders(PyObject *object, PyObject *unused) {
    engine_object *self = (engine_object *)object;
    if (!is_ready(self)) return NULL;
    const pi_plan *plan = &self->engine->plan;
    PyObject *array = PyArray_SimpleNew(1, ((npy_intp[]){plan->stage_count}), NPY_INT32);
    for (int s = 0, leader = 0; array && s < plan->stage_count; s++) {
        if (plan->stages[s].op != PI_OP_KEEP_ROWS) leader = pi_node_index(plan->graph, plan->stages[s].node);
        ((int32_t *)PyArray_DATA((PyArrayObject *)array))[s] = leader;
    }
    return array;
}

static PyObject *engine_sequence(PyObject *object, PyObject *unused) {
    engine_object *self = (engine_object *)object;
    sequence_object *made = is_ready(self) ? (sequence_object *)PyType_GenericAlloc(sequence_type, 0) : NULL;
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
            return refuse("not a sequence of this model");
        sequences[i] = &item->sequence;
    }
    return true;
}

static PyObject *engine_generate(PyObject *object, PyObject *arguments) {
    engine_object *self = (engine_object *)object;
    PyObject *sequences, *eos, *result = NULL;
    pi_batch batch;
    if (!PyArg_ParseTuple(arguments, "O!Od", &PyTuple_Type, &sequences, &eos, &batch.seconds) || !is_ready(self))
        return NULL;
    batch.eos_tokens = py_array_data(eos, NPY_INT32, 1);
    if (!batch.eos_tokens) return NULL;
    batch.eos_count = (int)PyArray_DIM((PyArrayObject *)eos, 0);
    batch.count = (int)PyTuple_Size(sequences);
    batch.sequences = (pi_sequence **)calloc((size_t)batch.count + 1, sizeof(pi_sequence *));
    if (!batch.sequences) return PyErr_NoMemory();
    if (gather_sequences(self, sequences, batch.sequences)) {
        py_call call;
        pi_generate(self->engine, &batch, enter(self, &call));
        result = leave(self, &call);
    }
    free((void *)batch.sequences);
    return result;
}

static void sequence_dealloc(PyObject *object) {
    sequence_object *self = (sequence_object *)object;
    if (self->owner->engine) pi_sequence_release(&self->sequence, &self->owner->engine->pages);
    pi_sequence_free(&self->sequence);
    Py_DECREF((PyObject *)self->owner);
    free_object(object);
}

static PyObject *sequence_enqueue(PyObject *object, PyObject *tokens) {
    sequence_object *self = (sequence_object *)object;
    const int32_t *ids = is_ready(self->owner) ? py_array_data(tokens, NPY_INT32, 1) : NULL;
    if (!ids) return NULL;
    pi_call call = {0};
    if (!pi_enqueue(self->owner->engine, &self->sequence, ids, PyArray_DIM((PyArrayObject *)tokens, 0), &call))
        return py_raise(&call);
    Py_RETURN_NONE;
}

static PyObject *sequence_truncate(PyObject *object, PyObject *arguments) {
    sequence_object *self = (sequence_object *)object;
    int length;
    if (!PyArg_ParseTuple(arguments, "i", &length) || !is_ready(self->owner)) return NULL;
    pi_sequence_truncate(&self->sequence, &self->owner->engine->pages, PI_MAX(length, 0));
    Py_RETURN_NONE;
}

static bool has_waiting_tokens(const sequence_object *self) {
    return is_ready(self->owner) &&
           (self->sequence.cached < self->sequence.token_count || refuse("no tokens are waiting"));
}

static PyObject *sequence_feed(PyObject *object, PyObject *unused) {
    sequence_object *self = (sequence_object *)object;
    if (!has_waiting_tokens(self)) return NULL;
    pi_engine *engine = self->owner->engine;
    PyObject *logits = PyArray_SimpleNew(1, ((npy_intp[]){pi_logits_node(&engine->graph)->width}), NPY_FLOAT32);
    if (!logits) return NULL;
    py_call call;
    pi_feed(engine, &self->sequence, PyArray_DATA((PyArrayObject *)logits), enter(self->owner, &call));
    PyObject *none = leave(self->owner, &call);
    if (!none) Py_CLEAR(logits);
    Py_XDECREF(none);
    return logits;
}

/* Returns a tuple of the arrays that the captures point into. */
static PyObject *allocate_captures(const sequence_object *self, const int32_t *nodes, int count, pi_capture *captures) {
    const pi_graph *graph = &self->owner->engine->graph;
    PyObject *arrays = PyTuple_New(count);
    for (int i = 0; arrays && i < count; i++) {
        bool exists = nodes[i] >= 0 && nodes[i] < graph->node_count;
        npy_intp shape[] = {self->sequence.token_count - self->sequence.cached,
                            exists ? graph->nodes[nodes[i]].width : 0};
        PyObject *array = exists ? PyArray_SimpleNew(2, shape, NPY_FLOAT32) : refuse("there is no such node");
        if (array) captures[i] = (pi_capture){nodes[i], PyArray_DATA((PyArrayObject *)array)};
        if (!array || PyTuple_SetItem(arrays, i, array)) Py_CLEAR(arrays);
    }
    return arrays;
}

static PyObject *sequence_evaluate(PyObject *object, PyObject *nodes) {
    sequence_object *self = (sequence_object *)object;
    const int32_t *indices = has_waiting_tokens(self) ? py_array_data(nodes, NPY_INT32, 1) : NULL;
    if (!indices) return NULL;
    int count = (int)PyArray_DIM((PyArrayObject *)nodes, 0);
    pi_capture *captures = calloc((size_t)count + 1, sizeof *captures);
    PyObject *arrays = captures ? allocate_captures(self, indices, count, captures) : PyErr_NoMemory();
    if (arrays) {
        py_call call;
        pi_evaluate(self->owner->engine, &self->sequence, captures, count, enter(self->owner, &call));
        PyObject *none = leave(self->owner, &call);
        if (!none) Py_CLEAR(arrays);
        Py_XDECREF(none);
    }
    free(captures);
    return arrays;
}

static PyObject *sequence_configure(PyObject *object, PyObject *arguments) {
    sequence_object *self = (sequence_object *)object;
    pi_sequence *sequence = &self->sequence;
    pi_sampler *sampler = &sequence->sampler;
    unsigned long long seed;
    int ignore_eos, logprobs;
    if (!is_ready(self->owner) ||
        !PyArg_ParseTuple(arguments, "ididdKpp", &sequence->tokens_left, &sampler->temperature, &sampler->top_k,
                          &sampler->top_p, &sampler->min_p, &seed, &ignore_eos, &logprobs))
        return NULL;
    sampler->random_state = seed;
    sequence->ignore_eos = ignore_eos;
    sequence->wants_logprobs = logprobs;
    sequence->stop = sequence->tokens_left > 0 ? PI_RUNNING : PI_STOP_LENGTH;
    Py_RETURN_NONE;
}

/* Copies 4-byte items, from the index in `arguments` on. */
static PyObject *copy_rest(const sequence_object *self, PyObject *arguments, const void *items, int count, int type) {
    int start;
    if (!PyArg_ParseTuple(arguments, "i", &start) || !is_idle(self->owner)) return NULL;
    npy_intp size = count - PI_MIN(PI_MAX(start, 0), count);
    PyObject *array = PyArray_SimpleNew(1, &size, type);
    if (array && size)
        memcpy(PyArray_DATA((PyArrayObject *)array), (const int32_t *)items + count - size,
               (size_t)size * sizeof(int32_t));
    return array;
}

static PyObject *sequence_tokens(PyObject *object, PyObject *arguments) {
    sequence_object *self = (sequence_object *)object;
    return copy_rest(self, arguments, self->sequence.tokens, self->sequence.token_count, NPY_INT32);
}

static PyObject *sequence_logprobs(PyObject *object, PyObject *arguments) {
    sequence_object *self = (sequence_object *)object;
    return copy_rest(self, arguments, self->sequence.logprobs, self->sequence.logprob_count, NPY_FLOAT32);
}

static PyObject *sequence_stop(PyObject *self, void *unused) {
    static const char *const names[] = {NULL, "eos", "length", "context", "not finite"};
    return Py_BuildValue("z", names[((sequence_object *)self)->sequence.stop]);
}

static PyObject *sequence_id(PyObject *self, void *unused) {
    return PyLong_FromLong(((sequence_object *)self)->sequence.id);
}

static PyObject *sequence_length(PyObject *self, void *unused) {
    return PyLong_FromLong(((sequence_object *)self)->sequence.token_count);
}

static PyMethodDef engine_methods[] = {
    {"sequence", engine_sequence, METH_NOARGS, NULL},
    {"generate", engine_generate, METH_VARARGS, NULL},
    {"time_into", engine_time_into, METH_O, NULL},
    {"leaders", engine_leaders, METH_NOARGS, NULL},
    {"close", engine_close, METH_NOARGS, NULL},
    {"forked", engine_forked, METH_NOARGS, NULL},
    {0},
};

static PyMethodDef sequence_methods[] = {
    {"enqueue", sequence_enqueue, METH_O, NULL},
    {"truncate", sequence_truncate, METH_VARARGS, NULL},
    {"feed", sequence_feed, METH_NOARGS, NULL},
    {"evaluate", sequence_evaluate, METH_O, NULL},
    {"configure", sequence_configure, METH_VARARGS, NULL},
    {"logprobs", sequence_logprobs, METH_VARARGS, NULL},
    {"tokens", sequence_tokens, METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef sequence_fields[] = {{.name = "stop", .get = sequence_stop},
                                        {.name = "id", .get = sequence_id},
                                        {.name = "length", .get = sequence_length},
                                        {0}};

bool py_add_engine_types(PyObject *module) {
    PyType_Slot engine_slots[] = {
        {Py_tp_new, engine_new}, {Py_tp_dealloc, engine_dealloc}, {Py_tp_methods, engine_methods}, {0}};
    PyType_Slot sequence_slots[] = {
        {Py_tp_dealloc, sequence_dealloc}, {Py_tp_methods, sequence_methods}, {Py_tp_getset, sequence_fields}, {0}};
    PyType_Spec engine_spec = {"pyinfer._engine.Engine", sizeof(engine_object), 0, Py_TPFLAGS_DEFAULT, engine_slots};
    PyType_Spec sequence_spec = {"pyinfer._engine.Sequence", sizeof(sequence_object), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, sequence_slots};
    PyObject *engine_type = PyType_FromSpec(&engine_spec);
    sequence_type = engine_type ? (PyTypeObject *)PyType_FromSpec(&sequence_spec) : NULL;
    bool added = sequence_type && !PyModule_AddType(module, (PyTypeObject *)engine_type) &&
                 !PyModule_AddType(module, sequence_type);
    Py_XDECREF(engine_type);
    return added;
}
