/* A model as a list of nodes in running order. Every node's value is float32 [tokens, width].
 * pyinfer/reference.py defines what each op computes. */
#pragma once

#include "formats.h"

#define PI_MAX_INPUTS 3
#define PI_MAX_HEAD_DIM 256
#define PI_MAX_WIDTH (1 << 22)

#define PI_DECLARE_OP(number, name) name = (number),
typedef enum { PI_OPS(PI_DECLARE_OP) PI_OP_COUNT } pi_op;

typedef struct pi_node {
    char name[64];
    pi_op op;
    int width, input_count;
    const struct pi_node *inputs[PI_MAX_INPUTS];
    const pi_tensor *weight; /* a matrix; a norm's gains; RoPE's frequencies */
    const pi_tensor *bias;
    float epsilon, scale;
    int head_dim;
    bool split_halves; /* RoPE pairs i with i + pairs (NeoX), not with its neighbour */
    int rotation;      /* derived: where a RoPE node's angles start in a row of pi_step.rotations */
} pi_node;

typedef struct {
    int node_count, tensor_count;
    pi_node *nodes; /* the last gives the logits */
    pi_tensor *tensors;
    int vocabulary;     /* derived: token ids lie below this */
    int rotation_width; /* derived: the floats in a row of pi_step.rotations */
} pi_graph;

bool pi_op_by_name(const char *name, pi_op *op);

/* Checks all that the kernels rely on, and fills in the derived fields. */
bool pi_graph_validate(pi_graph *graph, pi_call *call);
void pi_graph_free(pi_graph *graph);

/* Writes a cosine and a sine for each frequency of each distinct RoPE table. */
void pi_graph_rotations(const pi_graph *graph, int position, float *row);

static inline int pi_node_index(const pi_graph *graph, const pi_node *node) { return (int)(node - graph->nodes); }

static inline const pi_node *pi_logits_node(const pi_graph *graph) { return &graph->nodes[graph->node_count - 1]; }
