/* The interface between the engine and a device. A device holds one graph's weights and runs whole plans. */
#pragma once

#include <stdatomic.h>

#include "plan.h"

/* What all the layers of one kind keep for PI_PAGE_TOKENS positions, or their recurrent state. The layout is the back
 * end's. A new page holds zeros, and a reused one whatever its last sequence left. */
typedef struct pi_page {
    struct pi_page *next_free, *next_made; /* these are the engine's */
    atomic_int sharers;                    /* the sequences that use it, less one */
} pi_page;

typedef struct {
    int32_t token, position;
    int32_t sequence;   /* unique among the live sequences */
    int32_t first_page; /* its sequence's page p of a kind is pi_step.pages[first_page + p * PI_PAGE_KINDS + kind] */
} pi_row;

/* A sequence's rows in a step, which are adjacent and in order. */
typedef struct {
    int32_t first_row, count;
} pi_run;

/* One forward pass. */
typedef struct {
    int row_count, run_count, kept_count, page_count;
    int first_stage, end_stage; /* a pass may be run in parts */
    pi_row *rows;
    pi_run *runs;
    int32_t *kept;    /* the rows whose logits are wanted, ascending */
    pi_page **pages;  /* NULL where no row needs one */
    float *rotations; /* [row_count, graph->rotation_width] */
    double *seconds;  /* if not NULL, each stage's time on the device is added to it */
    /* Only each row's PI_SIEVE_TOP highest logits are wanted. A device may then fill pi_program.block_maxima, and
     * export just the blocks with the PI_SIEVE_TOP highest of those. */
    bool sieved;
} pi_step;

/* Back ends embed these as the first member of their own structures. */
typedef struct {
    const struct pi_backend *backend;
    int part; /* it holds and runs only the nodes of this part */
} pi_device;

typedef struct {
    const pi_plan *plan;
    float *exported; /* the PI_EXPORTED arena, which the host may read and write between runs */
    /* NULL unless the last step was sieved. For each kept row, the maximum of each PI_SIEVE_BLOCK logits, or NaN if one
     * of them is not finite. */
    const float *block_maxima;
} pi_program;

typedef struct pi_backend {
    bool (*load)(pi_device *device, const pi_graph *graph, pi_call *call);
    void (*close)(pi_device *device);
    pi_program *(*compile)(pi_device *device, const pi_plan *plan, pi_call *call);
    void (*discard)(pi_device *device, pi_program *program);
    pi_page *(*create_page)(pi_device *device, int kind, pi_call *call);
    void (*destroy_page)(pi_device *device, pi_page *page);
    bool (*run)(pi_device *device, pi_program *program, const pi_step *step, pi_call *call);
    bool stores_members; /* see pi_stage.members; otherwise stages on the side compute them again */
    /* May be NULL. Compiles the kernels of steps of any size now, which otherwise stall the first that needs them. */
    bool (*compile_ahead)(pi_device *device, pi_program *program, pi_call *call);
} pi_backend;

static inline float *pi_exported(const pi_program *program, const pi_node *node) {
    return program->exported + pi_place_of(program->plan, node).offset;
}

static inline int pi_stage_rows(const pi_stage *stage, const pi_step *step) {
    if (stage->op == PI_OP_KEEP_ROWS && step->kept_count == step->row_count) return 0;
    return stage->kept_rows_only ? step->kept_count : step->row_count;
}

/* Gives each node that keeps something its offset in its kind of page. `head_bytes` is the back end's size for one KV
 * head's part of a page. */
static inline void pi_lay_out_pages(const pi_graph *graph, size_t (*head_bytes)(const pi_device *, int head_dim),
                                    const pi_device *device, size_t *offsets, size_t page_bytes[PI_PAGE_KINDS]) {
    for (int n = 0; n < graph->node_count; n++) {
        const pi_node *node = &graph->nodes[n];
        int kind = pi_page_kind(node);
        if (kind < 0 || node->part != device->part) continue;
        offsets[n] = node->keeper == node ? page_bytes[kind] : offsets[pi_node_index(graph, node->keeper)];
        if (kind == PI_PAGE_STATE)
            page_bytes[kind] += PI_ROUND_UP(pi_state_floats(node) * sizeof(float), 256);
        else if (node->keeper == node)
            page_bytes[kind] += (size_t)pi_kv_heads(node) * head_bytes(device, node->head_dim);
    }
}
