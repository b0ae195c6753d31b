/* Narrows the end of the graph to the wanted rows, and lets values with disjoint lifetimes share memory. */
#include "plan.h"

#include <stdlib.h>

#define ALIGNMENT_FLOATS 64

typedef struct {
    int first_stage, last_stage;
    size_t floats; /* 0 if no stage stores it */
    bool crosses;  /* to another device */
} lifetime;

static void measure_lifetimes(const pi_plan *plan, lifetime *lives) {
    for (int s = 0; s < plan->stage_count; s++) {
        const pi_stage *stage = &plan->stages[s];
        size_t rows = (size_t)(stage->kept_rows_only ? plan->max_kept_rows : plan->max_rows);
        for (int i = 0; i < 2 * PI_MAX_SEGMENTS; i++) {
            const pi_node *stored = i < PI_MAX_SEGMENTS ? stage->outputs[i] : stage->members[i - PI_MAX_SEGMENTS];
            if (!stored) continue;
            size_t floats = PI_ROUND_UP(rows * (size_t)stored->width, ALIGNMENT_FLOATS);
            lives[pi_node_index(plan->graph, stored)] = (lifetime){s, s, floats};
        }
        for (int i = 0; i < PI_MAX_INPUTS && stage->inputs[i]; i++) {
            lifetime *input = &lives[pi_node_index(plan->graph, stage->inputs[i])];
            input->last_stage = s;
            input->crosses |= stage->inputs[i]->part != stage->part;
        }
    }
}

static bool reads_the_step(const pi_node *node) {
    return node->op == PI_OP_EMBED || node->op == PI_OP_ROPE || pi_page_kind(node) >= 0;
}

/* Rows stop meeting each other at the last attention or recurrence. From there on, the wanted ones move to the front of
 * each live value, and the rest are forgotten. */
static void narrow_to_kept_rows(pi_plan *plan, const lifetime *lives) {
    const pi_graph *graph = plan->graph;
    int cut = plan->stage_count - 1;
    while (cut > 0 && !reads_the_step(plan->stages[cut].node)) cut--;
    for (int s = cut + 1; s < plan->stage_count; s++) plan->stages[s].kept_rows_only = true;
    for (int n = 0; n < graph->node_count; n++) {
        bool needed_later = lives[n].last_stage > cut || n == graph->node_count - 1;
        plan->places[n].narrowed = needed_later || lives[n].first_stage > cut;
        if (!lives[n].floats || lives[n].first_stage > cut || !needed_later) continue;
        pi_stage *next = &plan->stages[cut + 1];
        memmove(next + 1, next, (size_t)(plan->stage_count++ - cut - 1) * sizeof *next);
        const pi_node *node = &graph->nodes[n];
        *next = (pi_stage){.op = PI_OP_KEEP_ROWS,
                           .node = node,
                           .inputs = {node},
                           .part = plan->stages[cut].part,
                           .kept_rows_only = true};
    }
}

/* The lowest scratch offset at which node `n` meets no earlier node that is alive with it. */
static size_t lowest_free_offset(const pi_plan *plan, const lifetime *lives, int n) {
    size_t offset = 0;
    for (int other = n - 1; other >= 0; other--) {
        if (!lives[other].floats || plan->places[other].arena != PI_SCRATCH) continue;
        if (lives[other].last_stage < lives[n].first_stage || lives[n].last_stage < lives[other].first_stage) continue;
        size_t start = plan->places[other].offset, end = start + lives[other].floats;
        if (offset < end && start < offset + lives[n].floats) {
            offset = end;
            other = n;
        }
    }
    return offset;
}

static void assign_places(pi_plan *plan, const lifetime *lives, const pi_plan_options *options) {
    for (int n = 0; n < plan->graph->node_count; n++) {
        if (!lives[n].floats) continue;
        bool exported = pi_marks_of(options, n) || lives[n].crosses || n == plan->graph->node_count - 1;
        size_t guard = exported ? options->guard_floats : 0;
        pi_place *place = &plan->places[n];
        place->arena = exported ? PI_EXPORTED : PI_SCRATCH;
        place->offset = exported ? plan->arena_floats[PI_EXPORTED] + guard : lowest_free_offset(plan, lives, n);
        place->stage = lives[n].first_stage;
        size_t *size = &plan->arena_floats[place->arena];
        *size = PI_MAX(*size, place->offset + lives[n].floats + guard);
    }
}

bool pi_plan_create(pi_plan *plan, const pi_graph *graph, const pi_plan_options *options, pi_call *call) {
    size_t nodes = (size_t)graph->node_count;
    *plan = (pi_plan){.graph = graph, .max_rows = options->max_rows, .max_kept_rows = options->max_kept_rows};
    plan->stages = pi_alloc(3 * nodes, sizeof *plan->stages, call); /* a node: itself, aside, and kept rows */
    plan->places = pi_alloc(nodes, sizeof *plan->places, call);
    lifetime *lives = pi_alloc(nodes, sizeof *lives, call);
    if (plan->stages && plan->places && lives) plan->stage_count = pi_fuse(graph, options, plan->stages, call);
    if (plan->stage_count) {
        measure_lifetimes(plan, lives);
        narrow_to_kept_rows(plan, lives);
        measure_lifetimes(plan, lives);
        assign_places(plan, lives, options);
    }
    free(lives);
    return plan->stage_count > 0;
}

void pi_plan_free(pi_plan *plan) {
    free(plan->stages);
    free(plan->places);
    *plan = (pi_plan){0};
}
