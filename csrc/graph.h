/* A model as a list of nodes in running order. Every node's value is float32 [tokens, width].
 * pyinfer/reference.py defines what each op computes. */
#pragma once

#include "formats/formats.h"

#define PI_MAX_INPUTS 3
#define PI_MAX_HEAD_DIM 512
#define PI_MAX_PARTS 2
#define PI_MAX_WIDTH (1 << 22)

#define PI_DECLARE_OP(number, name) name = (number),
typedef enum { PI_OPS(PI_DECLARE_OP) PI_OP_COUNT } pi_op;

typedef struct pi_node {
    char name[64];
    pi_op op;
    int width, input_count;
    const struct pi_node *inputs[PI_MAX_INPUTS];
    const pi_tensor *weight; /* a matrix, or the op's own vector: gains, frequencies, sinks, taps or decay rates */
    const pi_tensor *bias;
    float epsilon, scale, cap;
    int head_dim; /* for a norm, the columns that are normalized together */
    int window;   /* the positions that attention sees, its own included; 0 for all */
    int first;    /* a slice's first column */
    int activation;
    int part;                     /* which of the model's devices runs it */
    bool split_halves;            /* RoPE pairs i with i + pairs (NeoX), not with its neighbour */
    const struct pi_node *keeper; /* the attention whose cache this one reads: itself, unless it has only queries */
    int rotation;                 /* derived: where a RoPE node's angles start in a row of pi_step.rotations */
} pi_node;

typedef struct {
    int node_count, tensor_count;
    pi_node *nodes; /* the last gives the logits */
    pi_tensor *tensors;
    int vocabulary;                 /* derived: token ids lie below this */
    int rotation_width;             /* derived: the floats in a row of pi_step.rotations */
    int window;                     /* derived: the widest */
    bool uses_pages[PI_PAGE_KINDS]; /* derived */
} pi_graph;

bool pi_op_by_name(const char *name, pi_op *op);

/* Checks all that the kernels rely on, and fills in the derived fields. */
bool pi_graph_validate(pi_graph *graph, pi_call *call);
void pi_graph_free(pi_graph *graph);

/* Writes a cosine and a sine for each frequency of each distinct RoPE table. */
void pi_graph_rotations(const pi_graph *graph, int position, float *row);

static inline int pi_node_index(const pi_graph *graph, const pi_node *node) { return (int)(node - graph->nodes); }

static inline const pi_node *pi_logits_node(const pi_graph *graph) { return &graph->nodes[graph->node_count - 1]; }

static inline int pi_kv_heads(const pi_node *attention) {
    return attention->keeper->inputs[1]->width / attention->head_dim;
}

/* A route's value is the chosen experts' numbers, then their weights. */
static inline int pi_chosen(const pi_node *route) { return route->width / 2; }

/* The first position that a query at `position` sees. */
static inline int pi_window_start(const pi_node *attention, int position) {
    return attention->window ? PI_MAX(position + 1 - attention->window, 0) : 0;
}

/* The kind of page in which a node keeps something between steps, or -1. */
static inline int pi_page_kind(const pi_node *node) {
    if (node->op == PI_OP_ATTENTION) return node->window ? PI_PAGE_WINDOW : PI_PAGE_FULL;
    return node->op == PI_OP_CONV || node->op == PI_OP_DELTA ? PI_PAGE_STATE : -1;
}

/* A convolution keeps its last inputs, and the delta rule a square matrix for each head. */
static inline size_t pi_state_floats(const pi_node *node) {
    return (size_t)node->width *
           (size_t)(node->op == PI_OP_CONV ? node->weight->columns / node->width - 1 : node->head_dim);
}
