/* Reads the graph that pyinfer/graph.py builds. */
#include "bridge.h"

static bool in_range(int index, int lowest, int count) {
    if (index < lowest || index >= count)
        PyErr_SetString(PyExc_IndexError, "a node refers to something that isn't there");
    return index >= lowest && index < count;
}

static bool read_node(PyObject *fields, pi_graph *graph, pi_node *node) {
    static char *keys[] = {"name",       "op",           "width",  "inputs",   "weight", "bias",
                           "epsilon",    "scale",        "cap",    "head_dim", "window", "first",
                           "activation", "split_halves", "keeper", "part",     NULL};
    const char *name, *op;
    PyObject *inputs, *nothing = PyTuple_New(0);
    int weight = -1, bias = -1, split_halves = 0, keeper = pi_node_index(graph, node), indices[PI_MAX_INPUTS] = {0};
    node->scale = 1;
    bool parsed =
        nothing && PyArg_ParseTupleAndKeywords(nothing, fields, "ssiO!|iifffiiiipii:node", keys, &name, &op,
                                               &node->width, &PyTuple_Type, &inputs, &weight, &bias, &node->epsilon,
                                               &node->scale, &node->cap, &node->head_dim, &node->window, &node->first,
                                               &node->activation, &split_halves, &keeper, &node->part);
    Py_XDECREF(nothing);
    if (!parsed || !PyArg_ParseTuple(inputs, "|iii:inputs", &indices[0], &indices[1], &indices[2])) return false;
    if (!pi_op_by_name(op, &node->op)) {
        PyErr_Format(PyExc_ValueError, "unknown op '%s'", op);
        return false;
    }
    snprintf(node->name, sizeof node->name, "%s", name);
    node->split_halves = split_halves;
    node->input_count = (int)PyTuple_Size(inputs);
    for (int i = 0; i < node->input_count; i++) {
        if (!in_range(indices[i], 0, graph->node_count)) return false;
        node->inputs[i] = &graph->nodes[indices[i]];
    }
    if (!in_range(weight, -1, graph->tensor_count) || !in_range(bias, -1, graph->tensor_count)) return false;
    if (!in_range(keeper, 0, graph->node_count)) return false;
    node->keeper = &graph->nodes[keeper];
    node->weight = weight < 0 ? NULL : &graph->tensors[weight];
    node->bias = bias < 0 ? NULL : &graph->tensors[bias];
    return true;
}

bool py_read_graph(PyObject *nodes, PyObject *tensors, pi_graph *graph) {
    pi_call call = {0};
    *graph = (pi_graph){.node_count = (int)PyTuple_Size(nodes), .tensor_count = (int)PyTuple_Size(tensors)};
    graph->nodes = pi_alloc((size_t)graph->node_count, sizeof *graph->nodes, &call);
    graph->tensors = pi_alloc((size_t)graph->tensor_count, sizeof *graph->tensors, &call);
    if (graph->nodes && graph->tensors) {
        for (int i = 0; i < graph->tensor_count; i++)
            if (!py_read_tensor(PyTuple_GetItem(tensors, i), &graph->tensors[i])) return false;
        for (int i = 0; i < graph->node_count; i++)
            if (!read_node(PyTuple_GetItem(nodes, i), graph, &graph->nodes[i])) return false;
        if (pi_graph_validate(graph, &call)) return true;
    }
    py_raise(&call);
    return false;
}
