/* Runs sequences through a graph on a device. One thread at a time may use an engine. */
#pragma once

#include "sequence.h"
#include "watch.h"

#define PI_MAX_ROWS 512     /* tokens in a step */
#define PI_MAX_KEPT_ROWS 64 /* rows of logits from a step, and so sequences that decode together */
#define PI_MAX_CONTEXT (1 << 24)

typedef struct {
    pi_graph graph;
    pi_device *device;
    int context;
    pi_plan serving_plan, watched_plan;
    pi_program *serving, *program; /* the second is the one in use, which differs only under a watch */
    pi_watch *watch;
    pi_page_pool pages;
    pi_step step;
    int step_page_capacity;
    pi_sampler_scratch scratch;
} pi_engine;

/* Takes over a validated graph and a device, even if it fails. */
pi_engine *pi_engine_create(pi_graph *graph, pi_device *device, int context, pi_call *call);
void pi_engine_destroy(pi_engine *engine);

/* Adds tokens to the sequence, to be fed by one of the calls below. Refuses all if any is invalid or doesn't fit. */
bool pi_enqueue(const pi_engine *engine, pi_sequence *sequence, const int32_t *tokens, int64_t count, pi_call *call);

/* Puts all later steps under a borrowed watch, until it is set to NULL. */
bool pi_engine_watch(pi_engine *engine, pi_watch *watch, pi_call *call);

/* Feeds the waiting tokens, and writes the last one's logits. If `logits` is NULL, every row is kept instead, for the
 * watch to collect, whether or not it is finite. */
bool pi_feed(pi_engine *engine, pi_sequence *sequence, float *logits, pi_call *call);

typedef struct {
    pi_sequence **sequences;
    int count;
    const int32_t *eos_tokens;
    int eos_count;
    double seconds; /* after which it returns, so that the caller can stream; it always takes one step */
} pi_batch;

/* Feeds and samples for all running sequences together, until each has a stop reason or the time is up. */
bool pi_generate(pi_engine *engine, const pi_batch *batch, pi_call *call);
