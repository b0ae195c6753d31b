#include "graph.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#define TURN 6.283185307179586

static bool is_vector(const pi_tensor *tensor, int size) {
    return tensor->format->family == PI_F32 && tensor->rows == 1 && tensor->columns == size &&
           (uintptr_t)tensor->data % sizeof(float) == 0;
}

static bool splits_into_heads(const pi_node *node, int width) {
    return node->head_dim > 0 && node->head_dim <= PI_MAX_HEAD_DIM && node->head_dim % 8 == 0 &&
           width % node->head_dim == 0;
}

/* Each check returns what is wrong, or NULL. */

static const char *check_same_width(const pi_node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i]->width != node->width) return "its inputs differ in width";
    return NULL;
}

static const char *check_embed(const pi_node *node) {
    return node->weight && node->weight->columns == node->width ? NULL : "it needs a matrix as wide as the node";
}

static const char *check_norm(const pi_node *node) {
    if (!(node->epsilon >= 0 && isfinite(node->epsilon))) return "its epsilon is negative or not finite";
    if (!node->weight || !is_vector(node->weight, node->width)) return "it needs a gain for each column";
    return check_same_width(node);
}

static const char *check_linear(const pi_node *node) {
    if (!node->weight || node->weight->rows != node->width || node->weight->columns != node->inputs[0]->width)
        return "its matrix doesn't fit its input";
    return node->bias && !is_vector(node->bias, node->width) ? "its bias doesn't fit its matrix" : NULL;
}

static const char *const bad_heads = "the head size must be a multiple of 8, at most 256, that divides the width";

static const char *check_rope(const pi_node *node) {
    if (!splits_into_heads(node, node->width)) return bad_heads;
    if (!node->weight || !is_vector(node->weight, node->weight->columns) || node->weight->columns > node->head_dim / 2)
        return "it needs at most one frequency for each pair of a head";
    return check_same_width(node);
}

static const char *check_attention(const pi_node *node) {
    int queries = node->inputs[0]->width, keys = node->inputs[1]->width;
    if (!splits_into_heads(node, keys)) return bad_heads;
    if (queries != node->width || queries % keys) return "the query heads must be a multiple of the key heads";
    return node->inputs[2]->width == keys ? NULL : "its keys and values differ in width";
}

static const struct {
    const char *name;
    int input_count;
    const char *(*check)(const pi_node *node);
} ops[] = {
    [PI_OP_EMBED] = {"embed", 0, check_embed},
    [PI_OP_NORM] = {"norm", 1, check_norm},
    [PI_OP_LINEAR] = {"linear", 1, check_linear},
    [PI_OP_ROPE] = {"rope", 1, check_rope},
    [PI_OP_ATTENTION] = {"attention", 3, check_attention},
    [PI_OP_GLU] = {"glu", 2, check_same_width},
    [PI_OP_ADD] = {"add", 2, check_same_width},
    [PI_OP_SCALE] = {"scale", 1, check_same_width},
};

bool pi_op_by_name(const char *name, pi_op *op) {
    for (int i = 0; i < PI_COUNT(ops); i++) {
        *op = (pi_op)i;
        if (strcmp(ops[i].name, name) == 0) return true;
    }
    return false;
}

static const char *check_node(const pi_node *node) {
    if (node->width < 1 || node->width > PI_MAX_WIDTH) return "its width is not between 1 and 4,194,304";
    if (node->input_count != ops[node->op].input_count) return "it has the wrong number of inputs";
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] >= node) return "it comes before one of its inputs";
    if (node->bias && node->op != PI_OP_LINEAR) return "it takes no bias";
    return ops[node->op].check(node);
}

static void assign_rotation(pi_graph *graph, pi_node *node) {
    for (const pi_node *earlier = graph->nodes; earlier < node; earlier++) {
        if (earlier->op == PI_OP_ROPE && earlier->weight == node->weight) {
            node->rotation = earlier->rotation;
            return;
        }
    }
    node->rotation = graph->rotation_width;
    graph->rotation_width += 2 * node->weight->columns;
}

bool pi_graph_validate(pi_graph *graph, pi_call *call) {
    if (graph->node_count == 0) return pi_fail(call, PI_BAD_MODEL, "the graph is empty");
    graph->vocabulary = INT_MAX;
    graph->rotation_width = 0;
    for (pi_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        const char *fault = check_node(node);
        if (fault) return pi_fail(call, PI_BAD_MODEL, "node '%s' (%s): %s", node->name, ops[node->op].name, fault);
        if (node->op == PI_OP_EMBED) graph->vocabulary = PI_MIN(graph->vocabulary, node->weight->rows);
        if (node->op == PI_OP_ROPE) assign_rotation(graph, node);
    }
    return true;
}

void pi_graph_free(pi_graph *graph) {
    free(graph->nodes);
    free(graph->tensors);
    *graph = (pi_graph){0};
}

void pi_graph_rotations(const pi_graph *graph, int position, float *row) {
    int done = 0;
    for (const pi_node *node = graph->nodes; done < graph->rotation_width; node++) {
        if (node->op != PI_OP_ROPE || node->rotation != done) continue;
        const float *frequencies = (const float *)node->weight->data;
        for (int i = 0; i < node->weight->columns; i++) {
            /* Whole turns go in double precision: at position 100,000 a float32 angle is off by 0.004. */
            double turns = position * (double)frequencies[i] / TURN;
            float angle = (float)((turns - rint(turns)) * TURN);
            row[done++] = cosf(angle);
            row[done++] = sinf(angle);
        }
    }
}
