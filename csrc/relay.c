/* The first device's exported arena serves as the whole program's. Around each turn of the other device, the values
 * that it reads and writes are copied from and to there. */
#include "relay.h"

#include <stdlib.h>

typedef struct {
    pi_device base;
    pi_device *devices[PI_MAX_PARTS];
    pi_page **pages; /* a step's, for the device whose turn it is */
    int page_capacity;
} relay;

typedef struct {
    pi_program base;
    pi_program *parts[PI_MAX_PARTS];
} relay_program;

typedef struct {
    pi_page base;
    pi_page *parts[PI_MAX_PARTS];
} relay_page;

static pi_device *device_of(const pi_device *device, int part) { return ((const relay *)device)->devices[part]; }

static const pi_backend *backend_of(const pi_device *device, int part) { return device_of(device, part)->backend; }

static bool load(pi_device *device, const pi_graph *graph, pi_call *call) {
    for (int p = 0; p < PI_MAX_PARTS; p++)
        if (!backend_of(device, p)->load(device_of(device, p), graph, call)) return false;
    return true;
}

static void close_all(pi_device *devices[PI_MAX_PARTS]) {
    for (int p = 0; p < PI_MAX_PARTS; p++)
        if (devices[p]) devices[p]->backend->close(devices[p]);
}

static void close_device(pi_device *device) {
    close_all(((relay *)device)->devices);
    free((void *)((relay *)device)->pages);
    free(device);
}

static void discard(pi_device *device, pi_program *base) {
    relay_program *program = (relay_program *)base;
    for (int p = 0; p < PI_MAX_PARTS && program->parts[p]; p++)
        backend_of(device, p)->discard(device_of(device, p), program->parts[p]);
    free(program);
}

static pi_program *compile(pi_device *device, const pi_plan *plan, pi_call *call) {
    relay_program *program = pi_alloc(1, sizeof *program, call);
    if (!program) return NULL;
    for (int p = 0; p < PI_MAX_PARTS; p++) {
        program->parts[p] = backend_of(device, p)->compile(device_of(device, p), plan, call);
        if (program->parts[p]) continue;
        discard(device, &program->base);
        return NULL;
    }
    program->base = *program->parts[0];
    return &program->base;
}

static void destroy_page(pi_device *device, pi_page *base) {
    relay_page *page = (relay_page *)base;
    for (int p = 0; p < PI_MAX_PARTS && page->parts[p]; p++)
        backend_of(device, p)->destroy_page(device_of(device, p), page->parts[p]);
    free(page);
}

static pi_page *create_page(pi_device *device, int kind, pi_call *call) {
    relay_page *page = pi_alloc(1, sizeof *page, call);
    if (!page) return NULL;
    for (int p = 0; p < PI_MAX_PARTS; p++) {
        page->parts[p] = backend_of(device, p)->create_page(device_of(device, p), kind, call);
        if (page->parts[p]) continue;
        destroy_page(device, &page->base);
        return NULL;
    }
    return &page->base;
}

static void copy_value(const pi_node *node, const pi_step *step, const pi_program *from, const pi_program *to) {
    if (!node || from == to || pi_place_of(from->plan, node).arena != PI_EXPORTED) return;
    size_t rows = (size_t)pi_stage_rows(&from->plan->stages[pi_place_of(from->plan, node).stage], step);
    memcpy(pi_exported(to, node), pi_exported(from, node), rows * (size_t)node->width * sizeof(float));
}

static bool take_turn(relay *self, const relay_program *program, pi_step turn, pi_call *call) {
    const pi_stage *first = &program->base.plan->stages[turn.first_stage],
                   *end = &program->base.plan->stages[turn.end_stage];
    pi_program *own = program->parts[first->part], *shared = program->parts[0];
    for (int i = 0; i < turn.page_count; i++)
        self->pages[i] = turn.pages[i] ? ((relay_page *)turn.pages[i])->parts[first->part] : NULL;
    turn.pages = self->pages;
    turn.sieved = false;
    for (const pi_stage *stage = first; stage < end; stage++)
        for (int i = 0; i < PI_MAX_INPUTS && stage->inputs[i]; i++)
            if (pi_place_of(own->plan, stage->inputs[i]).stage < turn.first_stage)
                copy_value(stage->inputs[i], &turn, shared, own);
    if (!backend_of(&self->base, first->part)->run(self->devices[first->part], own, &turn, call)) return false;
    for (const pi_stage *stage = first; stage < end; stage++) {
        if (stage->op == PI_OP_KEEP_ROWS) copy_value(stage->node, &turn, own, shared);
        for (int i = 0; i < PI_MAX_SEGMENTS; i++) copy_value(stage->outputs[i], &turn, own, shared);
    }
    return true;
}

static bool run(pi_device *device, pi_program *program, const pi_step *step, pi_call *call) {
    relay *self = (relay *)device;
    const pi_stage *stages = program->plan->stages;
    if (!pi_reserve((void *)&self->pages, &self->page_capacity, step->page_count, sizeof(pi_page *), call))
        return false;
    for (pi_step turn = *step; turn.first_stage < step->end_stage; turn.first_stage = turn.end_stage) {
        turn.end_stage = turn.first_stage;
        while (turn.end_stage < step->end_stage && stages[turn.end_stage].part == stages[turn.first_stage].part)
            turn.end_stage++;
        if (!take_turn(self, (relay_program *)program, turn, call)) return false;
    }
    return true;
}

static const pi_backend backend = {load, close_device, compile, discard, create_page, destroy_page, run};

pi_device *pi_relay_open(pi_device *devices[PI_MAX_PARTS], pi_call *call) {
    relay *self = call->status == PI_OK ? pi_alloc(1, sizeof *self, call) : NULL;
    if (!self) {
        close_all(devices);
        return NULL;
    }
    self->base.backend = &backend;
    for (int p = 0; p < PI_MAX_PARTS; p++) {
        self->devices[p] = devices[p];
        devices[p]->part = p;
    }
    return &self->base;
}
