/* The Sequence type. */
#include "objects.h"

static void sequence_dealloc(PyObject *object) {
    sequence_object *self = (sequence_object *)object;
    if (self->owner->engine) pi_sequence_release(&self->sequence, &self->owner->engine->pages);
    pi_sequence_free(&self->sequence);
    Py_DECREF((PyObject *)self->owner);
    py_free_object(object);
}

static PyObject *sequence_enqueue(PyObject *object, PyObject *tokens) {
    sequence_object *self = (sequence_object *)object;
    const int32_t *ids = py_is_ready(self->owner) ? py_array_data(tokens, NPY_INT32, 1) : NULL;
    if (!ids) return NULL;
    pi_call call = {0};
    if (!pi_enqueue(self->owner->engine, &self->sequence, ids, PyArray_DIM((PyArrayObject *)tokens, 0), &call))
        return py_raise(&call);
    Py_RETURN_NONE;
}

static PyObject *sequence_truncate(PyObject *object, PyObject *arguments) {
    sequence_object *self = (sequence_object *)object;
    int length;
    if (!PyArg_ParseTuple(arguments, "i", &length) || !py_is_ready(self->owner)) return NULL;
    pi_sequence_truncate(&self->sequence, &self->owner->engine->pages, PI_MAX(length, 0));
    Py_RETURN_NONE;
}

static PyObject *sequence_resume(PyObject *object, PyObject *unused) {
    sequence_object *self = (sequence_object *)object;
    if (!py_is_ready(self->owner)) return NULL;
    if (self->sequence.tokens_left > 0) self->sequence.stop = PI_RUNNING;
    Py_RETURN_NONE;
}

static PyObject *sequence_suggest(PyObject *object, PyObject *tokens) {
    sequence_object *self = (sequence_object *)object;
    const int32_t *ids = py_is_ready(self->owner) ? py_array_data(tokens, NPY_INT32, 1) : NULL;
    if (!ids) return NULL;
    pi_draft *draft = &self->sequence.draft;
    int most = (int)PI_MIN(PyArray_DIM((PyArrayObject *)tokens, 0), PI_MAX_DRAFT),
        vocabulary = self->owner->engine->graph.vocabulary;
    for (draft->count = 0; draft->count < most && ids[draft->count] >= 0 && ids[draft->count] < vocabulary;
         draft->count++)
        draft->tokens[draft->count] = ids[draft->count];
    Py_RETURN_NONE;
}

static bool has_waiting_tokens(const sequence_object *self) {
    return py_is_ready(self->owner) &&
           (self->sequence.cached < self->sequence.token_count || py_refuse("no tokens are waiting"));
}

static PyObject *sequence_feed(PyObject *object, PyObject *unused) {
    sequence_object *self = (sequence_object *)object;
    if (!has_waiting_tokens(self)) return NULL;
    pi_engine *engine = self->owner->engine;
    PyObject *logits = PyArray_SimpleNew(1, ((npy_intp[]){pi_logits_node(&engine->graph)->width}), NPY_FLOAT32);
    if (!logits) return NULL;
    py_call call;
    pi_feed(engine, &self->sequence, PyArray_DATA((PyArrayObject *)logits), py_enter(self->owner, &call));
    return py_leave(self->owner, &call, logits);
}

static PyObject *sequence_evaluate(PyObject *object, PyObject *unused) {
    sequence_object *self = (sequence_object *)object;
    if (!has_waiting_tokens(self)) return NULL;
    py_call call;
    PyObject *none = Py_NewRef(Py_None);
    pi_feed(self->owner->engine, &self->sequence, NULL, py_enter(self->owner, &call));
    return py_leave(self->owner, &call, none);
}

static PyObject *sequence_configure(PyObject *object, PyObject *arguments) {
    sequence_object *self = (sequence_object *)object;
    pi_sequence *sequence = &self->sequence;
    pi_sampler *sampler = &sequence->sampler;
    unsigned long long seed;
    int ignore_eos, logprobs, looks_up;
    if (!py_is_ready(self->owner) ||
        !PyArg_ParseTuple(arguments, "ididdKppp", &sequence->tokens_left, &sampler->temperature, &sampler->top_k,
                          &sampler->top_p, &sampler->min_p, &seed, &ignore_eos, &logprobs, &looks_up))
        return NULL;
    sampler->random_state = seed;
    sequence->ignore_eos = ignore_eos;
    sequence->wants_logprobs = logprobs;
    sequence->draft = (pi_draft){.looks_up = looks_up};
    sequence->stop = sequence->tokens_left > 0 ? PI_RUNNING : PI_STOP_LENGTH;
    Py_RETURN_NONE;
}

/* Copies 4-byte items, from the index in `arguments` on. */
static PyObject *copy_rest(const sequence_object *self, PyObject *arguments, const void *items, int count, int type) {
    int start;
    if (!PyArg_ParseTuple(arguments, "i", &start) || !py_is_idle(self->owner)) return NULL;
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

static PyObject *sequence_cached(PyObject *self, void *unused) {
    return PyLong_FromLong(((sequence_object *)self)->sequence.cached);
}

static PyMethodDef sequence_methods[] = {
    {"enqueue", sequence_enqueue, METH_O, NULL},
    {"truncate", sequence_truncate, METH_VARARGS, NULL},
    {"resume", sequence_resume, METH_NOARGS, NULL},
    {"suggest", sequence_suggest, METH_O, NULL},
    {"feed", sequence_feed, METH_NOARGS, NULL},
    {"evaluate", sequence_evaluate, METH_NOARGS, NULL},
    {"configure", sequence_configure, METH_VARARGS, NULL},
    {"logprobs", sequence_logprobs, METH_VARARGS, NULL},
    {"tokens", sequence_tokens, METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef sequence_fields[] = {{.name = "stop", .get = sequence_stop},
                                        {.name = "id", .get = sequence_id},
                                        {.name = "cached", .get = sequence_cached},
                                        {.name = "length", .get = sequence_length},
                                        {0}};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, sequence_dealloc}, {Py_tp_methods, sequence_methods}, {Py_tp_getset, sequence_fields}, {0}};

PyType_Spec py_sequence_spec = {"pyinfer._engine.Sequence", sizeof(sequence_object), 0,
                                Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
