/* The interface between the engine and a device. A device holds one graph's weights and runs whole plans. */
#pragma once

#include "plan.h"

/* Every layer's keys and values for PI_PAGE_TOKENS positions, in the back end's own layout. */
typedef struct pi_page {
    struct pi_page *next_free, *next_made; /* the engine's */
} pi_page;

typedef struct {
    int32_t token, position;
    int32_t sequence;   /* unique among the live sequences */
    int32_t first_page; /* where its sequence's pages start in pi_step.pages */
} pi_row;

/* One forward pass. A sequence's rows are adjacent and in order. */
typedef struct {
    int row_count, kept_count, page_count;
    pi_row *rows;
    int32_t *kept; /* the rows whose logits are wanted, ascending */
    pi_page **pages;
    float *rotations; /* [row_count, graph->rotation_width] */
    double *seconds;  /* if not NULL, each stage's time on the device is added to it */
} pi_step;

/* Back ends embed these as the first member of their own structures. */
typedef struct {
    const struct pi_backend *backend;
} pi_device;

typedef struct {
    const pi_plan *plan;
    const float *exported; /* the PI_EXPORTED arena, valid after a run */
} pi_program;

typedef struct pi_backend {
    bool (*load)(pi_device *device, const pi_graph *graph, pi_call *call);
    void (*close)(pi_device *device);
    pi_program *(*compile)(pi_device *device, const pi_plan *plan, pi_call *call);
    void (*discard)(pi_device *device, pi_program *program);
    pi_page *(*create_page)(pi_device *device, pi_call *call);
    void (*destroy_page)(pi_device *device, pi_page *page);
    bool (*run)(pi_device *device, pi_program *program, const pi_step *step, pi_call *call);
} pi_backend;

static inline int pi_stage_rows(const pi_stage *stage, const pi_step *step) {
    if (stage->op == PI_OP_KEEP_ROWS && step->kept_count == step->row_count) return 0;
    return stage->kept_rows_only ? step->kept_count : step->row_count;
}
