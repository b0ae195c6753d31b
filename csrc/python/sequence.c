/* The Sequence type. */
#include "objects.h"

static void sequence_dealloc(PyObject *object) {
    sequence_object *self = (sequence_object *)object;
    if (self->owner->engine) pi_sequence_release(&self->sequence, &self->owner->engine->pages);
    pi_sequence_free(&self->sequence);
    Py_XDECREF(self->settings);
    Py_XDECREF(self->allowed);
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

static Py_ssize_t mask_bytes(const sequence_object *self) {
    const pi_graph *graph = &self->owner->engine->graph;
    int tokens = PI_MAX(pi_logits_node(graph)->width, graph->vocabulary);
    return PI_CEIL_DIV(tokens, 32) * (Py_ssize_t)sizeof(uint32_t);
}

static PyObject *sequence_configure(PyObject *object, PyObject *arguments, PyObject *keywords) {
    // clang-format off
    static char *keys[] = {
        "max_tokens", "seed", "ignore_eos", "keeps_cache", "looks_up", "logprobs_each", "temperature", "top_k", "top_p",
        "min_p", "typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau",
        "mirostat_eta", "repeat_penalty", "frequency_penalty", "presence_penalty", "repeat_last_n", "dry_multiplier",
        "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_breakers", "biased_tokens", "biases", NULL};
    // clang-format on
    sequence_object *self = (sequence_object *)object;
    pi_sampler s = {.penalties.repeat_penalty = 1};
    pi_penalties *p = &s.penalties;
    unsigned long long seed = 0;
    int max_tokens, ignore_eos = 0, keeps_cache = 0, looks_up = 0, logprobs_each = 0;
    Py_ssize_t breaker_bytes = 0, token_bytes = 0, bias_bytes = 0;
    if (!py_is_ready(self->owner) ||
        !PyArg_ParseTupleAndKeywords(
            arguments, keywords, "i|Kpppididdddddidddddiddiiz#y#y#", keys, &max_tokens, &seed, &ignore_eos,
            &keeps_cache, &looks_up, &logprobs_each, &s.temperature, &s.top_k, &s.top_p, &s.min_p, &s.typical_p,
            &s.top_n_sigma, &s.xtc_probability, &s.xtc_threshold, &s.mirostat, &s.mirostat_tau, &s.mirostat_eta,
            &p->repeat_penalty, &p->frequency_penalty, &p->presence_penalty, &p->repeat_last_n, &p->dry_multiplier,
            &p->dry_base, &p->dry_allowed_length, &p->dry_penalty_last_n, &p->dry_breakers, &breaker_bytes,
            &p->biased_tokens, &token_bytes, &p->biases, &bias_bytes))
        return NULL;
    if ((p->dry_breakers && breaker_bytes < mask_bytes(self)) || token_bytes != bias_bytes || logprobs_each < 0 ||
        logprobs_each > pi_logits_node(&self->owner->engine->graph)->width + 1)
        return py_refuse("the sampler's tables don't fit the vocabulary");
    Py_XDECREF(self->settings);
    self->settings = Py_XNewRef(keywords);
    p->bias_count = (int)(bias_bytes / (Py_ssize_t)sizeof(float));
    s.random_state = seed;
    s.mirostat_mu = 2 * s.mirostat_tau;
    pi_sequence *sequence = &self->sequence;
    sequence->sampler = s;
    sequence->draft = (pi_draft){.looks_up = looks_up};
    sequence->tokens_left = max_tokens;
    sequence->ignore_eos = ignore_eos;
    sequence->keeps_cache = keeps_cache;
    sequence->logprobs_each = logprobs_each;
    sequence->logprob_count = 0;
    sequence->stop = max_tokens > 0 ? PI_RUNNING : PI_STOP_LENGTH;
    Py_RETURN_NONE;
}

static PyObject *sequence_allow(PyObject *object, PyObject *mask) {
    sequence_object *self = (sequence_object *)object;
    if (!py_is_ready(self->owner)) return NULL;
    if (!PyBytes_Check(mask) || PyBytes_Size(mask) < mask_bytes(self))
        return py_refuse("a mask needs a bit for each token");
    Py_XDECREF(self->allowed);
    self->allowed = Py_NewRef(mask);
    self->sequence.sampler.penalties.allowed = (const uint32_t *)PyBytes_AsString(mask);
    Py_RETURN_NONE;
}

static PyObject *sequence_share(PyObject *object, PyObject *arguments) {
    sequence_object *self = (sequence_object *)object, *other;
    int length;
    if (!PyArg_ParseTuple(arguments, "O!i", Py_TYPE(object), &other, &length) || !py_is_ready(self->owner)) return NULL;
    if (other->owner != self->owner) return py_refuse("not a sequence of this model");
    pi_call call = {0};
    if (!pi_sequence_share(&self->sequence, &other->sequence, &self->owner->engine->graph, length, &call))
        return py_raise(&call);
    Py_RETURN_NONE;
}

static PyObject *sequence_drop_waiting(PyObject *object, PyObject *unused) {
    sequence_object *self = (sequence_object *)object;
    if (!py_is_ready(self->owner)) return NULL;
    self->sequence.token_count = self->sequence.cached;
    Py_RETURN_NONE;
}

static PyObject *sequence_drop_cache(PyObject *object, PyObject *unused) {
    sequence_object *self = (sequence_object *)object;
    if (!py_is_ready(self->owner)) return NULL;
    pi_sequence_release(&self->sequence, &self->owner->engine->pages);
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
    return copy_rest(self, arguments, self->sequence.logprobs, 2 * self->sequence.logprob_count, NPY_INT32);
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
    {"configure", (PyCFunction)(void (*)(void))sequence_configure, METH_VARARGS | METH_KEYWORDS, NULL},
    {"allow", sequence_allow, METH_O, NULL},
    {"share", sequence_share, METH_VARARGS, NULL},
    {"drop_waiting", sequence_drop_waiting, METH_NOARGS, NULL},
    {"drop_cache", sequence_drop_cache, METH_NOARGS, NULL},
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
