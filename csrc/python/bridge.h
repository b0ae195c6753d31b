/* What the files of the extension share. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL pyinfer_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine.h"

/* A call into the engine, made without the GIL. It looks for signals and reports progress as it goes. */
typedef struct {
    pi_call call;
    PyThreadState *thread;
    PyObject *progress; /* a borrowed callable, or NULL */
} py_call;

pi_call *py_call_begin(py_call *call, PyObject *progress);

/* Takes the GIL back. If the call failed, raises its error and returns false. */
bool py_call_end(py_call *call);

/* Raises the pyinfer.Error that goes with the call's status, and returns NULL. */
PyObject *py_raise(const pi_call *call);

/* The array's data, or NULL with a TypeError, unless it is contiguous, aligned, and of that type and rank. */
void *py_array_data(PyObject *array, int type, int rank);

/* Takes over `item`. Drops the list if either is missing. */
void py_append(PyObject **list, PyObject *item);

/* weights.c */
bool py_read_tensor(PyObject *description, pi_tensor *tensor);
PyObject *py_quantize(PyObject *module, PyObject *arguments);
PyObject *py_dequantize(PyObject *module, PyObject *arguments);
PyObject *py_unpack(PyObject *module, PyObject *arguments);
PyObject *py_set_grid(PyObject *module, PyObject *arguments);

/* gguf.c */
PyObject *py_read_gguf(PyObject *module, PyObject *path);
bool py_is_in_file(PyObject *array);

/* text.c */
PyObject *py_vocabulary_of(PyObject *module, PyObject *arguments);
PyObject *py_encode(PyObject *module, PyObject *arguments);

/* graph.c. The graph borrows from `tensors`. Free it whether or not this succeeds. */
bool py_read_graph(PyObject *nodes, PyObject *tensors, pi_graph *graph);

/* interpreter.c: a device that hands each step to a borrowed Python callable. */
pi_device *py_open_interpreter(PyObject *run, pi_call *call);

/* devices.c. Opens a device for each part of the graph, and gives the one that runs them all. `first` is part 0's. */
pi_device *py_open_devices(PyObject *descriptions, const pi_graph *graph, pi_device **first);
PyObject *py_cpu_tiers(PyObject *module, PyObject *unused);
PyObject *py_vulkan_devices(PyObject *module, PyObject *validate);
PyObject *py_vulkan_fast_shaders(PyObject *module, PyObject *unused);

/* qnn.c */
extern PyMethodDef py_qnn_functions[];

/* engine.c */
bool py_add_engine_types(PyObject *module);
