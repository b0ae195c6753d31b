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
    return node->weight && node->weight->matrices == 1 && node->weight->columns == node->width
               ? NULL
               : "it needs a matrix as wide as the node";
}

static const char *check_norm(const pi_node *node) {
    if (node->head_dim < 1 || node->width % node->head_dim) return "its groups don't divide its width";
    if (node->weight && !is_vector(node->weight, node->head_dim) && !is_vector(node->weight, node->width))
        return "it needs a gain for each column, or for each column of a head";
    return check_same_width(node);
}

static const char *check_matrices(const pi_node *node, int count, int rows, bool fits_input) {
    if (!node->weight || node->weight->matrices != count || node->weight->rows != (int64_t)count * rows || !fits_input)
        return "its matrix doesn't fit its input";
    return node->bias && !is_vector(node->bias, node->weight->rows) ? "its bias doesn't fit its matrix" : NULL;
}

static const char *check_linear(const pi_node *node) {
    return check_matrices(node, 1, node->width, node->weight && node->weight->columns == node->inputs[0]->width);
}

/* The input has one row for all of a token's experts, or one for each. */
static const char *check_experts(const pi_node *node) {
    const pi_node *route = node->inputs[1];
    if (route->op != PI_OP_ROUTE || node->width % pi_chosen(route)) return "its second input must be its route";
    int64_t columns = node->weight ? node->weight->columns : 0, given = node->inputs[0]->width;
    return check_matrices(node, route->inputs[0]->width, node->width / pi_chosen(route),
                          given == columns || given == columns * pi_chosen(route));
}

static const char *check_route(const pi_node *node) {
    int experts = node->inputs[0]->width;
    if (node->width % 2 || experts > PI_MAX_EXPERTS || pi_chosen(node) > PI_MIN(experts, PI_MAX_CHOSEN))
        return "it may choose at most 16 among at most 1,024 experts, and no more than there are";
    return node->weight && !is_vector(node->weight, experts) ? "it needs a gain for each expert" : NULL;
}

static const char *check_mix(const pi_node *node) {
    bool fits =
        node->inputs[1]->op == PI_OP_ROUTE && node->inputs[0]->width == node->width * pi_chosen(node->inputs[1]);
    return fits ? NULL : "it needs a row from each expert of its route";
}

static const char *const bad_heads = "the head size must be a multiple of 8, at most 512, that divides the width";

static const char *check_rope(const pi_node *node) {
    if (!splits_into_heads(node, node->width)) return bad_heads;
    if (!node->weight || !is_vector(node->weight, node->weight->columns) || node->weight->columns > node->head_dim / 2)
        return "it needs at most one frequency for each pair of a head";
    return check_same_width(node);
}

static const char *check_attention(const pi_node *node) {
    const pi_node *keeper = node->keeper;
    if (keeper > node || keeper->op != PI_OP_ATTENTION || keeper->input_count != 3 ||
        keeper->head_dim != node->head_dim || keeper->window != node->window || node->window < 0)
        return "it can share only the cache of an earlier attention with the same heads and window";
    int queries = node->inputs[0]->width, keys = keeper->inputs[1]->width;
    if (!splits_into_heads(node, keys)) return bad_heads;
    if (queries != node->width || queries % keys) return "the query heads must be a multiple of the key heads";
    if (node->weight && !is_vector(node->weight, queries / node->head_dim)) return "it needs a sink for each head";
    return keeper->inputs[2]->width == keys ? NULL : "its keys and values differ in width";
}

static const char *check_glu(const pi_node *node) {
    if (node->activation < 0 || node->activation > PI_SIGMOID) return "its activation is unknown";
    if (node->inputs[0]->width == 1 && node->inputs[1]->width == node->width) return NULL;
    return check_same_width(node);
}

static const char *check_slice(const pi_node *node) {
    return node->first >= 0 && node->first <= node->inputs[0]->width - node->width ? NULL : "it lies outside its input";
}

static const char *check_conv(const pi_node *node) {
    int taps = node->weight ? node->weight->columns / node->width : 0;
    if (taps < 2 || taps > PI_MAX_TAPS || !is_vector(node->weight, taps * node->width))
        return "it needs 2 to 8 taps for each column";
    return check_same_width(node);
}

static const char *check_delta(const pi_node *node) {
    if (!splits_into_heads(node, node->width) || node->head_dim % 16)
        return "the head size must be a multiple of 16, at most 512";
    int heads = node->width / node->head_dim, keys = (node->inputs[0]->width - node->width) / 2;
    if (keys < 1 || 2 * keys + node->width != node->inputs[0]->width || keys % node->head_dim || node->width % keys)
        return "its first input must hold the queries, keys and values, in whole heads";
    bool fits = node->weight && node->bias && is_vector(node->weight, heads) && is_vector(node->bias, heads);
    return fits && node->inputs[1]->width == heads && node->inputs[2]->width == heads
               ? NULL
               : "it needs its rates and gates for each head";
}

static const struct {
    const char *name;
    int input_count;
    bool takes_bias;
    const char *(*check)(const pi_node *node);
} ops[] = {
    [PI_OP_EMBED] = {"embed", 0, false, check_embed},
    [PI_OP_NORM] = {"norm", 1, false, check_norm},
    [PI_OP_LINEAR] = {"linear", 1, true, check_linear},
    [PI_OP_ROPE] = {"rope", 1, false, check_rope},
    [PI_OP_ATTENTION] = {"attention", 3, false, check_attention},
    [PI_OP_GLU] = {"glu", 2, false, check_glu},
    [PI_OP_ADD] = {"add", 2, false, check_same_width},
    [PI_OP_SCALE] = {"scale", 1, false, check_same_width},
    [PI_OP_SLICE] = {"slice", 1, false, check_slice},
    [PI_OP_ROUTE] = {"route", 1, false, check_route},
    [PI_OP_EXPERTS] = {"experts", 2, true, check_experts},
    [PI_OP_MIX] = {"mix", 2, false, check_mix},
    [PI_OP_CONV] = {"conv", 1, false, check_conv},
    [PI_OP_DELTA] = {"delta", 3, true, check_delta},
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
    if (node->input_count != (node->keeper == node ? ops[node->op].input_count : 1))
        return "it has the wrong number of inputs";
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] >= node) return "it comes before one of its inputs";
    if (node->bias && !ops[node->op].takes_bias) return "it takes no bias";
    if (node->keeper != node && node->op != PI_OP_ATTENTION) return "it has no cache to share";
    if (node->part < 0 || node->part >= PI_MAX_PARTS || node->part != node->keeper->part)
        return "it is on no device, or on another than its cache";
    if (!(node->epsilon >= 0 && node->cap >= 0 && isfinite(node->epsilon + node->cap)))
        return "its epsilon or its cap is negative or not finite";
    return ops[node->op].check(node);
}

static void assign_rotation(pi_graph *graph, pi_node *node) {
    for (const pi_node *earlier = graph->nodes; earlier < node; earlier++) {
        if (earlier->op == PI_OP_ROPE && earlier->weight == node->weight && earlier->scale == node->scale) {
            node->rotation = earlier->rotation;
            return;
        }
    }
    node->rotation = graph->rotation_width;
    graph->rotation_width += PI_ROUND_UP(2 * node->weight->columns, 4); /* shaders load whole vectors */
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
        if (node->op == PI_OP_ATTENTION) graph->window = PI_MAX(graph->window, node->window);
        if (pi_page_kind(node) >= 0) graph->uses_pages[pi_page_kind(node)] = true;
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
            row[done++] = cosf(angle) * node->scale;
            row[done++] = sinf(angle) * node->scale;
        }
        done = PI_ROUND_UP(done, 4);
    }
}
