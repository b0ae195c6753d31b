/* A graph turned into fused stages, with a place in memory for each value that a stage stores. */
#pragma once

#include "graph.h"

#define PI_MAX_SEGMENTS 3

/* One kernel. Beside plain nodes there are these fused forms:
 *   linear, experts: [norm ->] up to three matrices over one input [-> glu, add or scale]
 *   attention:       [norms of each head ->] [RoPE of queries and keys ->] the cache write -> attention
 *   norm, mix:       the op [-> add, or glu with the op's value as the ungated half] */
typedef struct {
    pi_op op;
    const pi_node *node;
    const pi_node *inputs[PI_MAX_INPUTS];    /* the op's own, then the tail's other one; padded with NULL */
    const pi_node *outputs[PI_MAX_SEGMENTS]; /* padded with NULL */
    const pi_node *norm, *segments[PI_MAX_SEGMENTS], *tail;
    const pi_node *members[PI_MAX_SEGMENTS]; /* the watched segments that are stored beside the tail; others are NULL */
    int segment_count;
    const pi_node *head_norms[3]; /* of the queries, keys and values; they share an epsilon */
    const pi_node *rope;          /* the queries'; the keys' has the same settings */
    int part;                     /* as in pi_node */
    bool kept_rows_only; /* it comes after the last attention, so it runs only on rows whose logits are wanted */
    bool aside;          /* it computes a watched value that a fused stage doesn't store, and feeds no real stage */
} pi_stage;

/* Exported values are the logits, the marked ones and those that another device reads. They outlive the step, in memory
 * that the host can reach. */
typedef enum { PI_SCRATCH, PI_EXPORTED, PI_ARENA_COUNT } pi_arena;

typedef struct {
    pi_arena arena;
    size_t offset; /* in floats */
    int stage;     /* that stores it */
    bool narrowed; /* when the step ends, it holds the kept rows alone */
} pi_place;

/* A node's marks. A patched value may be replaced before anything reads it, so no kernel is fused across it. */
enum { PI_WATCHED = 1, PI_PATCHED = 2 };

typedef struct {
    const uint8_t *marks; /* for each node; NULL if there are none */
    int max_rows, max_kept_rows;
    bool stores_members; /* the back end can fill pi_stage.members */
    size_t guard_floats; /* left unused before and after each exported value */
} pi_plan_options;

typedef struct {
    const pi_graph *graph;
    int max_rows, max_kept_rows;
    int stage_count;
    pi_stage *stages;
    pi_place *places; /* for each node */
    size_t arena_floats[PI_ARENA_COUNT];
} pi_plan;

/* Free the plan whether or not this succeeds. */
bool pi_plan_create(pi_plan *plan, const pi_graph *graph, const pi_plan_options *options, pi_call *call);
void pi_plan_free(pi_plan *plan);

/* The first half of planning. `stages` needs room for twice the nodes. Returns their number, or 0 on failure. */
int pi_fuse(const pi_graph *graph, const pi_plan_options *options, pi_stage *stages, pi_call *call);

static inline int pi_marks_of(const pi_plan_options *options, int node) {
    return options->marks ? options->marks[node] : 0;
}

static inline pi_place pi_place_of(const pi_plan *plan, const pi_node *node) {
    return plan->places[pi_node_index(plan->graph, node)];
}

static inline bool pi_has_tail(const pi_stage *stage, pi_op op) { return stage->tail && stage->tail->op == op; }

static inline bool pi_multiplies(pi_op op) { return op == PI_OP_LINEAR || op == PI_OP_EXPERTS; }

/* A matrix stage has a slot for each token and chosen expert. This is how many slots a token has... */
static inline int pi_slots(const pi_stage *stage) {
    return stage->op == PI_OP_EXPERTS ? pi_chosen(stage->inputs[1]) : 1;
}

/* ...and this is how many of them share a row of the input. */
static inline int pi_slots_sharing(const pi_stage *stage) {
    return stage->inputs[0]->width == stage->node->weight->columns ? pi_slots(stage) : 1;
}
