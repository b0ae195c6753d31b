/* The Engine and Sequence types. Callers take turns through a lock in Python; `busy` catches any that doesn't. */
#pragma once

#include "bridge.h"

typedef struct {
    pi_watch base;
    const pi_graph *graph;
    PyObject *marks, *patch, *collect;
} py_watch;

typedef struct {
    PyObject base;
    pi_engine *engine; /* NULL once closed */
    pi_device *first_device;
    PyObject *borrowed; /* the tensors and the device description, which the engine points into */
    PyObject *seconds;  /* the array that stages are timed into */
    py_watch watch;
    bool busy;
    int32_t sequences_made;
} engine_object;

typedef struct {
    PyObject base;
    engine_object *owner;
    pi_sequence sequence;
    PyObject *settings, *allowed; /* which the sampler borrows from */
} sequence_object;

/* engine.c. Each raises an InputError where it gives NULL or false. */
PyObject *py_refuse(const char *why);
bool py_is_idle(const engine_object *self);
bool py_is_ready(const engine_object *self);

/* These go around a call into the engine. The second takes over `result`, and returns it unless the call failed. */
pi_call *py_enter(engine_object *self, py_call *call);
PyObject *py_leave(engine_object *self, py_call *call, PyObject *result);

void py_free_object(PyObject *self);

/* sequence.c */
extern PyType_Spec py_sequence_spec;

/* watch.c */
PyObject *py_engine_watch(PyObject *object, PyObject *arguments);
PyObject *py_engine_unwatch(PyObject *object, PyObject *unused);
void py_clear_watch(py_watch *watch);
