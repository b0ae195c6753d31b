/* Looking into the steps that an engine takes, and changing their values on the way. */
#pragma once

#include "backend.h"

typedef struct pi_watch {
    pi_plan_options options;
    /* Each returns false after failing the call. `value` has the step's rows that `rows` lists, or all if it is NULL.
     */
    bool (*patch)(struct pi_watch *watch, const pi_step *step, const pi_node *node, const int32_t *rows, int count,
                  float *value, pi_call *call);
    bool (*collect)(struct pi_watch *watch, const pi_program *program, const pi_step *step, pi_call *call);
} pi_watch;

/* Runs a step, stopping at each patched node, and collecting at the end. With guards, a write outside a marked value
 * fails the call. */
bool pi_run_watched(pi_watch *watch, pi_device *device, pi_program *program, pi_step *step, pi_call *call);

/* Copies an exported value's kept rows, once the step has ended. */
void pi_copy_kept_rows(const pi_program *program, const pi_step *step, const pi_node *node, float *out);
